"""Quantizing inside each framework's compiler and transformations."""

import io

import numpy as np
import pytest

import ferrule
from ferrule import recipes
from ferrule.recipes import Cast, Delayed
from tests.quant.cases import assert_same_values, compiled, gradients, normal, put
from tests.quant.vectors import assert_same_bits, host
from tests.support import need, run_python

DELAYED = Delayed("e4m3", history_len=3)
X = normal((2, 32, 64))


def tour(x):
    """Most of the interface, with recipes that are made on the way."""
    rowwise, colwise = ferrule.quantize(x, recipes.NVFP4(rule="search"), "both", "swizzled", seed=5)
    again = ferrule.Quantized.from_parts(
        rowwise.data, rowwise.scale, rowwise.recipe, scale_layout="swizzled", amax=rowwise.amax
    )
    state = DELAYED.init(like=x)
    state = DELAYED.update(state, ferrule.quantize(x, DELAYED, state=state).amax)
    return [
        again.with_scale_layout("compact").dequantize(),
        ferrule.dequantize(colwise),
        ferrule.fake_quantize(x, "mxfp6", flatten_axis=1),
        ferrule.fake_quantize(x, recipes.Current("e5m2", epsilon=0.25), amax=3.0),
        ferrule.fake_quantize(x, DELAYED, state=state),
        ferrule.quantize(x, recipes.Blockwise("e4m3"), ferrule.Layout.COLWISE).dequantize(),
    ]


def assert_all_same(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        assert_same_values(one, other)


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle"])
def test_compiled_equals_numpy(framework):
    assert_all_same(compiled(tour, framework)(put(X, framework)), tour(X))


def test_paddles_bytecode_tracer():
    def round_trip(x):
        return ferrule.quantize(x, "nvfp4", "colwise").dequantize()

    assert_same_values(need("paddle").jit.to_static(round_trip)(put(X, "paddle")), round_trip(X))


def test_one_torch_graph_serves_all_sizes_and_seeds():
    torch = need("torch")

    def step(x, seed):
        q = ferrule.quantize(x, "mxfp4", "colwise", "swizzled", seed=seed)
        return q, q.dequantize()

    run = compiled(step, "torch", backend="inductor")
    with torch._dynamo.config.patch(recompile_limit=1):
        for seed, shape in enumerate([(3, 64, 40), (2, 96, 130), (5, 160, 7)], 10):
            x = normal(shape)
            q, values = run(put(x, "torch"), torch.tensor(seed))
            assert_all_same([q.dequantize(), values], [step(x, seed)[1]] * 2)


def test_an_integer_seed_under_torch_compile():
    def step(x, seed):
        return ferrule.fake_quantize(x, "mxfp4", seed=seed)

    run = compiled(step, "torch", backend="eager")
    for seed in (*range(10), 2**32 - 1, 2**40):
        assert_same_values(run(put(X, "torch"), seed), step(X, seed))


def delayed_step(q, state):
    q = ferrule.quantize(q.dequantize(), DELAYED, state=state)
    return q, DELAYED.update(state, q.amax)


def assert_same_step(found, x, recipe="mxfp8"):
    q, state = delayed_step(ferrule.quantize(x, recipe), DELAYED.init())
    assert_same_values(found[0].dequantize(), q.dequantize())
    assert_same_bits(host(found[1].multiplier), state.multiplier)
    assert_same_bits(host(found[1].history), state.history)


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle"])
def test_pytrees_pass_through_compiled_functions(framework):
    run = compiled(delayed_step, framework)
    for x in (X, X * 3):
        assert_same_step(run(ferrule.quantize(put(x, framework), "mxfp8"), DELAYED.init()), x)


def exports_can_store_e8m0():
    """torch 2.11 cannot save a program that has MX scales."""
    known = need("torch._export.serde.serialize")._TORCH_TO_SERIALIZE_DTYPE
    return need("torch").float8_e8m0fnu in known


def test_pytrees_pass_through_a_saved_export():
    torch = need("torch")
    recipe = "mxfp8" if exports_can_store_e8m0() else recipes.Blockwise("e4m3", (1, None))

    class Step(torch.nn.Module):
        def forward(self, q, state):
            return delayed_step(q, state)

    def inputs(x):
        x = put(x, "torch")
        return ferrule.quantize(x, recipe), DELAYED.init(like=x)

    batch = {0: torch.export.Dim("batch")}
    shapes = ([batch, batch], [None, None])
    file = io.BytesIO()
    torch.export.save(torch.export.export(Step(), inputs(X), dynamic_shapes=shapes), file)
    other = normal((5, 32, 64), seed=1)
    assert_same_step(torch.export.load(file).module()(*inputs(other)), other, recipe)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_with_fp4_can_be_saved(strict):
    torch, file = need("torch"), io.BytesIO()
    recipe = "mxfp4" if exports_can_store_e8m0() else "nvfp4"

    class Step(torch.nn.Module):
        def forward(self, x):
            return ferrule.fake_quantize(x, "nvfp4"), ferrule.quantize(x, recipe).data

    x = put(X, "torch").requires_grad_()
    torch.export.save(torch.export.export(Step(), (x,), strict=strict), file)
    (values, codes), expected = torch.export.load(file).module()(x), Step()(x)
    assert torch.equal(values, expected[0])
    assert torch.equal(codes, expected[1].view(torch.uint8))


@pytest.mark.parametrize("recipe", ["mxfp4", ferrule.recipes.Cast("e2m1")], ids=["mx", "cast"])
def test_an_export_with_fp4_still_refuses_a_gradient(recipe):
    torch = need("torch")

    class Step(torch.nn.Module):
        def forward(self, x):
            return ferrule.quantize(x, recipe).dequantize() + x

    x = torch.ones(2, 32)
    y = torch.export.export(Step(), (x,)).module()(x.requires_grad_())
    with pytest.raises(ferrule.Error, match="no vjp"):
        y.sum().backward()


def test_torch_load_takes_them_as_weights():
    torch, file = need("torch"), io.BytesIO()
    q = ferrule.quantize(put(X, "torch"), "mxfp8")
    torch.save([q, DELAYED.init(like=q.data)], file)
    file.seek(0)
    loaded, state = torch.load(file, weights_only=True)
    assert torch.equal(loaded.dequantize(), q.dequantize())
    assert state.multiplier.tolist() == [1]


@pytest.mark.parametrize("first", [True, False], ids=["ferrule first", "frameworks first"])
def test_pytrees_whichever_is_imported_first(first):
    need("torch"), need("jax")
    run_python(f"""
        import importlib.util, sys
        import numpy as np
        if not {first}:
            import jax, torch
        import ferrule
        q = ferrule.quantize(np.ones((2, 32), np.float32), "nvfp4")
        tree = q, ferrule.recipes.Delayed("e4m3").init()
        assert importlib.util.find_spec("torch").origin
        assert ("torch" in sys.modules or "jax" in sys.modules) != {first}
        import jax, torch
        assert len(jax.tree.leaves(tree)) == len(torch.utils._pytree.tree_leaves(tree)) == 5
        assert type(torch.__loader__).__name__ == "SourceFileLoader"
    """)


def test_first_use_inside_torch_compile():
    need("torch")
    run_python("""
        import ferrule, torch

        @torch.compile(fullgraph=True, dynamic=True, backend="eager")
        def step(x):
            return ferrule.linear(x, ferrule.fake_quantize(x, ferrule.recipes.NVFP4()), "mxfp8")

        assert step(torch.full((32, 32), 3.0)).unique().tolist() == [288]
    """)


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize(("recipe", "layout"), [("mxfp8", 0), ("fp8", 0), ("nvfp4", 1)])
def test_vmap_equals_a_loop(framework, recipe, layout):
    vmap, x = need(framework).vmap, X * np.float32([1, 100])[:, None, None]
    stack = vmap(lambda matrix: ferrule.quantize(matrix, recipe, layout))(put(x, framework))
    wanted = np.stack([ferrule.fake_quantize(matrix, recipe, layout) for matrix in x])
    assert_same_values(vmap(ferrule.dequantize)(stack), wanted)


def test_jax_scans_over_quantized_layers():
    jax = need("jax")
    layers = ferrule.quantize(put(X, "jax"), "mxfp4")
    _, values = jax.lax.scan(lambda _, layer: (None, layer.dequantize()), None, layers)
    assert_same_values(values, ferrule.fake_quantize(X, "mxfp4"))


def test_shapes_without_values():
    jax, torch = need("jax"), need("torch")
    struct = jax.ShapeDtypeStruct((160, 64), "bfloat16")
    traced = jax.eval_shape(lambda x: ferrule.quantize(x, "mxfp8", 0, "padded"), struct)
    meta = ferrule.quantize(torch.empty(160, 64, device="meta"), "mxfp8", 0, "padded")
    for q in (traced, meta):
        assert (q.shape, q.data.shape, q.scale.shape) == ((160, 64), (160, 64), (256, 4))


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle"])
def test_mistakes_are_raised_while_tracing(framework):
    def wrong_width(x):
        return ferrule.quantize(x[..., :33], "mxfp8").data

    def wrong_layout(x):
        return ferrule.quantize(x, "mxfp8", "diagonal").data

    for function, words in ((wrong_width, "not a multiple of 32"), (wrong_layout, "'colwise'")):
        with pytest.raises(ferrule.Error, match=words):
            compiled(function, framework)(put(X, framework))


def gradient(loss, framework, compile):
    x = put(X, framework)
    run = compiled(loss, framework) if compile else loss
    if framework != "paddle":
        return gradients(run, framework, x)[0]
    x.stop_gradient = False
    run(x).backward()
    return x.grad


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle"])
@pytest.mark.parametrize("compile", [False, True])
def test_fake_quantize_passes_the_gradient_straight_through(framework, compile):
    def loss(x):
        y = ferrule.fake_quantize(x, "nvfp4", amax=ferrule.amax(x))
        return (y * y).sum()

    found = host(gradient(loss, framework, compile))
    np.testing.assert_array_equal(found, 2 * ferrule.fake_quantize(X, "nvfp4"))


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle"])
@pytest.mark.parametrize(
    "recipe", ["mxfp8", "mxfp6", "mxfp4", "fp8", Cast("e2m3"), Cast("e2m1")], ids=str
)
@pytest.mark.parametrize("layout", ["rowwise", "colwise"])
def test_a_gradient_through_quantize_is_an_error(framework, recipe, layout):
    def loss(x):
        return (ferrule.quantize(x, recipe, layout).dequantize() + x).sum()

    with pytest.raises(Exception, match="fake_quantize"):
        gradient(loss, framework, False)


@pytest.mark.parametrize("framework", ["numpy", "torch", "paddle"])
def test_a_result_outlives_the_maximum_that_it_was_given(framework):
    running = put(np.float32([5]), framework)
    q = ferrule.quantize(put(X, framework), "nvfp4", amax=running)
    running[0] = 9
    assert_same_values(q.dequantize(), ferrule.fake_quantize(X, "nvfp4", amax=5.0))


def test_a_batch_of_jax_states_has_an_end():
    assert len(list(DELAYED.init(3, like=put(X, "jax")))) == 3


def test_a_delayed_state_keeps_no_autograd_history():
    x = put(X, "torch").requires_grad_()
    state = DELAYED.update(DELAYED.init(), ferrule.quantize(x, DELAYED, state=DELAYED.init()).amax)
    assert not state.multiplier.requires_grad


def test_from_parts_takes_bytes_under_torch_compile():
    torch = need("torch")
    q = ferrule.quantize(torch.randn(4, 64), "mxfp4")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def values(data, scale):
        return ferrule.Quantized.from_parts(data, scale, "mxfp4").dequantize()

    assert torch.equal(values(q.data.view(torch.uint8), q.scale.view(torch.uint8)), q.dequantize())


class Floored(recipes.MX):
    def __init__(self):
        super().__init__("e2m1", "floor")


def test_torch_compile_takes_a_subclass_and_numpy_integers():
    def run(x, recipe, axis):
        return ferrule.quantize(x, recipe, flatten_axis=axis).dequantize()

    found = need("torch").compile(run, backend="eager")(put(X, "torch"), Floored(), np.int64(1))
    assert_same_values(found, run(X, recipes.MX("e2m1", "floor"), 1))

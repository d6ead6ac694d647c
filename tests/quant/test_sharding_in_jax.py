"""Quantizing a sharded JAX array gives the bits that one device gives."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from tests.distributed.rank_groups import on_ranks
from tests.distributed.sharded_cases import (
    DELAYED,
    RECIPES,
    assert_same_bits,
    options_for,
    scale_layouts,
    varied,
)
from tests.frameworks.jax.test_sharding import P, both_kinds, jax, mesh_of, put, run
from tests.quant import products


def check(values, kind, spec, cases):
    """Runs (name, options) pairs in one program, and returns its kinds of collective."""

    def quantize_all(x):
        results = []
        for name, options in cases:
            found = ferrule.quantize(x, RECIPES[name], **options, **options_for(name))
            for q in found if isinstance(found, tuple) else [found]:
                results.append((q, q.dequantize()))
        return results

    results, collectives = run(quantize_all, put(values, kind, *spec))
    for (q, y), (single, expected) in zip(results, quantize_all(values), strict=True):
        case = f"{single} on {spec}"
        assert_same_bits(jax.device_get(q), single, case)
        assert_array_equal(y, expected, case)
    return collectives


@both_kinds
@on_ranks("jax", 1)
def test_every_recipe_stays_local_on_whole_blocks(kind):
    values, shared = varied(512, 256), ("fp8", "nvfp4", "nvfp4-2d", "delayed")
    both = [(name, {"layout": "both"}) for name in RECIPES if name != "fp8-channel"]
    assert not check(values, kind, "ab", [case for case in both if case[0] not in shared])
    assert check(values, kind, "ab", [case for case in both if case[0] in shared]) == {"all-reduce"}
    by_rows = [("fp8-channel", {}), ("mxfp8", {"scale_layout": "swizzled"})]
    assert not check(values, kind, "a", [*by_rows, ("mxfp4", {"scale_layout": "padded"})])


@both_kinds
@on_ranks("jax", 1)
def test_every_recipe_is_resharded_where_it_must_be(kind):
    values = varied(128, 96)
    values[:32, :32] *= np.float32(1e-42)
    values[64, 3], values[70, 50] = np.nan, -0.0
    cases = [
        (name, {"layout": "both", "scale_layout": scale_layouts(name)[-1]}) for name in RECIPES
    ]
    cases += [("mxfp8", {"layout": "colwise", "scale_layout": "padded"}), ("mxfp4", {"seed": 3})]
    assert "all-gather" in check(values, kind, "ab", [*cases, ("mxfp8", {})])


@both_kinds
@on_ranks("jax", 1)
def test_the_hadamard_transform_never_spans_two_shards(kind):
    cases = [(name, {"layout": "both", "hadamard": True}) for name in ("mxfp8", "nvfp4")]
    assert check(varied(512, 256), kind, "ab", cases) == {"all-reduce"}
    check(varied(96, 96), kind, "ab", cases)


@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed"])
@on_ranks("jax", 1)
def test_more_axes(kind):
    cases = [
        ("nvfp4", {"layout": "both"}),
        ("mxfp8", {"layout": "both", "flatten_axis": 1}),
        ("1x128", {"scale_layout": "padded"}),
    ]
    check(varied(128, 4, 32).reshape(32, 16, 32), kind, (None, "a", "b"), cases)
    assert not check(varied(8, 64, 32), kind, "a", [("mxfp8", {"scale_layout": "swizzled"})])


@both_kinds
@on_ranks("jax", 1)
def test_subnormal_and_extreme_scales_survive_resharding(kind):
    values = varied(128, 64) * np.float32(1e-42)
    assert check(values, kind, "ab", [("fp8", {})]) == {"all-reduce"}
    values[3, 3] = np.inf
    q = ferrule.quantize(put(values, kind, "a", "b"), "mxfp4")
    assert q.data.sharding.is_equivalent_to(put(values, kind, "a", "b").sharding, 2)
    single = ferrule.quantize(values, "mxfp4", scale_layout="swizzled")
    swizzled = q.with_scale_layout("swizzled")
    assert_same_bits(swizzled, single)
    assert_array_equal(swizzled.dequantize(), single.dequantize())


@both_kinds
@on_ranks("jax", 1)
def test_fake_quantize_under_vmap_and_grad(kind):
    values = varied(4, 8, 32)

    def loss(x):
        y = ferrule.fake_quantize(x, "nvfp4") + ferrule.fake_quantize(x, "mxfp8")
        return y.sum(), (y, ferrule.amax(x))

    with jax.set_mesh(mesh_of(kind)):
        x = put(values, kind, "a", None, "b")
        for function, examples in ((jax.vmap, list(values)), (lambda f: f, [values])):
            (dx, (y, amax)), _ = run(function(jax.grad(loss, has_aux=True)), x)
            expected = [loss(example)[1] for example in examples]
            assert_array_equal(dx, np.full_like(values, 2))
            assert_array_equal(np.ravel(y), np.ravel([pair[0] for pair in expected]))
            assert_array_equal(np.ravel(amax), np.ravel([pair[1] for pair in expected]))
        with pytest.raises(ferrule.Error, match=r"no vjp.*fake_quantize"):
            jax.eval_shape(jax.grad(lambda x: ferrule.quantize(x, "mxfp8").dequantize().sum()), x)


@both_kinds
@on_ranks("jax", 1)
def test_delayed_states_follow_those_of_one_device(kind):
    def step(state, x):
        return DELAYED.update(state, ferrule.quantize(x, DELAYED, state=state).amax)

    state = single = DELAYED.init()
    for seed in range(2):
        values = varied(8, 8, seed=seed)
        state, single = jax.jit(step)(state, put(values, kind, "a", "b")), step(single, values)
    assert state.history.sharding.is_fully_replicated
    assert_array_equal(state.history, single.history)
    assert_array_equal(state.multiplier, single.multiplier)


@on_ranks("jax", 1)
def test_inside_shard_map_each_shard_is_a_tensor_of_its_own():
    values = varied(8, 32)
    each = jax.shard_map(
        lambda x: ferrule.fake_quantize(x, "nvfp4", seed=1),
        mesh=mesh_of("auto"),
        in_specs=P("a"),
        out_specs=P("a"),
    )
    expected = [ferrule.fake_quantize(rows, "nvfp4", seed=1) for rows in np.split(values, 4)]
    y, collectives = run(each, put(values, "auto", "a"))
    assert_array_equal(y, np.concatenate(expected))
    assert not collectives


@both_kinds
@on_ranks("jax", 1)
def test_each_example_of_a_vmap_shares_its_amax_among_its_own_shards(kind):
    values = varied(4, 8, 32)
    each = jax.vmap(lambda x: ferrule.fake_quantize(x, "nvfp4"))
    y, collectives = run(each, put(values, kind, "a", "b"))
    assert_array_equal(y, [ferrule.fake_quantize(example, "nvfp4") for example in values])
    assert collectives == {"all-reduce"}


@on_ranks("jax", 1)
def test_with_the_partitioner_before_shardy():
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        assert check(varied(8, 64), "auto", "ab", [("nvfp4", {})]) == {"all-reduce"}
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed"])
@on_ranks("jax", 1)
def test_a_packed_weight_stays_sharded_by_rows_or_columns(kind):
    w, x, bias, dy = varied(512, 512) / 8, varied(8, 512), varied(512), varied(8, 512, seed=1)

    def forward_and_back(x, q, bias, dy):
        y, back = jax.vjp(lambda x, bias: ferrule.linear(x, q, bias=bias), x, bias)
        return y, *back(dy)

    for name in ("nvfp4", "fp8-block", "fp8-channel") if kind != "mixed" else ("mxfp4",):
        values = ferrule.quantize(w, name).dequantize()
        for rows, out, inner in [(None, "a", None), (None, None, "a"), ("b", "a", None)]:
            with jax.set_mesh(mesh_of(kind)):
                q = ferrule.quantize(put(w, kind, out, inner), name)
                if name == "fp8-channel":  # Quantizing has gathered whole rows.
                    q.data = jax.device_put(q.data, put(w, kind, out, inner).sharding)
                given = (put(x, kind, rows, inner), q, put(bias, kind, out))
                (y, dx, dbias), collectives = run(
                    forward_and_back, *given, put(dy, kind, rows, out)
                )
            assert collectives == {"all-reduce"}, (name, rows, out, inner)
            products.assert_product(np.asarray(y), x, values, bias)
            products.assert_product(np.asarray(dx), dy, values.T)
            np.testing.assert_allclose(dbias, dy.sum(0), rtol=1e-5, atol=1e-5)


@both_kinds
@on_ranks("jax", 1)
def test_packed_experts_are_sharded_by_rows_or_columns(kind):
    w, x, bias, sizes = varied(3, 32, 512), varied(7, 512), varied(3, 32), np.int32([3, 0, 4])

    def layer(x, w, bias, name):
        return ferrule.grouped_linear(x, ferrule.quantize(w, name), sizes, bias=bias)

    for name, out, inner in [("nvfp4", "a", None), ("mxfp8", "b", "a"), ("fp8-block", "b", "a")]:
        with jax.set_mesh(mesh_of(kind)):
            given = (put(x, kind, None, inner), put(w, kind, None, out, inner), put(bias, kind))
            y = jax.jit(layer, static_argnums=3)(*given, name)
            total = jax.grad(lambda *arrays, name=name: layer(*arrays, name).sum(), 2)
            dbias = jax.jit(total)(*given)
        values = ferrule.quantize(w, name).dequantize()
        products.assert_grouped(np.asarray(y), x, values, sizes, bias, name)
        assert_array_equal(dbias, np.broadcast_to(sizes[:, None], bias.shape))


@on_ranks("jax", 1)
def test_a_packed_weight_under_shard_map():
    w, x = varied(64, 128), varied(4, 128)
    q = ferrule.quantize(put(w, "auto", "a"), "mxfp4")
    layer = jax.shard_map(
        ferrule.linear, mesh=mesh_of("auto"), in_specs=(P(), P("a")), out_specs=P(None, "a")
    )
    dx = jax.jit(jax.grad(lambda x: layer(x, q).sum()))(x)
    products.assert_product(np.asarray(dx), np.ones((4, 64)), np.asarray(q.dequantize()).T)

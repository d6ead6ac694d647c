"""`linear` and `grouped_linear` on a `Quantized` weight. tests/native checks each build's sums."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from ferrule import DeviceError, DTypeError, Error, Quantized, ShapeError, quantize
from ferrule.kernels.adapter import adapter_named
from ferrule.quant.ops import slabs
from tests.quant.cases import (
    FRAMEWORKS,
    STORAGES,
    WIDE,
    compiled,
    expected,
    gradients,
    normal,
    put,
    scale_layouts,
)
from tests.quant.products import (
    BFLOAT16,
    as_float64,
    assert_grouped,
    assert_product,
    put_weight,
    stack_of,
    weight,
)
from tests.support import need, run_python

DIFFERENTIABLE = FRAMEWORKS[1:]
SIZES = np.int32([3, 0, 4])


def gradients_in(framework, function, *arrays):
    if framework != "paddle":
        return gradients(function, framework, *arrays)
    for array in arrays:
        array.stop_gradient = False
    return need("paddle").grad(function(*arrays), arrays)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_storage_in_every_framework(framework):
    for index, recipe in enumerate(STORAGES):
        dtype, w = WIDE[index % 3], weight(32, 160)
        x, bias = normal((2, 3, 160), dtype), normal(32, dtype, seed=2)
        q = quantize(put(w, framework), recipe)
        y = ferrule.linear(put(x, framework), q, bias=put(bias, framework))
        assert ferrule.dtype(y.dtype) is ferrule.dtype(dtype)
        assert_product(y, x, expected(w, recipe).values, bias, str(q))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4", "fp8", "fp8-block"])
def test_groups_in_every_framework(framework, recipe):
    w, x, bias = weight(3, 24, 160), normal((7, 160)), normal((3, 24))
    whole = quantize(w, recipe)
    for q, values in ((whole, whole.dequantize()), stack_of(w, recipe)):
        q = put_weight(q, framework)
        arguments = (put(x, framework), q, put(SIZES, framework))
        y = ferrule.grouped_linear(*arguments, bias=put(bias, framework))
        assert_grouped(y, x, values, SIZES, bias)
        assert q.shape == w.shape
        assert_array_equal(as_float64(q.dequantize()), values)


@pytest.mark.parametrize("recipe", STORAGES)
def test_a_stack_reads_as_its_matrices(recipe):
    w, layout = weight(3, 48, 160), scale_layouts(recipe)[-1]
    each = [quantize(matrix, recipe) for matrix in w]
    q, values = stack_of(w, recipe, layout)
    out = np.empty_like(w)

    assert q.dequantize(out=out) is out
    assert_array_equal(out, values)
    assert_array_equal(q.codes(), [matrix.codes() for matrix in each])
    assert_array_equal(q.with_scale_layout("compact").dequantize(), values)
    if q.scale is not None:
        assert_array_equal(q.block_scales(), [matrix.block_scales() for matrix in each])


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8", "fp8-block"])
def test_vmap_makes_stacks(recipe):
    jax = need("jax")
    w, x = weight(3, 24, 160), normal((7, 160))
    q = jax.vmap(lambda matrix: quantize(matrix, recipe))(put(w, "jax"))
    y = ferrule.grouped_linear(put(x, "jax"), q, SIZES)
    assert_grouped(y, x, stack_of(w, recipe)[1], SIZES)


def test_a_vector_and_a_bias_in_third_place():
    q, x, bias = quantize(weight(8, 64), "mxfp8"), normal(64), normal(8)
    assert_product(ferrule.linear(x, q, bias), x, q.dequantize(), bias)


@pytest.mark.parametrize("kind", ["global_scale", "global_divisor"])
def test_the_tensor_scales_of_checkpoints(kind):
    like, x = quantize(weight(3, 8, 256), "nvfp4"), normal((7, 256))
    numbers = np.float32([0.3, 2, 700])
    q = Quantized.from_parts(like.data, like.scale, "nvfp4", **{kind: numbers})
    plain = Quantized.from_parts(like.data, like.scale, "nvfp4", global_scale=1.0).dequantize()
    values = plain * (numbers if kind == "global_scale" else 1 / numbers)[:, None, None]
    assert_grouped(ferrule.grouped_linear(x, q, SIZES), x, values, SIZES)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8-channel"])
def test_a_recipe_quantizes_x(framework, recipe):
    w, x = weight(16, 256), normal((5, 256), BFLOAT16)
    q = quantize(put(w, framework), recipe)
    y = ferrule.linear(put(x, framework), q, recipe)
    assert ferrule.dtype(y.dtype) is ferrule.dtype("bfloat16")
    assert_product(y, expected(x, q.recipe).values, expected(w, q.recipe).values)


def layer_and_truth(framework, recipe, grouped):
    """A scalar function of x and the bias, those two, and its gradients."""
    w, x, dy = weight(3, 32, 160), normal((7, 160)), normal((7, 32), seed=3)
    q, values = stack_of(w, recipe) if grouped else (quantize(w[0], recipe), None)
    if grouped:
        experts = np.repeat(np.arange(3), SIZES)
        dx = np.einsum("rn,rnk->rk", as_float64(dy), values[experts])
        dbias = np.stack([dy[experts == expert].sum(0) for expert in range(3)])
    else:
        dx, dbias = as_float64(dy) @ q.dequantize(), dy.sum(0)
    q, sizes, weights = put_weight(q, framework), put(SIZES, framework), put(dy, framework)

    def layer(x, bias):
        if grouped:
            return (ferrule.grouped_linear(x, q, sizes, bias=bias) * weights).sum()
        return (ferrule.linear(x, q, bias=bias) * weights).sum()

    return layer, (put(x, framework), put(normal(dbias.shape), framework)), (dx, dbias)


@pytest.mark.parametrize("framework", DIFFERENTIABLE)
@pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_gradients_reach_x_and_the_bias(framework, grouped, is_compiled):
    for recipe in ("nvfp4", "fp8-block"):
        layer, arguments, truth = layer_and_truth(framework, recipe, grouped)
        function = compiled(layer, framework) if is_compiled else layer
        assert_allclose(as_float64(function(*arguments)), as_float64(layer(*arguments)), rtol=1e-5)
        for found, wanted in zip(gradients_in(framework, function, *arguments), truth, strict=True):
            assert_allclose(as_float64(found), wanted, atol=1e-5)


def test_inductor_compiles_once_for_any_rows():
    torch = need("torch")
    q = quantize(put(weight(32, 128), "torch"), "nvfp4")
    layer = compiled(lambda x, q: ferrule.linear(x, q, "mxfp8") * 2, "torch", "inductor")
    for rows in (3, 70):
        x = put(normal((rows, 128), BFLOAT16), "torch")
        with torch.compiler.set_stance("fail_on_recompile" if rows == 70 else "default"):
            assert torch.equal(layer(x, q), ferrule.linear(x, q, "mxfp8") * 2)


def test_an_exported_layer_keeps_its_gradient():
    torch = need("torch")
    layer, (x, bias), (dx, _) = layer_and_truth("torch", "fp8-block", False)
    module = type("Layer", (torch.nn.Module,), {"forward": lambda _, x: layer(x, bias)})()
    (found,) = gradients(torch.export.export(module, (x,)).module(), "torch", x)
    assert_allclose(found, dx, atol=1e-5)


def test_only_the_packed_weight_is_saved_and_y_may_be_changed_in_place():
    torch = need("torch")
    q, saved = quantize(put(weight(32, 128), "torch"), "nvfp4"), []
    x = put(normal((5, 128)), "torch").requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = ferrule.linear(x, q)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in (q.data, q.scale, q.amax)]
    y.relu_().sum().backward()
    assert_allclose(x.grad, (y > 0).float() @ q.dequantize(), atol=1e-5)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_second_derivatives(framework):
    module = need(framework)
    jacrev = module.func.jacrev if framework == "torch" else module.jacrev
    q = quantize(put(weight(4, 32), framework), "mxfp4")
    found = jacrev(jacrev(lambda x: (ferrule.linear(x, q) ** 2).sum()))(put(normal(32), framework))
    w = as_float64(q.dequantize())
    assert_allclose(as_float64(found), 2 * w.T @ w, atol=1e-5)


@pytest.mark.parametrize("framework", DIFFERENTIABLE)
def test_a_gradient_to_the_weight_is_an_error(framework):
    q, x = quantize(put(weight(8, 128), framework), "fp8-channel"), put(normal((2, 128)), framework)

    def loss(scale):
        return ferrule.linear(x, Quantized.from_parts(q.data, scale, q.recipe)).sum()

    with pytest.raises(Exception, match="a Quantized weight has no gradient"):
        gradients_in(framework, loss, q.scale)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_vmap_over_x_the_weight_and_the_sizes(framework):
    vmap = need(framework).vmap
    w, x = weight(3, 16, 128), normal((3, 7, 128))
    stack, values = stack_of(w, "nvfp4")
    q, xs = put_weight(stack, framework), put(x, framework)
    first = quantize(put(w[0], framework), "nvfp4")

    assert_product(vmap(lambda rows: ferrule.linear(rows, first))(xs), x, values[0])
    assert_grouped(vmap(ferrule.linear)(xs, q).reshape(21, 16), x.reshape(21, 128), values, [7] * 3)
    sizes = np.int32([SIZES, SIZES[::-1], [0, 7, 0]])
    y = vmap(lambda rows, own: ferrule.grouped_linear(rows, q, own))(xs, put(sizes, framework))
    for index in range(3):
        assert_grouped(y[index], x[index], values, sizes[index])


def test_autocast_chooses_the_type():
    torch = need("torch")
    q, x = quantize(put(weight(8, 128), "torch"), "nvfp4"), put(normal((2, 128)), "torch")
    with torch.autocast("cpu", torch.bfloat16):
        y = ferrule.linear(x.requires_grad_(), q)
    assert torch.equal(y, ferrule.linear(x.bfloat16(), q))
    y.sum().backward()
    assert x.grad.dtype == torch.float32


def test_the_number_of_threads_changes_nothing():
    source = """
        import hashlib, numpy as np, ferrule
        from tests.quant.products import BFLOAT16, backward, normal, weight
        for recipe in ("nvfp4", "fp8-block"):
            q = ferrule.quantize(weight(700, 1024), recipe)
            for rows in (1, 9, 300):
                for dtype in (np.float32, BFLOAT16):
                    y = ferrule.linear(normal((rows, 1024), dtype), q)
                    print(hashlib.sha1(y.tobytes() + backward(y, q).tobytes()).hexdigest())
    """
    one, five = (run_python(source, env={"FERRULE_NUM_THREADS": count}) for count in "15")
    assert one == five != ""


@pytest.fixture
def as_on_a_gpu(framework):
    """The GPU's path, in slabs of a few rows. It is made of operators that also run here."""
    need(framework)
    with (
        mock.patch.object(type(adapter_named(framework)), "is_on_gpu", lambda *_: True),
        mock.patch.object(slabs, "SLAB_SIZE", 20 * 160),
        mock.patch.object(slabs, "dequantize_parts", wraps=slabs.dequantize_parts) as expand,
    ):
        yield expand


@pytest.mark.parametrize("framework", DIFFERENTIABLE)
def test_slabs_give_the_same_products(framework, as_on_a_gpu):
    w, x, bias = weight(3, 144, 160), normal((7, 160)), normal((3, 144))
    on = {"x": put(x, framework), "bias": put(bias, framework), "sizes": put(SIZES, framework)}
    for index, recipe in enumerate(STORAGES[:: 1 if framework == "torch" else 3]):
        layout = scale_layouts(recipe)[-(index % 2)]
        q = quantize(w[0], recipe, scale_layout=layout)
        as_on_a_gpu.reset_mock()
        y = ferrule.linear(on["x"], put_weight(q, framework), bias=on["bias"][0])
        assert_product(y, x, q.dequantize(), bias[0], str(q))
        assert 1 < as_on_a_gpu.call_count <= 9

        whole = quantize(w, recipe, scale_layout="compact" if layout == "padded" else layout)
        for q, values in ((whole, whole.dequantize()), stack_of(w, recipe, layout)):
            y = ferrule.grouped_linear(w=put_weight(q, framework), **on)
            assert_grouped(y, x, values, SIZES, bias, str(q))


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])
def test_slabs_compile_with_gradients(framework, grouped, as_on_a_gpu):
    layer, arguments, truth = layer_and_truth(framework, "nvfp4", grouped)
    found = gradients(compiled(layer, framework), framework, *arguments)
    for gradient, wanted in zip(found, truth, strict=True):
        assert_allclose(as_float64(gradient), wanted, atol=1e-5)
    assert as_on_a_gpu.called


@pytest.mark.parametrize("framework", ["jax"])
def test_slabs_with_wrong_sizes_raise_or_give_nan(framework, as_on_a_gpu):
    q, x = quantize(put(weight(3, 8, 160), "jax"), "mxfp4"), put(normal((8, 160)), "jax")
    with pytest.raises(ShapeError, match="add up to 8"):
        ferrule.grouped_linear(x, q, SIZES)
    assert np.isnan(compiled(ferrule.grouped_linear, "jax")(x, q, SIZES)).all()


X, W = normal((7, 64)), weight(3, 8, 64)
Q, EXPERTS = quantize(W[0], "nvfp4"), quantize(W, "nvfp4")
linear, grouped_linear = ferrule.linear, ferrule.grouped_linear
REFUSALS = [
    (lambda: linear(X[:, :32], Q), ShapeError, "x is expected to be (7, 64) for a weight of shape"),
    (lambda: linear(X[0, 0], Q), ShapeError, "shape of x is expected to be (64,)"),
    (lambda: linear(X, Q, bias=X[0]), ShapeError, "shape of bias is expected to be (8,)"),
    (lambda: linear(X, Q, bias=np.zeros(8)), DTypeError, "dtype of bias is expected to be"),
    (lambda: linear(X.astype(float), Q), DTypeError, "linear: dtype of x is expected to be"),
    (lambda: linear(X, EXPERTS), ShapeError, "expected to be [out, in], but got (3, 8, 64)"),
    (lambda: linear(X, quantize(X.T.copy(), "fp8", "colwise")), ShapeError, "but is colwise"),
    (lambda: linear(put(X, "torch"), Q), DeviceError, "hold torch arrays like x"),
    (lambda: linear(X, Q, seed=1), Error, "grad_recipe and seed are for an unquantized w"),
    (lambda: linear(X, Q, ferrule.recipes.Delayed("e4m3")), Error, "Delayed needs a state"),
    (lambda: linear(X, W[0]), Error, "an unquantized w needs a recipe"),
    (lambda: grouped_linear(X, W, SIZES), Error, "an unquantized w needs a recipe"),
    (lambda: grouped_linear(X, Q, SIZES), ShapeError, "expected to be [experts, out, in]"),
    (lambda: grouped_linear(X[None], EXPERTS, SIZES), ShapeError, "[rows, in], but got (1, 7, 64)"),
    (lambda: grouped_linear(X[0], EXPERTS, SIZES), ShapeError, "[rows, in], but got (64,)"),
    (lambda: grouped_linear(X, EXPERTS, SIZES[:2]), ShapeError, "sizes is expected to be (3,)"),
    (lambda: grouped_linear(X, EXPERTS, [3, 0, 4]), Error, "sizes is expected to be a NumPy"),
    (lambda: grouped_linear(X, EXPERTS, SIZES * 1.0), DTypeError, "int32 or int64"),
    (
        lambda: grouped_linear(X, EXPERTS, SIZES + 1),
        ShapeError,
        "to 7, the rows of x, but add up to 10",
    ),
    (lambda: grouped_linear(X, EXPERTS, np.int32([7, -1, 1])), ShapeError, "sizes[1] is expected"),
    (lambda: grouped_linear(X, EXPERTS, np.int64([2**63 - 1] * 2 + [9])), ShapeError, "sizes[0]"),
    (
        lambda: Quantized.from_parts(EXPERTS.data, EXPERTS.scale, "nvfp4", amax=X[0, :2]),
        ShapeError,
        "or one for each of the 3 matrices",
    ),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS, ids=[m for *_, m in REFUSALS])
def test_mistakes_are_named(call, kind, message):
    with pytest.raises(kind) as raised:
        call()
    assert message in str(raised.value)


@pytest.mark.parametrize("framework", DIFFERENTIABLE)
def test_wrong_sizes_are_an_error_when_compiled(framework):
    q = put_weight(EXPERTS, framework)

    def layer(x, sizes):
        return grouped_linear(x, q, sizes)

    # Paddle's programs lose the message.
    with pytest.raises(Exception, match="Python OP" if framework == "paddle" else "add up to 7"):
        as_float64(compiled(layer, framework)(put(X, framework), put(SIZES + 1, framework)))

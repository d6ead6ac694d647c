"""The low-precision linear layer, against products of the reference's values."""

import functools
import pickle
import re

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule.recipes import MX, NVFP4, Blockwise, Cast, Current, Delayed, Training
from tests.quant import reference
from tests.quant.cases import compiled, gradients, normal, put, training_products
from tests.support import need

both_frameworks = pytest.mark.parametrize("framework", ["torch", "jax"])
X, W, DY = normal((4, 16, 96), seed=1), normal((32, 96), seed=2), normal((4, 16, 32), seed=3)


#: Transformer Engine's recipes for the input, the weight and the gradient, and its transform.
PRESETS = {
    "fp8-training": (Current("e4m3"), Current("e4m3"), Current("e5m2"), False),
    "fp8-block-training": (*(Blockwise("e4m3", (rows, 128)) for rows in (1, 128, 1)), False),
    "mxfp8-training": (MX("e4m3"), MX("e4m3"), MX("e4m3"), False),
    "nvfp4-training": (NVFP4(), NVFP4((16, 16)), NVFP4(), True),
}


def products(recipe, grad_recipe, seed=None, x=X, dy=DY):
    return training_products(x, W, dy, recipe, recipe, grad_recipe, seed=seed)


def assert_close(found, wanted, tolerance=1e-4):
    for array, other in zip(found, wanted, strict=True):
        array = ferrule.to(array.detach() if hasattr(array, "detach") else array, "numpy")
        np.testing.assert_allclose(array.astype(float), other, rtol=tolerance, atol=1e-4)


def forward_and_backward(layer, framework, x=X, dy=DY):
    x, w, dy = (put(array, framework) for array in (x, W, dy))
    if framework == "jax":
        y, pull_back = need("jax").vjp(layer, x, w)
        return y, *pull_back(dy)
    y = layer(x.requires_grad_(), w.requires_grad_())
    return y, *need("torch").autograd.grad(y, (x, w), dy)


@both_frameworks
@pytest.mark.parametrize(
    ("recipe", "grad_recipe", "seed"),
    [
        (MX("e4m3"), None, None),
        (NVFP4(), None, 11),
        (Current("e4m3"), Current("e5m2"), None),
        (Blockwise("e4m3"), MX("e2m1"), None),
    ],
    ids=repr,
)
def test_each_product_quantizes_along_its_own_axis(framework, recipe, grad_recipe, seed):
    def layer(x, w):
        return ferrule.linear(x, w, recipe, grad_recipe, seed=seed)

    wanted = products(recipe, grad_recipe or recipe, seed)
    assert_close(forward_and_backward(layer, framework), wanted)


@both_frameworks
def test_compiled_with_a_seed_that_changes(framework):
    def layer(x, w, seed):
        return ferrule.linear(x, w, "mxfp8", "mxfp4", seed=seed)

    run = compiled(layer, framework, backend="inductor")
    for seed in (1, 2):
        array = put(np.array(seed, np.int32), framework)
        found = forward_and_backward(lambda x, w, array=array: run(x, w, array), framework)
        assert_close(found, products(MX("e4m3"), MX("e2m1"), seed))


@both_frameworks
def test_float32_weights_get_float32_gradients_beside_bfloat16(framework):
    x, dy = X.astype(ml_dtypes.bfloat16), DY.astype(ml_dtypes.bfloat16)
    found = forward_and_backward(lambda x, w: ferrule.linear(x, w, "mxfp8"), framework, x, dy)
    assert [ferrule.dtype(a.dtype).name for a in found] == ["bfloat16", "bfloat16", "float32"]
    wanted = products(MX("e4m3"), MX("e4m3"), x=x, dy=dy)
    assert_close(found[:2], wanted[:2], 2**-8)
    assert_close(found[2:], wanted[2:])


@both_frameworks
def test_float16_weights_do_not_narrow_the_operands_of_their_gradient(framework):
    x, dy = put(X * 2**20, framework), put(DY * 2**-26, framework)
    w = put(W.astype(np.float16), framework)
    if framework == "jax":
        (dw,) = need("jax").vjp(lambda w: ferrule.linear(x, w, "mxfp8"), w)[1](dy)
    else:
        (dw,) = need("torch").autograd.grad(ferrule.linear(x, w.requires_grad_(), "mxfp8"), w, dy)
    assert dw.dtype == w.dtype
    assert_close([dw], [products(MX("e4m3"), MX("e4m3"))[2] / 64], 1e-3)


def test_autocast_reaches_the_forward_matmul_but_not_the_quantization():
    torch, dy = need("torch"), DY.astype(ml_dtypes.bfloat16)
    layer = torch.autocast("cpu")(lambda x, w: ferrule.linear(x, w, "mxfp8"))
    found = forward_and_backward(layer, "torch", dy=dy)
    wanted = products(MX("e4m3"), MX("e4m3"), dy=dy)
    assert [array.dtype for array in found] == [torch.bfloat16, torch.float32, torch.float32]
    assert_close(found[:1], wanted[:1], 2**-8)
    assert_close(found[1:], wanted[1:])


@both_frameworks
@pytest.mark.parametrize("rows", [1, 22, 160])
@pytest.mark.parametrize("preset", PRESETS)
def test_each_presets_products_for_any_number_of_rows(framework, preset, rows):
    x, dy, bias = normal((rows, 96), seed=4), normal((rows, 32), seed=5), normal(32, seed=6)
    for seed in (None, 5):
        layer = functools.partial(ferrule.linear, recipe=preset, seed=seed)
        found = forward_and_backward(
            functools.partial(layer, bias=put(bias, framework)), framework, x, dy
        )
        y, dx, dw = training_products(x, W, dy, *PRESETS[preset], seed=seed)
        assert_close(found, (y + bias, dx, dw))


@both_frameworks
@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_compiled_with_rows_that_change(framework, preset):
    run = compiled(lambda x, w: ferrule.linear(x, w, preset), framework, backend="inductor")
    for rows in (22, 23):
        x, dy = normal((rows, 96), seed=4), normal((rows, 32), seed=5)
        wanted = training_products(x, W, dy, *PRESETS[preset])
        assert_close(forward_and_backward(run, framework, x, dy), wanted)


@both_frameworks
@pytest.mark.parametrize("grad", [MX("e2m1"), NVFP4((16, 16)), Cast("e2m1")], ids=repr)
@pytest.mark.parametrize("input", [Current("e4m3"), NVFP4((16, 16))], ids=repr)
def test_recipes_with_different_blocks_of_rows(framework, input, grad):
    x, dy, recipes = X[0, :5], DY[0, :5], (input, MX("e4m3"), grad)
    layer = functools.partial(ferrule.linear, recipe=Training(*recipes))
    wanted = training_products(x, W, dy, *recipes)
    assert_close(forward_and_backward(layer, framework, x, dy), wanted)
    x, w, dy = (put(array, framework) for array in (x, W, dy))
    assert_close(gradients(lambda x: (layer(x, w) * dy).sum(), framework, x), wanted[1:2])
    assert_close(gradients(lambda w: (layer(x, w) * dy).sum(), framework, w), wanted[2:])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float16])
def test_the_order_of_the_transform_gives_the_exact_sum_within_its_rounding(dtype):
    sylvester = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4)
    x = normal((16, 4096), dtype)
    exact = (x.astype(float).T @ (np.diag(reference.HADAMARD_SIGNS) @ sylvester / 4)).T
    bound = abs(exact) * float(ml_dtypes.finfo(dtype).eps) / 2 + abs(x.astype(float)).sum(0) / 2**24
    assert (abs(reference.hadamard(x).astype(float) - exact) <= bound).all()


def test_the_transform_cancels_in_the_gradient_of_the_weight():
    layer = functools.partial(ferrule.linear, recipe=Training("mxfp8", "mxfp8", "mxfp8", True))
    dw, exact = forward_and_backward(layer, "torch")[2], DY.reshape(-1, 32).T @ X.reshape(-1, 96)
    assert np.linalg.norm(dw.numpy() - exact) < 0.05 * np.linalg.norm(exact)


@both_frameworks
@pytest.mark.parametrize(("preset", "share"), [("mxfp8-training", 0.52), ("nvfp4-training", 0.29)])
def test_the_input_is_saved_quantized(framework, preset, share):
    module, saved = need(framework), []
    x, w = put(normal((256, 96), ml_dtypes.bfloat16), framework), put(W, framework)
    if framework == "jax":
        pull_back = module.vjp(lambda x, w: ferrule.linear(x, w, preset), x, w)[1]
        saved = [array for array in module.tree.leaves(pull_back) if array.shape != W.shape]
        size = sum(array.size * ferrule.dtype(array.dtype).bits / 8 for array in saved)
    else:
        with module.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            ferrule.linear(x.requires_grad_(), w.requires_grad_(), preset)
        size = sum(array.nbytes for array in saved if array is not w)
    assert share - 0.01 < size / x.nbytes <= share


def test_the_result_may_be_changed_in_place():
    x, w = put(X[0, :5], "torch"), put(W, "torch").requires_grad_()
    ferrule.linear(x, w, "nvfp4-training").mul_(put(DY[0, :5], "torch")).sum().backward()
    assert_close(
        [w.grad], training_products(X[0, :5], W, DY[0, :5], *PRESETS["nvfp4-training"])[2:]
    )


@both_frameworks
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("preset", ["fp8-training", "nvfp4-training"])
def test_each_expert_trains_as_a_layer_of_its_own(framework, preset, is_compiled):
    sizes = np.int32([5, 0, 19])
    x, dy = normal((24, 96), seed=4), normal((24, 32), seed=5)
    w, bias = normal((3, 32, 96), seed=6) * np.float32([1, 2, 5])[:, None, None], normal((3, 32))

    def layer(x, w, bias, sizes):
        return ferrule.grouped_linear(x, w, sizes, preset, bias=bias)

    run = functools.partial(
        compiled(layer, framework, dynamic=False) if is_compiled else layer,
        sizes=put(sizes, framework),
    )
    arrays = [put(array, framework) for array in (x, w, bias)]
    found = gradients(lambda *a: (run(*a) * put(dy, framework)).sum(), framework, *arrays)
    first, last = (
        training_products(x[rows], w[expert], dy[rows], *PRESETS[preset])
        for expert, rows in ((0, slice(5)), (2, slice(5, None)))
    )
    wanted = [
        np.concatenate([first[0], last[0]]) + bias.repeat(sizes, 0),
        np.concatenate([first[1], last[1]]),
        np.stack([first[2], 0 * first[2], last[2]]),
        np.stack([dy[:5].sum(0), 0 * dy[0], dy[5:].sum(0)]),
    ]
    assert_close([run(*arrays), *found], wanted)


def test_wrong_sizes_are_refused_or_give_nan_when_traced():
    x, w, sizes = put(X[0], "jax"), put(W[None], "jax"), put(np.int32([15]), "jax")
    with pytest.raises(ferrule.ShapeError, match="add up to 16"):
        ferrule.grouped_linear(x, w, sizes, "mxfp8")
    run = need("jax").jit(lambda sizes: ferrule.grouped_linear(x, w, sizes, "mxfp8"))
    assert np.isnan(run(sizes)).all()


def test_a_training_recipe_is_a_value():
    recipe = Training("nvfp4", NVFP4((16, 16)), "nvfp4", hadamard=True)
    assert recipe == ferrule.recipes.resolve("nvfp4-training") == pickle.loads(pickle.dumps(recipe))
    with pytest.raises(ferrule.Error, match="Training: grad: the Hadamard transform is for MX"):
        Training("nvfp4", "nvfp4", "fp8", hadamard=True)
    for given in (recipe, "nvfp4-training"):
        with pytest.raises(ferrule.Error, match="pass one of its three recipes"):
            ferrule.quantize(W, given)


@pytest.mark.parametrize(
    ("recipe", "options", "words"),
    [
        ("nvfp4", {}, "needs the layout 'colwise' or 'both'"),
        ("nvfp4", {"layout": "both", "amax": 1.0}, "amax= cannot go with hadamard=True"),
        ("fp8", {"layout": "both"}, "is for MX, and for NVFP4 with 1x16 blocks"),
    ],
)
def test_refusals_of_the_transform(recipe, options, words):
    with pytest.raises(ferrule.Error, match=words):
        ferrule.quantize(W, recipe, hadamard=True, **options)


@both_frameworks
def test_gradient_of_a_vmap(framework):
    module = need(framework)
    x, w, dy = (put(a, framework) for a in (X.reshape(2, 32, 96), W, DY.reshape(2, 32, 32)))

    def loss(x, w):
        return (module.vmap(lambda rows: ferrule.linear(rows, w, "mxfp8"))(x) * dy).sum()

    grad = module.func.grad if framework == "torch" else module.grad
    _, dx, dw = products(MX("e4m3"), MX("e4m3"))
    assert_close(grad(loss, (0, 1))(x, w), (dx.reshape(2, 32, 96), dw))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_refuses_a_gradient(strict):
    torch = need("torch")

    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return ferrule.linear(x, w, "mxfp8")

    x, w = put(X, "torch"), put(W, "torch").requires_grad_()
    y = torch.export.export(Layer(), (x, w), strict=strict).module()(x, w)
    assert_close([y], products(MX("e4m3"), MX("e4m3"))[:1])
    with pytest.raises(ferrule.Error, match="no vjp"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("frameworks", "w", "recipe", "words"),
    [
        (("numpy", "numpy"), W, "mxfp8", "x is expected to be a torch or jax array"),
        (("torch", "numpy"), W, "mxfp8", "w is expected to be a torch array like x"),
        (("torch", "torch"), W[:, :64], "mxfp8", "but got (4, 16, 96) and (32, 64)"),
        (("torch", "torch"), W.astype(float), "mxfp8", "dtype of w is expected to be float32,"),
        (("torch", "torch"), W, Delayed("e4m3"), "use Current, MX, Blockwise, NVFP4 or Cast"),
    ],
)
def test_refusals(frameworks, w, recipe, words):
    with pytest.raises(ferrule.Error, match=re.escape(words)):
        ferrule.linear(put(X, frameworks[0]), put(w, frameworks[1]), recipe)

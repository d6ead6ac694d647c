"""The low-precision linear layer, against products of the reference's values."""

import functools
import re
import runpy

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule.recipes import MX, NVFP4, Blockwise, Current, Delayed
from tests.quant.cases import compiled, expected, gradients, normal, put
from tests.support import ROOT, need

both_frameworks = pytest.mark.parametrize("framework", ["torch", "jax"])
X, W, DY = normal((4, 16, 96), seed=1), normal((32, 96), seed=2), normal((4, 16, 32), seed=3)


def products(recipe, grad_recipe, seed=None, x=X, dy=DY):
    def values(array, recipe, layout, seed=None):
        matrix = array.reshape(-1, array.shape[-1])
        return expected(matrix, recipe, layout, seed=seed).values.astype(np.float64)

    y = values(x, recipe, "rowwise") @ values(W, recipe, "rowwise").T
    dx = values(dy, grad_recipe, "rowwise", seed) @ values(W, recipe, "colwise")
    dw = values(dy, grad_recipe, "colwise", seed).T @ values(x, recipe, "colwise")
    return y.reshape(dy.shape), dx.reshape(x.shape), dw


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
def test_only_the_gradient_of_w_needs_whole_blocks_of_rows(framework):
    x, w, dy = (put(array, framework) for array in (X[0, :5], W, DY[0, :5]))
    (dx,) = gradients(lambda x: (ferrule.linear(x, w, "mxfp8") * dy).sum(), framework, x)
    assert_close([dx], [products(MX("e4m3"), MX("e4m3"))[1][0, :5]])
    with pytest.raises(ferrule.ShapeError, match=r"linear: .* 5 is not a multiple of 32"):
        gradients(lambda w: ferrule.linear(x, w, "mxfp8").sum(), framework, w)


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


@both_frameworks
def test_the_examples_loss_tracks_bfloat16(framework, monkeypatch, request):
    module = need(framework)
    if framework == "torch":  # On a busy machine, its threads mostly wait for one another.
        request.addfinalizer(functools.partial(module.set_num_threads, module.get_num_threads()))
        module.set_num_threads(1)
    monkeypatch.syspath_prepend(ROOT / "examples" / "train_mxfp8")
    train = runpy.run_path(ROOT / "examples" / "train_mxfp8" / f"in_{framework}.py")["train"]
    plain, quantized = (np.reshape(train(recipe), (-1, 20)).mean(1) for recipe in (None, "mxfp8"))
    assert plain[-1] < plain[0] / 3
    assert (quantized != plain).all()
    np.testing.assert_allclose(quantized, plain, rtol=0.05)

"""Each preset, and what is built on them, once on a GPU against the CPU."""

import ml_dtypes
import numpy as np
import pytest

import ferrule
from tests.quant.vectors import assert_same_bits, host

PRESETS = ("fp8", "fp8-channel", "fp8-block", "mxfp8", "mxfp6", "mxfp4", "nvfp4")
X, W, GRADIENT = np.random.default_rng(0).standard_normal((3, 256, 256), np.float32)


@pytest.mark.parametrize("recipe", PRESETS)
def test_a_round_trip_in_both_directions(on_gpu, device, recipe):
    x = X.astype(ml_dtypes.bfloat16)
    options = recipe, "both", "compact" if recipe.startswith("fp8") else "swizzled"
    pairs = ferrule.quantize(on_gpu(x), *options), ferrule.quantize(x, *options)
    for found, wanted in zip(*pairs, strict=True):
        assert ferrule.device(found.data).type == device
        assert_same_bits(host(found.data), host(wanted.data))
        assert_same_bits(host(found.scale), host(wanted.scale))
        assert_same_bits(host(found.dequantize("float32")), wanted.dequantize("float32"))


@pytest.mark.parametrize(("recipe", "seed"), [("mxfp8", None), ("nvfp4", None), ("nvfp4", 7)])
def test_the_hadamard_transform_in_the_colwise_direction(on_gpu, device, recipe, seed):
    def quantize(x):
        return ferrule.quantize(x, recipe, "both", "swizzled", seed=seed, hadamard=True)

    x = X.astype(ml_dtypes.bfloat16)
    for found, wanted in zip(quantize(on_gpu(x)), quantize(x), strict=True):
        assert ferrule.device(found.data).type == device
        assert_same_bits(host(found.data), host(wanted.data))
        assert_same_bits(host(found.scale), host(wanted.scale))
        assert_same_bits(host(found.dequantize("float32")), wanted.dequantize("float32"))


def test_delayed_scaling_keeps_its_state_on_the_device(on_gpu, device):
    recipe = ferrule.recipes.Delayed("e4m3", history_len=4)

    def two_steps(x):
        state = recipe.init(like=x)
        for _ in range(2):
            q = ferrule.quantize(x, recipe, state=state)
            state = recipe.update(state, q.amax)
        return q.data, state.multiplier, state.history

    for found, wanted in zip(two_steps(on_gpu(X)), two_steps(X), strict=True):
        assert ferrule.device(found).type == device
        assert_same_bits(host(found), host(wanted))


def assert_products_match(*found):
    def rounded(matrix):
        return ferrule.fake_quantize(np.ascontiguousarray(matrix), "mxfp8").astype(np.float64)

    for result, (a, b) in zip(found, [(X, W), (GRADIENT, W.T), (GRADIENT.T, X.T)], strict=True):
        np.testing.assert_allclose(host(result), rounded(a) @ rounded(b).T, rtol=0, atol=1e-2)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_linear_and_its_gradients_in_torch(torch, torch_compile, device, compiled):
    x, w = (torch.tensor(array, device=device, requires_grad=True) for array in (X, W))

    def layer(x, w):
        return ferrule.linear(x, w, "mxfp8")

    y = (torch_compile(layer) if compiled else layer)(x, w)
    y.backward(torch.tensor(GRADIENT, device=device))
    assert_products_match(y, x.grad, w.grad)


def test_linear_and_its_gradients_in_jax(jax):
    @jax.jit
    def step(x, w):
        y, backward = jax.vjp(lambda x, w: ferrule.linear(x, w, "mxfp8"), x, w)
        return y, *backward(GRADIENT)

    assert_products_match(*step(X, W))

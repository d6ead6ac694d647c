"""Kernels, recipes and references that the tests of both frameworks share."""

import numpy as np
from numpy.testing import assert_array_equal

import ferrule
from ferrule import recipes

E4M3, E5M2, E2M1 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
DELAYED = recipes.Delayed(E4M3, history_len=4)
RECIPES = {
    **{name: name for name in ("fp8", "fp8-channel", "fp8-block", "mxfp8", "mxfp6", "mxfp4")},
    "nvfp4": "nvfp4",
    "nvfp4-2d": recipes.NVFP4((16, 16), rule="search"),
    "1x128": recipes.Blockwise(E5M2),
    "cast": recipes.Cast(E2M1),
    "delayed": DELAYED,
}
#: The most that one rounding moves a value, as a share of the largest magnitude.
STEP = {"fp8": 1 / 16, "fp8-channel": 1 / 16, "fp8-block": 1 / 16, "mxfp8": 1 / 16}
STEP |= {"mxfp6": 1 / 16, "1x128": 1 / 8, "mxfp4": 1 / 5, "nvfp4": 1 / 5, "nvfp4-2d": 1 / 5}

#: The shape of x in each call of the kernels below.
seen = []

affine = ferrule.kernel(
    "sharded::affine(x: float32[..., n], w: float32[n]) -> (y: float32[..., n])"
)
running_sum = ferrule.kernel("sharded::running_sum(x: float32[m, n]) -> (y: float32[m, n])")
add_ = ferrule.kernel(
    "sharded::add_(mut total: float32[..., n], x: float32[..., n]) -> (largest: float32[...])"
)


@affine.implement
def _(x, w, y):
    seen.append(x.shape)
    y[...] = x[..., ::-1] * w


@affine.vjp
def _(inputs, outputs, cotangents):
    (x, w), (dy,) = inputs, cotangents
    reversed_x = affine(x, w * 0 + 1)
    return affine(dy * w, w * 0 + 1), (dy * reversed_x).reshape((-1, w.shape[0])).sum(0)


@running_sum.implement
def _(x, y):
    seen.append(x.shape)
    y[...] = x.cumsum(0).cumsum(1)


@add_.implement
def _(total, x, largest):
    total += x
    largest[...] = total.max(-1)


def exact(*shape, seed=0):
    """Small multiples of a quarter, on which float32 sums and products are exact."""
    return np.random.default_rng([seed, *shape]).integers(-16, 17, shape).astype(np.float32) / 4


def varied(*shape, seed=0):
    """Magnitudes that differ from place to place, so that a misplaced scale shows."""
    random = np.random.default_rng([seed, *shape])
    return (random.normal(size=shape) * np.exp(2 * random.normal(size=shape))).astype(np.float32)


def options_for(name):
    return {"state": DELAYED.update(DELAYED.init(), 30.0)} if name == "delayed" else {}


def scale_layouts(name):
    if name.startswith(("mx", "nv")):
        return ("compact", "padded", "swizzled")
    return ("compact", "padded") if name in ("fp8-block", "1x128") else ("compact",)


def stored_bytes(array):
    from ferrule.quant.arrays import on_host

    return None if array is None else np.ascontiguousarray(on_host(array)).view(np.uint8)


def assert_same_bits(actual, expected, case=""):
    """The arrays as they are stored, with their padding."""
    assert (actual.shape, actual.scale_layout) == (expected.shape, expected.scale_layout), case
    for part in ("data", "scale", "amax"):
        pair = [stored_bytes(getattr(q, part)) for q in (actual, expected)]
        assert_array_equal(*pair, f"{part} of {case}", strict=True)


def modelled_sum(tensors, name):
    """What `reduce_scatter` is said to compute, for a recipe whose blocks lie along rows."""
    shared = {"amax": max(float(np.abs(x).max()) for x in tensors)} if name == "nvfp4" else {}
    return np.sum([ferrule.fake_quantize(x, name, **shared) for x in tensors], 0, np.float64)


def assert_within_bound(actual, tensors, name, part=..., requantized=False):
    """The bounds in the reductions' docstrings, and a far tighter one on the mean square."""
    exact_sum = np.sum(tensors, 0, np.float64)
    largest = len(tensors) * np.abs(tensors).max()
    bound = STEP[name] * largest
    bound += requantized * STEP[name] * (np.abs(exact_sum).max() + bound)
    error = np.asarray(actual, np.float64) - exact_sum[part]
    assert error.shape == exact_sum[part].shape
    assert np.abs(error).max() <= bound, (name, np.abs(error).max(), bound)
    if error.size > 100:
        relative = np.linalg.norm(error) / np.linalg.norm(exact_sum[part])
        assert 0 < relative < STEP[name] * (1.2 if requantized else 0.9), (name, relative)


def gaussians(count, *shape):
    return [np.random.default_rng(i).normal(size=shape).astype(np.float32) for i in range(count)]

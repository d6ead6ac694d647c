"""Recipes, awkward inputs and frameworks for the tests to range over."""

import dataclasses

import ml_dtypes
import numpy as np

import ferrule
from ferrule.recipes import MX, NVFP4, Blockwise, Cast, Current
from tests.quant import reference
from tests.quant.vectors import assert_same_bits
from tests.support import need

WIDE = (np.float32, ml_dtypes.bfloat16, np.float16)
FRAMEWORKS = ("numpy", "torch", "jax", "paddle")
RECIPES = [
    *(Cast(element) for element in reference.FORMATS),
    Current("e4m3"),
    Current("e5m2", pow2=True, epsilon=1e-3),
    Current("e4m3", scale_dtype="float16"),
    *(MX(element, rule) for element in reference.FORMATS for rule in ("up", "floor", "search")),
    *(MX(element, "threshold") for element in ("e4m3", "e2m1", "e2m3")),
    Blockwise("e4m3"),
    Blockwise("e5m2", (128, 128), pow2=False, epsilon=0.5),
    Blockwise("e4m3", (128, 128), pow2=False, scale_dtype="bfloat16"),
    Blockwise("e4m3", (1, None), pow2=False),
    *(NVFP4(block, rule) for block in ((1, 16), (16, 16)) for rule in ("amax", "search")),
]
#: One recipe for each way of storing a tensor.
STORAGES = [
    *(Cast("e2m1"), Current("e4m3"), MX("e4m3"), MX("e2m3"), MX("e2m1")),
    *(Blockwise("e4m3", block) for block in ((1, 128), (128, 128), (1, None))),
    *(NVFP4(), NVFP4((16, 16))),
]


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


@np.errstate(all="ignore")
def awkward(rng, shape, dtype, finite=True):
    """Rows of very different sizes, with zeros of both signs and many ties."""
    low, high = (-26, 14) if dtype is np.float16 else (-150, 125)
    exponents = np.clip(rng.integers(low, high) + rng.integers(-6, 7, (shape[0], 1)), low, high)
    x = rng.standard_normal(shape)
    x = np.where(rng.random(shape) < 0.3, np.round(x * 8) / 8, x).clip(-3.9, 3.9)
    x[rng.integers(shape[0])] *= 0
    if not finite:
        x.flat[rng.integers(x.size, size=3)] = rng.choice([np.nan, -np.nan, np.inf, -np.inf], 3)
    return (x * 2.0**exponents).astype(dtype)


def scale_layouts(recipe):
    return ("compact", "padded", "swizzled")[: 2 + isinstance(recipe, MX | NVFP4)]


def _words(recipe):
    return type(recipe).__name__.lower(), recipe.element.name.partition("_")[2][:4]


def expected(x, recipe, layout="rowwise", **extra):
    """The reference's result for a matrix."""
    options = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(recipe)}
    options.pop("element", None)
    if "scale_dtype" in options:
        options["scale_dtype"] = recipe.scale_dtype.name
    extra |= {"colwise": layout == "colwise", "input_dtype": x.dtype.name}
    return reference.quantize(x.astype(np.float32), *_words(recipe), **options, **extra)


def training_products(x, w, dy, input, weight, grad, hadamard=False, seed=None):
    """y, dx and dw of a linear layer in float64, from the reference's values."""

    def values(array, recipe, layout, seed=None, transforms=False):
        matrix = array.reshape(-1, array.shape[-1])
        matrix = np.pad(matrix, ((0, -len(matrix) % 32), (0, 0)))
        matrix = reference.hadamard(matrix) if transforms else matrix
        return expected(matrix, recipe, layout, seed=seed).values.astype(np.float64)

    rows, outputs = x.size // x.shape[-1], len(w)
    y = values(x, input, "rowwise") @ values(w, weight, "rowwise")[:outputs].T
    dx = values(dy, grad, "rowwise", seed) @ values(w, weight, "colwise")[:outputs]
    dw = values(dy, grad, "colwise", seed, hadamard).T @ values(x, input, "colwise", None, hadamard)
    return y[:rows].reshape(dy.shape), dx[:rows].reshape(x.shape), dw


def expected_storage(result, recipe, layout, scale_layout):
    options = {"scale_layout": scale_layout, "block": getattr(recipe, "block", None)}
    return reference.stored(result, *_words(recipe), colwise=layout == "colwise", **options)


@np.errstate(all="ignore")
def assert_same_values(actual, wanted):
    """Bit for bit once `wanted` is rounded to the type of `actual`; all NaNs are alike."""
    actual = ferrule.to(actual.detach() if hasattr(actual, "detach") else actual, "numpy")
    wanted = wanted.astype(actual.dtype)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(wanted))
    assert_same_bits(*(np.where(np.isnan(wanted), 0, a).astype(a.dtype) for a in (actual, wanted)))


def put(array, framework):
    need(framework)
    return ferrule.to(array, framework, copy=True)


def compiled(function, framework, backend="aot_eager", dynamic=True):
    module = need(framework)
    if framework == "torch":
        module.compiler.reset()
        return module.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)
    if framework == "paddle":
        return module.jit.to_static(function, full_graph=True)
    return module.jit(function)


def gradients(function, framework, *arrays):
    """Of a function's scalar result, for each argument."""
    module = need(framework)
    if framework == "jax":
        return module.grad(function, tuple(range(len(arrays))))(*arrays)
    leaves = [array.detach().requires_grad_() for array in arrays]
    function(*leaves).backward()
    return [leaf.grad for leaf in leaves]

"""The variants of the quantization kernels, with inputs, and their comparison with the CPU's."""

import itertools
import os
import zlib

import ml_dtypes
import numpy as np

import ferrule
from ferrule.quant.formats import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    FLOAT_TYPES,
)
from ferrule.quant.ops.amax import Amax
from ferrule.quant.ops.delayed_update import DelayedUpdate
from ferrule.quant.ops.dequantize import Dequantize
from ferrule.quant.ops.hadamard_amax import HadamardAmax
from ferrule.quant.ops.operation import usual_rule
from ferrule.quant.ops.quantize import Quantize
from ferrule.quant.ops.relayout import Relayout
from ferrule.quant.ops.tensor_scale import TensorScale
from ferrule.quant.storage import storage_of
from ferrule.recipes import MX, NVFP4, Blockwise, Cast, Current, Delayed
from tests.quant.vectors import assert_same_bits, host

#: Every case in the place of a covering subset. Compiling them takes over an hour of one core.
FULL = bool(os.environ.get("FERRULE_TEST_ALL_GPU_VARIANTS"))
LAYOUTS = ("rowwise", "colwise", "both")
FP8, ELEMENTS = (E4M3, E5M2), (E4M3, E5M2, E2M3, E3M2, E2M1)
SEEDS = (np.int32(-5), np.uint64(2**63 + 11), np.uint32(2**31 + 3), np.int64(-(2**40)))
_FLOAT_OPTIONS = (
    {"pow2": True},
    {},
    {"pow2": True, "epsilon": 2.0**-10, "scale_dtype": "float16"},
    {"epsilon": 0.25, "scale_dtype": "bfloat16"},
    {"scale_dtype": "float16"},
)


def nvfp4(rows=1, rule="amax"):
    return NVFP4(block=(rows, 16), rule=rule)


def blockwise(block, element=E4M3, pow2=False, **options):
    return Blockwise(element, block, pow2, **options)


_BLOCKS = ((1, 128), (128, 128), (1, None))
#: What decides how a tensor is stored, and then what only picks its scales.
STORAGES = [
    *map(Cast, ELEMENTS),
    *(kind(element) for kind in (Current, Delayed) for element in FP8),
    *map(MX, ELEMENTS),
    *(nvfp4(rows) for rows in (1, 16)),
    *(blockwise(block, element) for block in _BLOCKS for element in FP8),
]
RECIPES = [
    *STORAGES,
    *(MX(element, rule=rule) for element in ELEMENTS for rule in ("floor", "search")),
    *(MX(element, rule="threshold") for element in (E4M3, E2M3, E2M1)),
    *(nvfp4(rows, "search") for rows in (1, 16)),
    *(
        blockwise(block, FP8[i % 2], **options)
        for i, (block, options) in enumerate(itertools.product(_BLOCKS, _FLOAT_OPTIONS))
        if options
    ),
]
HADAMARD_RECIPES = [
    recipe
    for recipe in RECIPES
    if recipe._format.has_byte_scales and not recipe._format.has_2d_blocks
]


def scale_layouts(recipe):
    format = recipe._format
    padded = storage_of(format, False, "padded").is_padded
    return ("compact", "padded", "swizzled")[: 1 + padded + format.has_byte_scales]


def quantizer(recipe, layout, scale_layout, stochastic=False, hadamard=False):
    directions = {"rowwise": [False], "colwise": [True], "both": [False, True]}[layout]
    storages = tuple(storage_of(recipe._format, colwise, scale_layout) for colwise in directions)
    return Quantize(storages, recipe._rule, stochastic, hadamard)


def dequantizer(recipe, colwise, scale_layout, output, role=""):
    storage = storage_of(recipe._format, colwise, scale_layout)
    return Dequantize(storage, ferrule.dtype(output), role, recipe._rule.is_delayed)


def relayout(recipe, colwise, *layouts):
    return Relayout(*(storage_of(recipe._format, colwise, layout) for layout in layouts))


def tensor_scale(recipe):
    return TensorScale(recipe._format, recipe._rule)


def quantizers(recipe):
    options = itertools.product(LAYOUTS, scale_layouts(recipe), (False, True))
    return [quantizer(recipe, *chosen) for chosen in options]


def hadamard_quantizers(recipe):
    options = itertools.product(LAYOUTS[1:], scale_layouts(recipe), (False, True))
    return [quantizer(recipe, *chosen, hadamard=True) for chosen in options]


def dequantizers(recipe):
    roles = ("amax", "factor", "divisor") if isinstance(recipe, NVFP4) else ("",)
    options = itertools.product((False, True), scale_layouts(recipe), FLOAT_TYPES, roles)
    return [dequantizer(recipe, *chosen) for chosen in options]


def relayouts(recipe):
    pairs = itertools.product((False, True), itertools.permutations(scale_layouts(recipe), 2))
    return [relayout(recipe, colwise, *pair) for colwise, pair in pairs]


def tensor_scales():
    recipes = (Current(element, **options) for element in FP8 for options in _FLOAT_OPTIONS)
    return [tensor_scale(recipe) for recipe in (*recipes, nvfp4())]


def updates():
    options = itertools.product(FP8, (0, 3, -2), ("max", "most_recent"), (False, True))
    return [DelayedUpdate(*chosen) for chosen in options]


def _some(make, recipes, count):
    """`count` variants of each recipe, taking turns so that similar recipes get different ones."""
    chosen = []
    for turn, recipe in enumerate(recipes):
        options = make(recipe)
        if FULL or len(options) <= count:
            chosen += options
        else:
            chosen += [options[(turn * count + i) * 7 % len(options)] for i in range(count)]
    return chosen


def covering_variants():
    return [
        Amax(),
        HadamardAmax(),
        *tensor_scales(),
        *updates()[:: 1 if FULL else 5],
        *_some(quantizers, RECIPES, 2),
        *_some(hadamard_quantizers, HADAMARD_RECIPES, 1),
        *_some(dequantizers, STORAGES, 2),
        *_some(relayouts, STORAGES, 2),
    ]


def name_of(variant):
    return variant.signature().partition("(")[0].removeprefix("ferrule::")


def _number(variant):
    return zlib.crc32(name_of(variant).encode())


def ragged_shape(variant):
    """More than one tile, and as odd as the variant allows."""
    format = _format_of(variant)
    if isinstance(variant, HadamardAmax):
        return 144, 149
    if getattr(variant, "hadamard", False) and len(variant.storages) == 1:
        return 160, 77
    if format is None or format.has_byte_scales:
        return 160, 96
    return (134, 150) if format.element == E2M1 else (131, 149)


def _storage_read_by(variant):
    return getattr(variant, "source", None) or getattr(variant, "storage", None)


def _format_of(variant):
    return getattr(_storage_read_by(variant) or variant, "format", None)


def matrix(shape, dtype, random):
    """Patches of 32 by 32 with magnitudes of their own, and the values that break kernels."""
    rows, columns = np.indices(shape, sparse=True)
    low, high = (-22, 13) if dtype == "float16" else (-140, 124)
    exponents = np.where(random.random(99) < 0.7, 0, random.integers(low, high, 99))
    exponents = np.minimum(exponents, high if random.random() < 0.5 else 3)
    x = random.standard_normal(shape) * 2.0 ** exponents[(rows // 32 * 7 + columns // 32) % 99]
    coarse = (rows + columns // 32) % 5 == 0  # Ties.
    x = np.where(coarse, x.astype(ml_dtypes.float8_e5m2).astype(float).clip(-9, 9) * 1.5, x)
    x[32:64, :32], x[:1, 32:] = 0.0, -0.0
    x[96:128, 64:96] = np.nan
    odd = [np.nan, -np.nan, 0.0, -0.0, *([np.inf, -np.inf] if random.random() < 0.3 else [])]
    if x.size:
        x.flat[random.integers(0, x.size, 4 * len(odd))] = odd * 4
    return x.astype(ferrule.dtype(dtype).to("numpy"))


def hadamard_matrix(shape, dtype):
    """Columns of different magnitudes, with sums that cancel, underflow and overflow."""
    random, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    x = random.standard_normal(shape) * 2.0 ** random.integers(-9, 9, shape[1])
    x[:, 0], x[:, 1], x[:, 2] = 0.0, -0.0, 1.1
    x[:, 3] = random.integers(-9, 9, len(x)) * float(info.smallest_subnormal)
    x[:, 4] = random.choice([-1, 1], len(x)) * float(info.max)
    x[5, 5], x[9, 6], x[3, 7], x[12, 7] = np.nan, np.inf, np.inf, -np.inf
    return x.astype(dtype)


def _quantizer_inputs(variant, shape, dtype, random):
    x = matrix(shape, dtype, random)
    inputs = [x]
    if variant.format.has_one_scale:
        inputs.append(np.float32([37.3]))
    elif variant.format.has_tensor_scale:
        inputs.append(ferrule.amax(x) if random.random() < 0.3 else np.float32([5.7]))
        if variant.hadamard and len(variant.storages) == 2:
            inputs.append(np.float32([8.3]))
    if variant.stochastic:
        inputs.append(np.array([SEEDS[_number(variant) // 3 % len(SEEDS)]]))
    return inputs


def _stored_inputs(variant, shape, random):
    """Every code, and every scale of one byte, in arrays of the shapes that quantizing gives."""
    storage = _storage_read_by(variant)
    format = storage.format
    source = Quantize((storage,), usual_rule(format))
    made = source.kernel()(*_quantizer_inputs(source, shape, "float32", random))
    inputs = list(made if isinstance(made, tuple) else [made])[: 1 + format.has_blocks]
    for array in inputs:
        if array.itemsize == 1:
            limit = 64 if array.dtype.name.startswith("float6") else 256
            array.view(np.uint8)[...] = random.integers(0, limit, array.shape)
    if isinstance(variant, Dequantize) and format.needs_amax:
        inputs.append(np.float32([0.0371]))
    return inputs


def input_sets(variant, shape, dtype=None):
    random = np.random.default_rng(_number(variant))
    dtype = dtype or FLOAT_TYPES[_number(variant) % len(FLOAT_TYPES)].name
    special = [0, 1e-45, 1e-38, 1.3e-36, 1.32e-36, 1e-5, 448, 448.00003, 7e4, 3.4e38, np.inf]
    special += [np.nan, -1]
    match variant:
        case Amax():
            return [[matrix(shape, dtype, random)], [np.full(3, np.nan, np.float32).astype(dtype)]]
        case HadamardAmax():
            # Infinity would hide every other value.
            finite = random.standard_normal(shape).astype(ferrule.dtype(dtype).to("numpy"))
            finite[::23, ::3] = np.nan
            return [[matrix(shape, dtype, random)], [finite], [np.full_like(finite[:16], np.nan)]]
        case TensorScale():
            return [[np.float32([amax])] for amax in special]
        case DelayedUpdate():
            amax = np.float32([0, 1e-45, 3, np.inf, np.nan])[:, None]
            states = (random.random((len(amax), h), np.float32) for h in (1, 1500))
            return [[np.full_like(amax, 1.5), history, amax] for history in states]
        case Quantize():
            return [_quantizer_inputs(variant, shape, dtype, random)]
    return [_stored_inputs(variant, shape, random)]


def _comparable(array, variant):
    array = host(array)
    if isinstance(variant, Dequantize):  # Which NaN comes out is not specified.
        array = array.astype(np.float32)
        return np.where(np.isnan(array), np.float32(np.nan), array)
    return array


def assert_matches_cpu(variant, convert, shape=None, dtype=None):
    """Every byte of every output, padding included. `convert` puts an array on the device."""
    kernel = variant.kernel()
    for inputs in input_sets(variant, shape or ragged_shape(variant), dtype):
        results = kernel(*map(convert, inputs)), kernel(*inputs)
        found, wanted = (result if isinstance(result, tuple) else (result,) for result in results)
        for output, *pair in zip(kernel.signature.outputs, found, wanted, strict=True):
            actual, expected = (_comparable(array, variant) for array in pair)
            assert_same_bits(actual, expected, f"{name_of(variant)}: {output.name}")

"""The variants of the quantization kernels, with inputs, and their comparison with the CPU's."""

import itertools
import os
import zlib

import ml_dtypes
import numpy as np
from quant_vectors import assert_same_bits, host

import ferrule
from ferrule.quant import variants
from ferrule.quant.declare import kernel_for
from ferrule.quant.scheme import E2M1, E2M3, E3M2, E4M3, E5M2, WHOLE, WIDE, Scheme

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


def mx(element, rule="up"):
    return Scheme("mx", element, (1, 32), rule)


def nvfp4(rows=1, rule="amax"):
    return Scheme("nvfp4", E2M1, (rows, 16), rule)


def blockwise(block, element=E4M3, **options):
    return Scheme("blockwise", element, block, **options)


_BLOCKS = ((1, 128), (128, 128), (1, WHOLE))
#: What decides how a tensor is stored, and then what only picks its scales.
STORAGES = [
    *(Scheme("cast", element) for element in ELEMENTS),
    *(Scheme(kind, element) for kind in ("current", "delayed") for element in FP8),
    *map(mx, ELEMENTS),
    *(nvfp4(rows) for rows in (1, 16)),
    *(blockwise(block, element) for block in _BLOCKS for element in FP8),
]
SCHEMES = [
    *STORAGES,
    *(mx(element, rule) for element in ELEMENTS for rule in ("floor", "search")),
    *(mx(element, "threshold") for element in (E4M3, E2M3, E2M1)),
    *(nvfp4(rows, "search") for rows in (1, 16)),
    *(
        blockwise(block, FP8[i % 2], **options)
        for i, (block, options) in enumerate(itertools.product(_BLOCKS, _FLOAT_OPTIONS))
        if options
    ),
]


def scale_layouts(scheme):
    padded = scheme.has_blocks and scheme.block[1] != WHOLE
    return ("compact", "padded", "swizzled")[: 1 + padded + scheme.has_byte_scales]


def quantizers(scheme):
    options = itertools.product(LAYOUTS, scale_layouts(scheme), (False, True))
    return [variants.Quantize(scheme, *chosen) for chosen in options]


def dequantizers(scheme):
    roles = ("amax", "factor", "divisor") if scheme.kind == "nvfp4" else ("",)
    options = itertools.product((False, True), scale_layouts(scheme), WIDE, roles)
    return [variants.Dequantize(scheme, *chosen) for chosen in options]


def relayouts(scheme):
    pairs = itertools.product((False, True), itertools.permutations(scale_layouts(scheme), 2))
    return [variants.Relayout(scheme, colwise, *pair) for colwise, pair in pairs]


def tensor_scales():
    schemes = (Scheme("current", e, **options) for e in FP8 for options in _FLOAT_OPTIONS)
    return [variants.TensorScale(scheme) for scheme in (*schemes, nvfp4())]


def updates():
    options = itertools.product(FP8, (0, 3, -2), ("max", "most_recent"), (False, True))
    return [variants.DelayedUpdate(*chosen) for chosen in options]


def _some(make, schemes, count):
    """`count` variants of each scheme, taking turns so that similar schemes get different ones."""
    chosen = []
    for turn, scheme in enumerate(schemes):
        options = make(scheme)
        if FULL or len(options) <= count:
            chosen += options
        else:
            chosen += [options[(turn * count + i) * 7 % len(options)] for i in range(count)]
    return chosen


def covering_variants():
    return [
        variants.Amax(),
        *tensor_scales(),
        *updates()[:: 1 if FULL else 5],
        *_some(quantizers, SCHEMES, 2),
        *_some(dequantizers, STORAGES, 2),
        *_some(relayouts, STORAGES, 2),
    ]


def name_of(variant):
    return variant.signature().partition("(")[0].removeprefix("ferrule::")


def _number(variant):
    return zlib.crc32(name_of(variant).encode())


def ragged_shape(variant):
    """More than one tile, and as odd as the variant allows."""
    scheme = getattr(variant, "scheme", None)
    if scheme is None or scheme.has_byte_scales:
        return 160, 96
    return (134, 150) if scheme.element == E2M1 else (131, 149)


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


def _quantizer_inputs(variant, shape, dtype, random):
    x = matrix(shape, dtype, random)
    inputs = [x]
    if variant.scheme.kind in ("current", "delayed"):
        inputs.append(np.float32([37.3]))
    elif variant.scheme.kind == "nvfp4":
        inputs.append(ferrule.amax(x) if random.random() < 0.3 else np.float32([5.7]))
    if variant.stochastic:
        inputs.append(np.array([SEEDS[_number(variant) // 3 % len(SEEDS)]]))
    return inputs


def _stored_inputs(variant, shape, random):
    """Every code, and every scale of one byte, in arrays of the shapes that quantizing gives."""
    scheme = variant.scheme
    layout = getattr(variant, "source_layout", None) or variant.scale_layout
    quantizer = variants.Quantize(scheme, LAYOUTS[variant.colwise], layout)
    made = kernel_for(quantizer)(*_quantizer_inputs(quantizer, shape, "float32", random))
    inputs = list(made if isinstance(made, tuple) else [made])[: 1 + scheme.has_blocks]
    for array in inputs:
        if array.itemsize == 1:
            limit = 64 if array.dtype.name.startswith("float6") else 256
            array.view(np.uint8)[...] = random.integers(0, limit, array.shape)
    if isinstance(variant, variants.Dequantize) and scheme.kind in ("current", "delayed", "nvfp4"):
        inputs.append(np.float32([0.0371]))
    return inputs


def input_sets(variant, shape, dtype=None):
    random = np.random.default_rng(_number(variant))
    dtype = dtype or WIDE[_number(variant) % len(WIDE)]
    special = [0, 1e-45, 1e-38, 1.3e-36, 1.32e-36, 1e-5, 448, 448.00003, 7e4, 3.4e38, np.inf]
    special += [np.nan, -1]
    match variant:
        case variants.Amax():
            return [[matrix(shape, dtype, random)], [np.full(3, np.nan, np.float32).astype(dtype)]]
        case variants.TensorScale():
            return [[np.float32([amax])] for amax in special]
        case variants.DelayedUpdate():
            amax = np.float32([0, 1e-45, 3, np.inf, np.nan])[:, None]
            states = (random.random((len(amax), h), np.float32) for h in (1, 1500))
            return [[np.full_like(amax, 1.5), history, amax] for history in states]
        case variants.Quantize():
            return [_quantizer_inputs(variant, shape, dtype, random)]
    return [_stored_inputs(variant, shape, random)]


def _comparable(array, variant):
    array = host(array)
    if isinstance(variant, variants.Dequantize):  # Which NaN comes out is not specified.
        array = array.astype(np.float32)
        return np.where(np.isnan(array), np.float32(np.nan), array)
    return array


def assert_matches_cpu(variant, convert, shape=None, dtype=None):
    """Every byte of every output, padding included. `convert` puts an array on the device."""
    kernel = kernel_for(variant)
    for inputs in input_sets(variant, shape or ragged_shape(variant), dtype):
        results = kernel(*map(convert, inputs)), kernel(*inputs)
        found, wanted = (result if isinstance(result, tuple) else (result,) for result in results)
        for output, *pair in zip(kernel.signature.outputs, found, wanted, strict=True):
            actual, expected = (_comparable(array, variant) for array in pair)
            assert_same_bits(actual, expected, f"{name_of(variant)}: {output.name}")

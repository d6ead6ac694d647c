"""The quantization arithmetic in plain NumPy. It shares no code with Ferrule.

Inputs are float32 matrices. Codes have the input's shape, and scales its orientation.
"""

from typing import NamedTuple

import numpy as np

F32 = np.float32
FMAX = np.finfo(F32).max
#: The largest finite value of each input type.
LIMITS = {"float32": FMAX, "bfloat16": F32(float.fromhex("0x1.fep127")), "float16": F32(65504)}
quiet = np.errstate(all="ignore")


class Format:
    def __init__(self, exponent_bits, mantissa_bits, top_code, nan_code):
        self.mantissa_bits, self.nan_code = mantissa_bits, nan_code
        self.sign = 1 << exponent_bits + mantissa_bits
        self.bias = 2 ** (exponent_bits - 1) - 1
        exponent, fraction = np.divmod(np.arange(top_code + 1), 2**mantissa_bits)
        significand = fraction / 2**mantissa_bits + (exponent > 0)
        #: The finite magnitudes, by code.
        self.values = significand * 2.0 ** (np.maximum(exponent, 1) - self.bias)
        self.max = F32(self.values[-1])
        self.emax = int(np.log2(self.values[-1]))


FORMATS = {
    "e4m3": Format(4, 3, 0x7E, 0x7F),
    "e5m2": Format(5, 2, 0x7B, 0x7F),
    "e2m1": Format(2, 1, 0x07, 0x07),
    "e2m3": Format(2, 3, 0x1F, 0x1F),
    "e3m2": Format(3, 2, 0x1F, 0x1F),
}


class Result(NamedTuple):
    codes: np.ndarray
    #: One for each block: bytes for MX and NVFP4, else float32.
    scales: np.ndarray
    #: What dequantizing gives, in float32.
    values: np.ndarray


@quiet
def cast(v, element, random=None):
    """The nearest code, the even one on a tie; or, with 24 `random` bits each, a neighbour."""
    form = FORMATS[element]
    a = np.minimum(np.abs(np.nan_to_num(v, nan=0)).astype(np.float64), form.max)
    low = np.minimum(np.searchsorted(form.values, a, "right") - 1, len(form.values) - 2)
    part = (a - form.values[low]) / (form.values[low + 1] - form.values[low])
    if random is None:
        up = (part > 0.5) | ((part == 0.5) & (low % 2 == 1))
    else:
        up = np.floor(part * 2**24) + random >= 2**24
    return np.where(np.isnan(v), form.nan_code, low + up + np.signbit(v) * form.sign).astype("u1")


def decode(codes, element):
    form = FORMATS[element]
    table = np.full(form.sign, np.nan, F32)
    table[: len(form.values)] = form.values
    if element == "e5m2":
        table[0x7C] = np.inf
    return np.concatenate([table, -table])[codes]


def amax(x, axis=None):
    return np.fmax.reduce(np.abs(x), axis=axis, initial=F32(0))


@quiet
def random_bits(seed, shape):
    """24 bits for each element, from the seed and the element's row-major index."""

    def mix(v, k):
        v = (v ^ v >> 16) * np.uint32(0x7FEB352D) ^ k
        v = (v ^ v >> 15) * np.uint32(0x846CA68B)
        return v ^ v >> 16

    low, high = np.uint32(seed % 2**32), np.uint32(seed >> 32)
    first = mix(low + np.uint32(0x9E3779B9), mix(high, 0))
    second = mix(high + np.uint32(0x85EBCA6B), first)
    return mix(np.arange(np.prod(shape), dtype=np.uint32).reshape(shape) + first, second) >> 8


@quiet
def float_scale(a, element, pow2=False, epsilon=0.0, scale_dtype="float32", limit=FMAX):
    """The multiplier and the scale of tensor, row and 128-wide scaling."""
    a = np.where(a < F32(epsilon), F32(epsilon), a)
    m = FORMATS[element].max / a
    m = np.where((a > 0) & np.isfinite(a), np.where(np.isinf(m), limit, m), F32(1))
    if pow2:
        m = (m.view(np.uint32) & 0xFF800000).view(F32)
    if scale_dtype == "float32":
        return m, 1 / m
    if scale_dtype == "float16":
        held = np.arange(1, 0x7C00, dtype=np.uint16).view(np.float16).astype(F32)
    else:
        held = (np.arange(0x80, 0x7F80, dtype=np.uint32) << 16).view(F32)
    scale = held[np.minimum(np.searchsorted(held, 1 / m), len(held) - 1)]
    return 1 / scale, scale


@quiet
def delayed_update(m, history, a, element, margin=0, algo="max", hold_on_zero=False):
    if hold_on_zero and a == 0:
        return m, history
    history = np.concatenate([[a], history[1:]]).astype(F32)
    chosen = history.max() if algo == "max" else history[0]
    if np.isfinite(chosen) and chosen > 0:
        m = np.minimum(FORMATS[element].max * F32(2.0**-margin) / chosen, FMAX).reshape(1)
    history = np.roll(history, -1)
    history[0] = 0
    return m, history


@quiet
def global_multiplier(a):
    return np.minimum(F32(2688) / F32(a), FMAX) if 0 < a < np.inf else F32(1)


def _tiles(x, block):
    """[block row, block column, row, column], with zeros beyond the edges."""
    counts = [-(-size // extent) for size, extent in zip(x.shape, block, strict=True)]
    padded = np.zeros((counts[0] * block[0], counts[1] * block[1]), F32)
    padded[: x.shape[0], : x.shape[1]] = x
    return padded.reshape(counts[0], block[0], counts[1], block[1]).transpose(0, 2, 1, 3)


def _mx_code(a, element, rule):
    form = FORMATS[element]
    if rule in ("up", "search"):
        powers = 2.0 ** np.arange(-127, 127)
        return np.searchsorted(powers, (a * F32(1 / float(form.max))).astype(np.float64))
    bits = a.view(np.uint32).astype(np.int64)
    exponent, significand = bits >> 23, 1 + bits % 2**23 / 2**23
    if rule == "threshold":
        exponent = exponent + (significand >= (1.9375 if element == "e2m3" else 1.75))
    return np.maximum(exponent - form.emax, 0)


def _search(tiles, element, default, effect, steps, valid):
    """The scale code with the least squared error in each block."""
    magnitudes = np.where(np.isnan(tiles), F32(0), np.abs(tiles))
    exponent = np.clip(amax(tiles, (2, 3)).view(np.uint32) >> 23, 1, 253).astype(np.int64)
    weight = (2.0 ** (127 - exponent)).astype(F32)[..., None, None]

    def error(code):
        m, d = (factor[..., None, None] for factor in effect(code))
        total = np.square(
            (magnitudes - decode(cast(magnitudes * m, element), element) * d) * weight
        )
        while total.shape[2] > 1:
            total = total[:, :, ::2] + total[:, :, 1::2]
        while total.shape[3] > 1:
            total = total[..., ::2] + total[..., 1::2]
        return total[..., 0, 0]

    best, bar = default, error(default) * F32(1 - 2**-16)
    for step in steps:
        candidate = np.clip(default + step, *valid)
        found = error(candidate)
        better = (candidate == default + step) & (found < bar)
        best, bar = np.where(better, candidate, best), np.where(better, found, bar)
    return best


def _mx(tiles, element, rule="up"):
    def effect(code):
        return (2.0 ** (127 - code)).astype(F32), (2.0 ** (code - 127)).astype(F32)

    code = _mx_code(amax(tiles, (2, 3)), element, rule)
    if rule == "search":
        code = _search(tiles, element, code, effect, [-1], (0, 254))
    return code.astype(np.uint8), *effect(code)


def _nvfp4(tiles, tensor_amax, rule="amax"):
    g = global_multiplier(tensor_amax)

    def effect(code):
        s = decode(code, "e4m3")
        return np.minimum(1 / (s * (1 / g)), FMAX), (s * tensor_amax) * F32(1 / 2688)

    code = cast(amax(tiles, (2, 3)) * (g * F32(1 / 6)), "e4m3").astype(np.int64)
    if rule == "search":
        code = _search(tiles, "e2m1", code, effect, [-2, -1, 1, 2, 3, 4, 5, 6], (1, 0x7E))
    return code.astype(np.uint8), *effect(code)


def _search_float_scales(tiles, least, element, input_dtype, scale_dtype):
    """The scale of 8 significant bits whose rounding errors, summed by significand, are least."""
    significands = 1 + np.arange(128) / 128
    ratio = (significands[:, None] + (input_dtype != "bfloat16") / 256) / significands
    steps = np.frexp(ratio)[0] * 2 ** (FORMATS[element].mantissa_bits + 1)
    table = np.square(np.rint(steps) / steps - 1)
    table = np.rint(table * (4000 / table.max()))
    scales = least.copy()
    for cell in np.ndindex(least.shape):
        values = tiles[cell].ravel()
        energy = np.bincount(values.view(np.uint32) >> 16 & 127, np.square(values), 128)
        errors = np.rint(energy * (4000 / np.cumsum(energy)[-1])) @ table
        found = F32(np.ldexp(significands[errors.argmin()], np.frexp(least[cell])[1] - 1))
        found = found * F32(2) if found < least[cell] else found
        fits = scale_dtype != "float16" or F32(np.float16(found)) == found
        if np.isfinite(errors).all() and least[cell] > 2.0**-60 and fits:
            scales[cell] = found
    return scales


@quiet
def quantize(
    x,
    kind,
    element="e2m1",
    *,
    colwise=False,
    seed=None,
    tensor_amax=None,
    multiplier=None,
    input_dtype="float32",
    **options,
):
    """`kind` is cast, current, delayed (give `multiplier`), mx, blockwise or nvfp4.

    `options` are the recipe's: block, rule, pow2, epsilon and scale_dtype.
    """
    tensor_amax = amax(x) if tensor_amax is None else F32(tensor_amax)
    divides = kind == "blockwise" and options.pop("rule", "amax") == "search"
    if kind in ("cast", "current", "delayed"):
        if kind == "current":
            m, d = float_scale(tensor_amax.reshape(1), element, **options)
        else:
            m = np.reshape(F32(1 if kind == "cast" else multiplier), 1)
            d = 1 / m
        scales = d[:0] if kind == "cast" else d
    else:
        usual = {"mx": (1, 32), "nvfp4": (1, 16), "blockwise": (1, 128)}[kind]
        block = options.pop("block", usual)[:: -1 if colwise else 1]
        block = [extent or size for extent, size in zip(block, x.shape, strict=True)]
        tiles = _tiles(x, block)
        if kind == "mx":
            scales, m, d = _mx(tiles, element, **options)
        elif kind == "nvfp4":
            scales, m, d = _nvfp4(tiles, tensor_amax, **options)
        else:
            options = {"pow2": True, "limit": LIMITS[input_dtype], **options}
            m, d = float_scale(amax(tiles, (2, 3)), element, **options)
            if divides:
                held = options.get("scale_dtype", "float32")
                d = _search_float_scales(tiles, d, element, input_dtype, held)
            scales = d
        rows, columns = np.indices(x.shape, sparse=True)
        m, d = (grid[rows // block[0], columns // block[1]] for grid in (m, d))
    scaled = x / d if divides else x * m
    codes = cast(scaled, element, None if seed is None else random_bits(seed, x.shape))
    return Result(codes, scales, decode(codes, element) * d)


HADAMARD_SIGNS = F32([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])


@quiet
def hadamard(x):
    """The transform of each 16 rows in Ferrule's order of summation, in the type of `x`."""
    runs = x.astype(F32).reshape(len(x) // 16, 16, x.shape[1]) * (HADAMARD_SIGNS[:, None] / 4)
    for apart in (1, 2, 4, 8):
        first = np.flatnonzero(np.arange(16) & apart == 0)
        a, b = runs[:, first], runs[:, first + apart]
        runs[:, first], runs[:, first + apart] = a + b, a - b
    return runs.reshape(x.shape).astype(x.dtype)


def pad(grid, multiples):
    return np.pad(grid, [(0, -size % k) for size, k in zip(grid.shape, multiples, strict=True)])


def swizzle(grid):
    """The flat cuBLAS layout of scales with one row for each line of data."""
    grid = pad(grid, (128, 4))
    r, c = np.indices(grid.shape)
    tile = r // 128 * (grid.shape[1] // 4) + c // 4
    flat = np.zeros(grid.size, grid.dtype)
    flat[512 * tile + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = grid
    return flat


def pack(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def stored(result, kind, element="e2m1", *, colwise=False, scale_layout="compact", block=None):
    """The data and the scales of a `Result`, as Transformer Engine lays them out."""
    data, scales = result.codes, result.scales
    transposed = colwise and (kind != "mx" or element == "e2m1")
    data = data.T if transposed else data
    data = np.ascontiguousarray(pack(data) if element == "e2m1" else data)
    if kind in ("mx", "nvfp4"):
        lines = scales.T if colwise else scales
        lines = np.repeat(lines, 16, 0) if block == (16, 16) else lines
        if scale_layout == "swizzled":
            return data, swizzle(lines)
        lines = pad(lines, (128, 4)) if scale_layout == "padded" else lines
        scales = lines.T if colwise and not transposed else lines
    elif kind == "blockwise":
        block = block or (1, 128)
        scales = scales.T if colwise != (block[0] == 1 and block[1] is not None) else scales
        scales = pad(scales, (1, 4)) if scale_layout == "padded" and block[1] else scales
    return data, np.ascontiguousarray(scales)

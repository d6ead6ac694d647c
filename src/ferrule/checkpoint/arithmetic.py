"""The quantization kernels, applied to one tile in the form that files have.

They are called directly and into reused buffers, as a large model has millions of tiles.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ferrule.checkpoint.files import Array, Buffers
from ferrule.checkpoint.formats import E4M3, PER_ROW, PER_TENSOR, Format
from ferrule.checkpoint.reports import Tally
from ferrule.checkpoint.search import best_scales, divide_rows
from ferrule.core.dtypes import DType, dtype
from ferrule.core.raw import RawArray
from ferrule.quant.declare import kernel_for
from ferrule.quant.scheme import WHOLE, Scheme
from ferrule.quant.variants import Amax, Dequantize, Measure, Quantize, TensorScale

if TYPE_CHECKING:
    from ferrule.kernels.kernel import Kernel

FLOAT32 = dtype("float32")
_KERNEL_BLOCKS = (PER_TENSOR, PER_ROW, *((size, size) for size in (16, 32, 64, 128)))
_UNSIGNED = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}


class Coded(NamedTuple):
    format: Format
    codes: Array  # Bytes, a row for each row.
    scales: Array  # float32 or bytes, one for each block.
    global_scale: Array | None = None  # float32[1]
    divides: bool = False


class Choice(NamedTuple):
    """How scales are chosen."""

    rule: str = ""
    #: Float scales are values of this type, since transformers casts them to the model's.
    scale_dtype: str = "float32"
    #: Powers of two keep the values of a source whose own scales are such.
    pow2: bool = False


def as_raw(stored: Array, element: DType) -> RawArray:
    """Bytes as values."""
    return RawArray(stored.view(_UNSIGNED[element.itemsize]), element)


def widen(values: RawArray) -> Array:
    """float32, bfloat16 or float16 as a NumPy float32 array."""
    if values.dtype.name == "bfloat16":
        shifted: Array = np.left_shift(values.bits, 16, dtype=np.uint32)
        return shifted.view(np.float32)
    return values.bits.view(values.dtype.name).astype(np.float32, copy=False)


def narrow(values: Array, element: DType) -> RawArray:
    """The reverse of `widen`, rounding to nearest even."""
    if element.name != "bfloat16":
        with np.errstate(over="ignore"):
            return as_raw(values.astype(element.name, copy=False), element)
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return RawArray(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), element)


def amax(values: RawArray) -> float:
    return float(widen(kernel_for(Amax())(values))[0])


def compare(values: RawArray, others: RawArray) -> Tally:
    signal, noise, _, not_finite = kernel_for(Measure())(values, others).bits.view(np.float64)
    return Tally(float(signal), float(noise), int(not_finite))


def encode(
    values: RawArray,
    form: Format,
    choice: Choice,
    buffers: Buffers,
    *,
    largest: float | None = None,
    divides: bool = False,
) -> Coded:
    """`largest` is the amax of all that shares a scale with this tile, if that is more than it."""
    rows, columns = values.shape
    by_tensor = largest is not None and not form.has_global_scale
    scheme = _scheme(form._replace(block=PER_TENSOR) if by_tensor else form, choice)
    quantize = kernel_for(Quantize(scheme, "rowwise", "compact"))
    codes = buffers.take("codes", rows * columns >> form.is_packed).reshape(rows, -1)
    data = RawArray(codes, form.element)
    given: tuple[RawArray, ...] = ()
    overall = None
    if largest is not None:
        known = RawArray(np.array([largest], np.float32), FLOAT32)
        multiplier, scale = kernel_for(TensorScale(scheme))(known)
        if by_tensor:
            quantize(values, multiplier, out=data)
            return Coded(form, codes, widen(scale).reshape(1, 1))
        given, overall = (known,), widen(multiplier if divides else scale)
    scales = np.empty(form.grid(rows, columns), np.float32 if form.scale == "float" else np.uint8)
    quantize(values, *given, out=(data, RawArray(scales, scheme.stored_scale)))
    if form.block == PER_ROW and choice.rule == "search":
        scales = best_scales(values, scales, choice.scale_dtype)
        scaled = as_raw(buffers.take("result", 4 * rows * columns).reshape(rows, -1), FLOAT32)
        divide_rows(values, scales, scaled)
        kernel_for(Quantize(Scheme("cast", form.element), "rowwise", "compact"))(scaled, out=data)
    return Coded(form, codes, scales, overall, divides)


def decode(coded: Coded, element: DType, buffers: Buffers, purpose: str) -> RawArray:
    form, scales = coded.format, coded.scales
    data = RawArray(coded.codes, form.element)
    size = data.shape[0] * data.shape[1] * element.itemsize
    out = as_raw(buffers.take(purpose, size).reshape(data.shape[0], -1), element)
    if form.scale == "e8m0" and form.block != (1, 32):
        form, scales = form._replace(scale="float"), scale_values(coded)
    if form.scale == "float" and form.block not in _KERNEL_BLOCKS:
        with np.errstate(all="ignore"):
            each = repeat_scales(scales, form, (1, 1), (data.shape[0], data.shape[1]))
            return narrow(code_values(form.element)[coded.codes] * each, element)
    kernel, scale_dtype = _decoder(form, element, coded.divides)
    arrays = [data, RawArray(scales[0] if form.block == PER_TENSOR else scales, scale_dtype)]
    if coded.global_scale is not None:
        arrays.append(RawArray(coded.global_scale, FLOAT32))
    kernel(*arrays, out=out)
    return out


def scale_values(coded: Coded) -> Array:
    """The block scales as float32, without the global one."""
    if coded.format.scale == "float":
        return coded.scales
    table = code_values(E4M3) if coded.format.scale == "e4m3" else powers_of_two()
    return table[coded.scales]


def repeat_scales(
    scales: Array, form: Format, block: tuple[int | None, ...], grid: tuple[int, int]
) -> Array:
    """The scales of `form` for a `grid` of smaller blocks."""
    for axis, (coarse, fine) in enumerate(zip(form.block, block, strict=True)):
        if coarse is None or coarse != fine:
            cells = np.arange(grid[axis]) * (fine or 0)
            scales = scales.take(cells // coarse if coarse else 0 * cells, axis)
    return scales


@functools.cache
def code_values(element: str) -> Array:
    """The value of each byte of an FP8 type."""
    kernel = kernel_for(Dequantize(Scheme("cast", element), False, "compact", "float32"))
    return widen(kernel(RawArray(np.arange(256, dtype=np.uint8), element)))


@functools.cache
def powers_of_two() -> Array:
    return np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


@functools.cache
def _decoder(form: Format, element: DType, divides: bool) -> tuple[Kernel, str]:
    scheme = _scheme(form, Choice({"e8m0": "up", "e4m3": "amax"}.get(form.scale, "")))
    overall = ("divisor" if divides else "factor") if form.has_global_scale else ""
    variant = Dequantize(scheme, False, "compact", element.name, overall)
    return kernel_for(variant), scheme.stored_scale


def _scheme(form: Format, choice: Choice) -> Scheme:
    block = (form.block[0] or WHOLE, form.block[1] or WHOLE)
    if form.scale != "float":
        return Scheme("nvfp4" if form.has_global_scale else "mx", form.element, block, choice.rule)
    kind = "current" if form.block == PER_TENSOR else "blockwise"
    scale_dtype = "float32" if choice.pow2 else choice.scale_dtype
    return Scheme(kind, form.element, block, pow2=choice.pow2, scale_dtype=scale_dtype)

"""Random values, memory layouts, and the bytes in which small types travel."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from ferrule.core.dtypes import UINT8, DType, byte_carried, lanes
from ferrule.core.memory import pack, unpack

Values = np.ndarray[Any, Any]

#: Layouts other than "contiguous". The last one cannot be written to.
STRIDED_LAYOUTS: Final = ("transposed", "stepped", "reversed", "broadcast")
_INTEGER_LIMIT: Final = 20


def is_float(element: DType) -> bool:
    return element.name.startswith(("float", "bfloat"))


def is_complex(element: DType) -> bool:
    return element.name.startswith("complex")


def random_values(rng: np.random.Generator, shape: tuple[int, ...], element: DType) -> Values:
    """Moderate values that every type of this kind holds, an array element each."""
    values: Any
    if is_complex(element):
        values = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    elif is_float(element) and element.mantissa_bits:
        values = rng.standard_normal(shape).clip(-element.max, element.max)
    elif is_float(element):
        values = np.exp2(rng.integers(-4, 5, shape))
    elif element.name == "bool":
        values = rng.integers(0, 2, shape)
    elif element.name.startswith("uint"):
        values = rng.integers(0, min(2**element.bits, _INTEGER_LIMIT), shape)
    else:
        limit = min(2 ** (element.bits - 1), _INTEGER_LIMIT)
        values = rng.integers(-limit, limit, shape)
    return np.asarray(values).astype(element.to("numpy"))


def encode(values: Values, element: DType) -> Values:
    """As a kernel gets them: in uint8 for the types that it may carry."""
    if not byte_carried(element):
        return values
    codes = values.view(np.uint8)
    return pack(codes, element) if lanes(element) > 1 else codes


def decode(stored: Values, element: DType) -> Values:
    """Undoes `encode`, and leaves alone what is not in uint8."""
    if stored.dtype != UINT8.to("numpy") or not byte_carried(element):
        return stored
    codes = unpack(stored, element) if lanes(element) > 1 else stored
    return np.asarray(codes.view(element.to("numpy")))


def repeat_first(values: Values) -> Values:
    """Values that the layout "broadcast" can hold."""
    if values.ndim < 2 or not values.size:
        return values
    return np.broadcast_to(values[:1], values.shape).copy()


def lay_out(values: Values, layout: str, *, margin: int = 0, fill: int = 0) -> Values:
    """A copy in `layout`, whose `.base` is bytes of `fill` with `margin` more on each side."""
    step = values.itemsize * (2 if layout == "stepped" else 1)
    sizes = [max(size, 1) for size in values.shape]
    order = range(values.ndim) if layout == "transposed" else reversed(range(values.ndim))
    strides = [0] * values.ndim
    repeated = 0 if layout == "broadcast" and values.ndim > 1 else None
    for axis in order:
        if axis != repeated:
            strides[axis] = step
            step *= sizes[axis]
    memory = np.full(step + 2 * margin + 128, fill, np.uint8)
    start = margin + -(memory.ctypes.data + margin) % 64
    if layout == "unaligned":
        start += values.itemsize
    elif layout == "reversed":
        start += step - values.itemsize
        strides = [-stride for stride in strides]
    array: Values = np.ndarray(values.shape, values.dtype, memory, start, strides)
    array[...] = values
    return array

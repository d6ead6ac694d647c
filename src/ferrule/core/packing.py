"""Between a byte per element and packed bytes, the first element in the lowest bits."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from ferrule.core.dtypes import DType, lanes
from ferrule.core.errors import ShapeError


def stored_shape(shape: tuple[int, ...], element: DType) -> tuple[int, ...]:
    """The shape of the bytes that hold `shape` elements; `shape` itself unless they are packed."""
    count = lanes(element)
    if count == 1:
        return shape
    if not shape or shape[-1] % count:
        raise ShapeError(
            f"{element} is packed along the last axis, which must be a multiple of {count}, "
            f"but the shape is {shape}"
        )
    return (*shape[:-1], shape[-1] // count)


def pack(codes: npt.NDArray[np.uint8], element: DType) -> npt.NDArray[np.uint8]:
    packed = np.zeros(stored_shape(codes.shape, element), np.uint8)
    for lane in range(lanes(element)):
        packed |= (codes[..., lane :: lanes(element)] & 2**element.bits - 1) << lane * element.bits
    return packed


def unpack(packed: npt.NDArray[np.uint8], element: DType) -> npt.NDArray[np.uint8]:
    codes = np.empty((*packed.shape[:-1], packed.shape[-1] * lanes(element)), np.uint8)
    for lane in range(lanes(element)):
        codes[..., lane :: lanes(element)] = (packed >> lane * element.bits) & 2**element.bits - 1
    return codes

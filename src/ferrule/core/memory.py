"""Host memory: aligned buffers, packed elements, and arrays of any dtype."""

from __future__ import annotations

from typing import Any, Final

import numpy as np
import numpy.typing as npt

from ferrule.core.dtypes import DType, DTypeLike, lanes
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import DTypeError, ShapeError

#: What JAX and IREE ask of an address in order to share it.
ALIGNMENT: Final = 64
Bytes = npt.NDArray[np.uint8]


def aligned_bytes(size: int) -> Bytes:
    block = np.empty(size + ALIGNMENT, np.uint8)
    skip = -block.ctypes.data % ALIGNMENT
    return block[skip : skip + size]


class RawArray:
    """A NumPy array whose bytes mean `dtype`. Packed types have their last axis divided.

    It spares the import of ml_dtypes, which takes longer than converting a small model.
    """

    __slots__ = ("bits", "dtype")

    def __init__(self, bits: npt.NDArray[Any], dtype: DTypeLike) -> None:
        self.dtype: DType = find_dtype(dtype)
        if bits.itemsize != self.dtype.itemsize:
            raise DTypeError(f"an array of {bits.dtype} cannot hold the bits of {self.dtype}")
        self.bits = np.asarray(bits)

    @classmethod
    def from_bytes(cls, stored: npt.NDArray[Any], element: DType) -> RawArray:
        """The same memory, whose last axis counts bytes or any other unit."""
        return cls(stored.view(f"u{element.itemsize}"), element)

    @classmethod
    def from_float32(cls, values: npt.NDArray[np.float32], element: DType) -> RawArray:
        """As float32, bfloat16 or float16, rounded to nearest even."""
        if element.name != "bfloat16":
            with np.errstate(over="ignore"):
                return cls(values.astype(element.name, copy=False), element)
        bits = values.view(np.uint32)
        rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
        return cls(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), element)

    def to_float32(self) -> npt.NDArray[np.float32]:
        """The values of a float32, bfloat16 or float16 array."""
        if self.dtype.name == "bfloat16":
            return (self.bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return self.bits.view(self.dtype.name).astype(np.float32, copy=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape."""
        shape = self.bits.shape
        return (*shape[:-1], shape[-1] * lanes(self.dtype)) if shape else ()

    def __repr__(self) -> str:
        return f"RawArray({self.dtype}, shape={self.shape})"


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


def pack(codes: Bytes, element: DType) -> Bytes:
    """From a byte for each element to packed bytes, the first element in the lowest bits."""
    packed = np.zeros(stored_shape(codes.shape, element), np.uint8)
    for lane in range(lanes(element)):
        packed |= (codes[..., lane :: lanes(element)] & 2**element.bits - 1) << lane * element.bits
    return packed


def unpack(packed: Bytes, element: DType) -> Bytes:
    codes = np.empty((*packed.shape[:-1], packed.shape[-1] * lanes(element)), np.uint8)
    for lane in range(lanes(element)):
        codes[..., lane :: lanes(element)] = (packed >> lane * element.bits) & 2**element.bits - 1
    return codes


def contiguous_copy(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """A copy in row-major order and native byte order."""
    return array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), "C")

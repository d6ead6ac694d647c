"""Memory that belongs to no framework in particular."""

from __future__ import annotations

import atexit
import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.core.devices import CPU, Device
from ferrule.core.dtypes import UINT8, DType, lanes
from ferrule.core.errors import Error, ShapeError
from ferrule.core.memory import aligned_bytes
from ferrule.core.native import extension

atexit.register(extension.dlpack_close)


class Packing(enum.Enum):
    """How elements lie in items. Only types below a byte have a choice."""

    NONE = "a byte for each element"
    ROWS = "elements packed along the last axis"
    FLAT = "elements packed across the ends of rows"


@dataclass(slots=True, weakref_slot=True, eq=False)
class View:
    """Strided items, which `owner` keeps alive. It is a DLPack producer itself."""

    owner: Any
    address: int
    dtype: DType
    #: Counts elements, however they are packed.
    shape: tuple[int, ...]
    #: In bytes, for each axis of `items`.
    strides: tuple[int, ...]
    packing: Packing = Packing.NONE
    device: Device = CPU
    read_only: bool = False
    #: Read-only by its framework's promise alone: the memory itself can be written.
    immutable: bool = False
    #: Whether this is a copy that nobody else sees.
    private: bool = False
    #: For device memory, the array that can copy it and order a stream after its own work.
    producer: Any = None
    #: Brings device memory to the host, for a producer that cannot always do so through DLPack.
    download: Callable[[], View] | None = None

    @property
    def items(self) -> tuple[int, ...]:
        """The shape of the items that hold the elements."""
        return item_shape(self.shape, self.dtype, self.packing)

    @property
    def dense(self) -> bool:
        """Whether the items lie in row-major order with no gaps."""
        return self.strides == dense_strides(self.items, self.dtype.itemsize)

    def span(self) -> tuple[int, int]:
        """The address of the first byte, and of the one after the last."""
        if 0 in self.shape:
            return self.address, self.address
        low, high = self.address, self.address + self.dtype.itemsize
        for size, stride in zip(self.items, self.strides, strict=True):
            if stride < 0:
                low += stride * (size - 1)
            else:
                high += stride * (size - 1)
        return low, high

    def covers(self, other: View) -> bool:
        (low, high), (other_low, other_high) = self.span(), other.span()
        return self.device == other.device and low <= other_low and other_high <= high

    def bits(self) -> np.ndarray[Any, Any]:
        """The items of host memory, as unsigned integers. The array holds this view."""
        return np.asarray(self)

    def as_bytes(self) -> View:
        """The span as a vector of uint8. That view holds this one."""
        low, high = self.span()
        return View(
            self, low, UINT8, (high - low,), (1,), device=self.device, producer=self.producer
        )

    @property
    def __array_interface__(self) -> dict[str, Any]:
        size = self.dtype.itemsize
        return {
            "version": 3,
            "data": (self.address, self.read_only),
            "typestr": f"={'u' if size <= 8 else 'c'}{size}",
            "shape": self.items,
            "strides": self.strides,
        }

    def capsule(self, *, always_defer: bool = False) -> object:
        """A DLPack capsule that holds this view."""
        code, bits, _ = self.dtype.to("dlpack")
        if self.packing is Packing.FLAT:
            shape, strides = self.shape, dense_strides(self.shape, 1)
        else:
            shape, strides = self.items, tuple(s // self.dtype.itemsize for s in self.strides)
        kind = code, bits, lanes(self.dtype) if self.packing is Packing.ROWS else 1
        device = self.__dlpack_device__()
        return extension.dlpack_lend(self, self.address, kind, shape, strides, device, always_defer)

    def order_before(self, stream: Any) -> None:
        """Makes `stream` wait for the producer's work, which asking it for a capsule does."""
        if self.producer is not None and stream is not None:
            self.producer.__dlpack__(stream=stream)

    def __dlpack__(self, *, stream: Any = None, **_: Any) -> object:
        self.order_before(stream)
        return self.capsule()

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if self.device is CPU else self.device.to("dlpack")


def item_shape(shape: tuple[int, ...], element: DType, packing: Packing) -> tuple[int, ...]:
    if packing is Packing.NONE:
        return shape
    if packing is Packing.FLAT:
        return (element.nbytes(math.prod(shape)),)
    return (*shape[:-1], shape[-1] // lanes(element))


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size or 1
    return tuple(reversed(strides))


def tidy_strides(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[int, ...]:
    """Producers write anything for a stride that is never used. This makes those the dense ones."""
    if 0 in shape:
        return dense_strides(shape, itemsize)
    if 1 not in shape:
        return strides
    axes = zip(shape, strides, dense_strides(shape, itemsize), strict=True)
    return tuple(dense if size == 1 else stride for size, stride, dense in axes)


def allocate(shape: tuple[int, ...], element: DType, packing: Packing) -> View:
    """Dense, aligned host memory."""
    items = item_shape(shape, element, packing)
    memory = aligned_bytes(max(math.prod(items) * element.itemsize, 1))
    strides = dense_strides(items, element.itemsize)
    return View(memory, memory.ctypes.data, element, shape, strides, packing, private=True)


def may_copy(copy: bool | None, reason: str, error: type[Error] = ShapeError) -> None:
    """Raises if the caller forbade the copy that `reason` calls for."""
    if copy is False:
        raise error(f"copy=False, but the memory cannot be shared: {reason}")

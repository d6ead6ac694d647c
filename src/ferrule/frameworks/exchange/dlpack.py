"""Any DLPack producer or capsule."""

from __future__ import annotations

import dataclasses
from typing import Any, Final

from ferrule.core import devices
from ferrule.core.devices import CPU
from ferrule.core.dtypes import DType, lanes
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import Code, DeviceError, DTypeError, Error, ShapeError, SignatureError
from ferrule.core.native import extension
from ferrule.frameworks.exchange.view import (
    Packing,
    View,
    dense_strides,
    item_shape,
    may_copy,
    tidy_strides,
)

_READ_ONLY, _IS_COPIED, _PADDED = 1, 2, 4
_HOST_TYPES: Final = ("cpu", "cuda_host", "rocm_host")
UINT1: Final = DType["uint1"]


def read(x: Any, copy: bool | None) -> View:
    if type(x).__name__ == "PyCapsule":
        view = take(x)
    elif hasattr(x, "__dlpack__") and not isinstance(x, type):
        view = ask(x, **({"copy": False} if copy is False else {}))
    else:
        raise SignatureError(
            f"expected an array, a DLPack producer or a capsule, but got {type(x).__name__}"
        )
    if view.private:
        may_copy(copy, "its producer made a copy")
    if view.dtype is UINT1 and view.packing is Packing.FLAT:
        raise DTypeError("uint1 is ambiguous in DLPack: some producers pack it, and some do not")
    return view


def ask(producer: Any, *, padded: bool = False, **options: Any) -> View:
    """The view of an object that has `__dlpack__`."""
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 1), **options)
        except TypeError:
            if options.get("copy"):
                raise
            capsule = producer.__dlpack__()  # From before DLPack 1.
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise Error(f"the {type(producer).__name__} cannot be exported: {cause}") from cause
    view = take(capsule, padded=padded)
    view.producer = None if view.device is CPU else producer
    return view


def take(capsule: Any, *, padded: bool = False) -> View:
    """Consumes a capsule. With `padded`, a type below a byte has a byte for each element."""
    try:
        owner, address, kind, shape, strides, place, flags = extension.dlpack_take(capsule)
    except BufferError as cause:
        raise Error(f"cannot read the capsule: {cause}") from None
    element, device = find_dtype(kind), devices.from_dlpack(*place)
    if min(shape, default=0) < 0:
        raise ShapeError(f"the DLPack tensor has the negative size {min(shape)}")
    if address == 0 and 0 not in shape:
        raise Error("the DLPack tensor has no memory")
    steps = dense_strides(shape, 1) if strides is None else tidy_strides(shape, strides, 1)
    packing = Packing.NONE
    if kind[2] > 1:
        packing, steps = Packing.ROWS, steps or (1,)
        shape = logical_shape(shape, element)
    elif element.bits < 8 and not (padded or flags & _PADDED):
        if steps != dense_strides(shape, 1):
            raise ShapeError(f"strides cannot address the packed elements of {element}")
        packing, steps = Packing.FLAT, (1,)
    return View(
        owner,
        address,
        element,
        shape,
        tuple(step * element.itemsize for step in steps),
        packing,
        CPU if device.type in _HOST_TYPES else device,
        read_only=bool(flags & _READ_ONLY),
        private=bool(flags & _IS_COPIED),
    )


def logical_shape(items: tuple[int, ...], element: DType) -> tuple[int, ...]:
    """The shape of the elements that are packed along the last axis of `items`."""
    return (*items[:-1], (items[-1] if items else 1) * lanes(element))


def copy_by_producer(view: View, *, to_host: bool) -> View:
    """Only its own framework can read device memory."""
    if view.producer is None:
        raise DeviceError(
            f"a capsule's memory on {view.device} cannot be copied; pass the array itself",
            code=Code.UNIMPLEMENTED,
        )
    options = {"dl_device": (1, 0)} if to_host else {}
    made = ask(view.producer, padded=view.packing is Packing.NONE, copy=True, **options)
    moved = made.device is CPU if to_host else made.address != view.address or 0 in view.shape
    if not moved or made.items != item_shape(view.shape, view.dtype, view.packing):
        raise DeviceError(
            f"the {type(view.producer).__name__} did not copy its memory on {view.device}",
            code=Code.UNIMPLEMENTED,
        )
    return dataclasses.replace(made, dtype=view.dtype, private=True)

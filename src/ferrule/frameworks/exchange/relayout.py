"""Brings a view into the form that a framework can take, with a copy only where it must."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ferrule.core.devices import CPU
from ferrule.core.dtypes import DType, lanes
from ferrule.core.errors import Code, DeviceError, DTypeError, Error, ShapeError
from ferrule.core.memory import pack, stored_shape, unpack
from ferrule.frameworks.exchange import dlpack
from ferrule.frameworks.exchange.view import (
    Packing,
    View,
    allocate,
    dense_strides,
    item_shape,
    may_copy,
)

_Codes = np.ndarray[Any, np.dtype[np.uint8]]


class Strides(enum.Enum):
    """The layouts that a framework can describe."""

    ANY = enum.auto()
    FORWARD = enum.auto()
    #: No gaps, and the axes in any order.
    PERMUTED = enum.auto()
    DENSE = enum.auto()


class Needs(NamedTuple):
    """What a framework asks of memory in order to share it."""

    name: str
    #: The types that it holds, and how.
    types: Mapping[DType, Packing]
    strides: Strides
    alignment: int = 1
    max_rank: int = 64
    #: Whether its arrays can promise not to be written.
    has_read_only: bool = False
    host_only: bool = False
    #: Raises for a view that it cannot take at all; gives a reason if it will copy one itself.
    check: Callable[[View], str | None] | None = None


class Exchange(NamedTuple):
    """A framework's part in `ferrule.to`. Its `exchange` module has one."""

    #: The classes that `to` returns as they are.
    array: type | tuple[type, ...]
    needs: Needs
    #: Describes an array as a view of memory. Its second argument is the caller's `copy`.
    read: Callable[[Any, bool | None], View]
    #: Makes an array from a view that meets `needs`.
    write: Callable[[View], Any]
    #: The framework's own copy, where it has one that keeps the device.
    clone: Callable[[Any], Any] | None = None


def fit(view: View, needs: Needs, copy: bool | None) -> View:
    packing = needs.types.get(view.dtype)
    if packing is None:
        raise DTypeError(f"{needs.name} has no arrays of {view.dtype}")
    if len(view.shape) > needs.max_rank:
        raise ShapeError(
            f"the rank is {len(view.shape)}, and at most {needs.max_rank} in {needs.name}"
        )
    if packing is Packing.ROWS:
        stored_shape(view.shape, view.dtype)
    own_copy = needs.check(view) if needs.check else None
    if 0 in view.shape and (view.device is CPU or needs.host_only):
        return allocate(view.shape, view.dtype, packing)
    if own_copy:
        may_copy(copy, own_copy)
    if needs.host_only and view.device is not CPU:
        may_copy(
            copy, f"it is on {view.device}, and {needs.name} needs it on the host", DeviceError
        )
        view = view.download() if view.download else dlpack.copy_by_producer(view, to_host=True)
    view = _relabelled(view, packing)
    obstacle = _obstacle(view, packing, needs)
    if obstacle is not None:
        may_copy(copy, obstacle)
    # A write to a read-only mapping ends the process, so that risk is the caller's to ask for.
    exposed = view.read_only and not needs.has_read_only and copy is None and not view.immutable
    if obstacle is None and not exposed and (view.private or not copy):
        return view
    if view.device is CPU:
        return _copied(view, packing)
    view = _relabelled(dlpack.copy_by_producer(view, to_host=False), packing)
    if obstacle := _obstacle(view, packing, needs):
        raise Error(
            f"cannot rearrange memory on {view.device}: {obstacle}", code=Code.UNIMPLEMENTED
        )
    return view


def _relabelled(view: View, packing: Packing) -> View:
    """Dense rows of whole bytes are packed both along the last axis and across its ends."""
    if view.packing is packing or Packing.NONE in (view.packing, packing) or not view.dense:
        return view
    strides = dense_strides(item_shape(view.shape, view.dtype, packing), 1)
    return dataclasses.replace(view, packing=packing, strides=strides)


def _obstacle(view: View, packing: Packing, needs: Needs) -> str | None:
    """Why the framework cannot share `view`, if it cannot."""
    if view.packing is not packing:
        return (
            f"it has {view.packing.value}, and {needs.name} keeps {view.dtype} with {packing.value}"
        )
    if needs.strides is Strides.ANY:
        return None
    itemsize = view.dtype.itemsize
    if view.address % (alignment := max(needs.alignment, itemsize)):
        return f"{needs.name} needs it aligned to {alignment} bytes"
    if any(stride < 0 or stride % itemsize for stride in view.strides):
        return f"{needs.name} takes no stride that is negative or a fraction of an element"
    if needs.strides is Strides.FORWARD or view.dense:
        return None
    axes = sorted(
        ((s, n) for s, n in zip(view.strides, view.items, strict=True) if n > 1), reverse=True
    )
    strides, sizes = zip(*axes, strict=True)
    if needs.strides is Strides.PERMUTED and strides == dense_strides(sizes, itemsize):
        return None
    return f"{needs.name} needs it contiguous"


def _copied(view: View, packing: Packing) -> View:
    result = allocate(view.shape, view.dtype, packing)
    items = view.bits()
    if view.packing is packing or Packing.NONE not in (view.packing, packing):
        result.bits().reshape(items.shape)[...] = items
    elif packing is Packing.NONE:
        codes = _unpacked(items.reshape(-1), view.dtype)
        result.bits().reshape(-1)[...] = codes[: math.prod(view.shape)]
    else:
        result.bits().reshape(-1)[...] = _packed(items.reshape(-1), view.dtype)
    return result


def _packed(codes: _Codes, element: DType) -> _Codes:
    if lanes(element) == 1:
        bits = np.unpackbits(codes[:, None], axis=1, count=element.bits, bitorder="little")
        return np.packbits(bits, bitorder="little")
    padding = -len(codes) % lanes(element)
    return pack(np.pad(codes, (0, padding)) if padding else codes, element)


def _unpacked(packed: _Codes, element: DType) -> _Codes:
    if lanes(element) > 1:
        return unpack(packed, element)
    count = len(packed) * 8 // element.bits * element.bits
    bits = np.unpackbits(packed, count=count, bitorder="little").reshape(-1, element.bits)
    return np.packbits(bits, axis=1, bitorder="little")[:, 0]

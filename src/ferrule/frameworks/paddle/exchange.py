"""Paddle tensors.

Paddle files the deleter of a DLPack import under the data's address, and runs it under a lock.
So a second import of an address leaks the first, and an import that holds another deadlocks. Host
memory avoids both by entering as a NumPy array; device memory has no other way in.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Final

import paddle

from ferrule.core import devices
from ferrule.core.devices import CPU
from ferrule.core.dtypes import DTYPES, DType, column
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import Code, DeviceError, Error, ShapeError
from ferrule.frameworks.exchange import dlpack
from ferrule.frameworks.exchange.relayout import Exchange, Needs, Strides
from ferrule.frameworks.exchange.view import Packing, View
from ferrule.frameworks.paddle import compat
from ferrule.frameworks.paddle.naming import DEVICES

TYPES: Final = {d: d.to("paddle") for d in DTYPES if column(d, "paddle")}
#: Paddle holds the wider unsigned types, but has no operators for them, not even a copy.
SIGNED: Final = {TYPES[DType[f"uint{n}"]]: TYPES[DType[f"int{n}"]] for n in (16, 32, 64)}
CPU_PLACE: Final = paddle.CPUPlace()
_IMPORTED: Final[weakref.WeakValueDictionary[int, View]] = weakref.WeakValueDictionary()


def _check(view: View) -> str | None:
    if view.device is CPU:
        return None
    DEVICES.require(view.device)
    return "paddle holds that device address already" if view.address in _IMPORTED else None


_ARRAY: Final = (paddle.Tensor, paddle.pir.Value)
_NEEDS: Final = Needs(
    "paddle", dict.fromkeys(TYPES, Packing.NONE), Strides.FORWARD, max_rank=9, check=_check
)


def as_signed(x: Any) -> Any:
    """The same memory under a type that has operators."""
    if x.dtype not in SIGNED:
        return x
    view = read(x, None)
    view.dtype = find_dtype(SIGNED[x.dtype])
    return write(view)


def on_signed(function: Callable[[Any], Any], x: Any) -> Any:
    """Applies a function that only moves elements."""
    return function(as_signed(x)).view(x.dtype) if x.dtype in SIGNED else function(x)


def clone(x: Any) -> Any:
    """A contiguous copy."""
    return on_signed(paddle.clone, x)


def check_dense(x: Any) -> None:
    """Refuses the tensors and traced values that DLPack would misdescribe."""
    traced = isinstance(x, paddle.pir.Value)
    if not (x.is_dense_tensor_type() if traced else x.is_dense()) or x.is_dist():
        raise ShapeError("a sparse or distributed tensor is not supported; pass a dense, local one")
    if traced:
        return
    if not compat.has_memory(x) and 0 not in x.shape:
        raise ShapeError("the tensor has no memory")
    if (device := devices.device(x.place)).type not in devices.DLPACK_TYPES:
        raise DeviceError(f"DLPack has no name for Paddle's {device}", code=Code.UNIMPLEMENTED)


def read(x: Any, copy: bool | None) -> View:
    if isinstance(x, paddle.pir.Value):
        raise Error("a tensor that is being traced has no memory", code=Code.FAILED_PRECONDITION)
    check_dense(x)
    return dlpack.ask(x if x.stop_gradient else x.detach())


def write(view: View) -> Any:
    if not paddle.in_dynamic_mode():
        with compat.dynamic_mode():
            return write(view)
    if view.device is not CPU:
        return import_by_dlpack(view)
    kind, itemsize = TYPES[view.dtype], view.dtype.itemsize
    signed = SIGNED.get(kind, kind)
    if 0 in view.shape:
        tensor = compat.empty(list(view.shape), signed, CPU_PLACE)
    else:
        # Not by Tensor's constructor, which leaks an object at each call.
        memory = compat.empty([0], paddle.uint8, CPU_PLACE)
        memory.get_tensor().set(view.as_bytes().bits(), CPU_PLACE, zero_copy=True)
        tensor = memory.view(signed).as_strided(view.shape, [s // itemsize for s in view.strides])
    return tensor if signed == kind else tensor.view(kind)


def import_by_dlpack(view: View) -> Any:
    if view.address in _IMPORTED:
        view = dlpack.copy_by_producer(view, to_host=False)
    if view.device is not CPU:
        # DLPack calls CUDA's default stream 1.
        stream = paddle.device.current_stream(view.device.to("paddle")).stream_base.cuda_stream
        view.order_before(stream or int(view.device.type == "cuda"))
    _IMPORTED[view.address] = view
    return paddle.from_dlpack(view.capsule(always_defer=True))


EXCHANGE: Final = Exchange(_ARRAY, _NEEDS, read, write, clone)

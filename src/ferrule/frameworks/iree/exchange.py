"""IREE's device arrays and buffer views, on its local CPU device."""

from __future__ import annotations

from typing import Any, Final

import iree.runtime as runtime
import numpy as np

from ferrule.core.dtypes import DTYPES, column
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import Code, DeviceError, DTypeError
from ferrule.core.memory import ALIGNMENT
from ferrule.frameworks.exchange.relayout import Exchange, Needs, Strides
from ferrule.frameworks.exchange.view import (
    Packing,
    View,
    allocate,
    dense_strides,
    item_shape,
    may_copy,
)
from ferrule.frameworks.numpy import exchange as from_numpy

_TYPES: Final = {
    d: Packing.FLAT if d.bits < 8 else Packing.NONE for d in DTYPES if column(d, "iree")
}

_ARRAY: Final = runtime.DeviceArray
_NEEDS: Final = Needs("iree", _TYPES, Strides.DENSE, ALIGNMENT, host_only=True)


def read(x: Any, copy: bool | None) -> View:
    wrapped = isinstance(x, _ARRAY)
    buffer = x._buffer_view if wrapped else x
    element = find_dtype(int(buffer.element_type), system="iree")
    if wrapped and x._override_dtype is not None and find_dtype(x.dtype) is not element:
        may_copy(copy, f"iree keeps its {x.dtype} as {element}", DTypeError)
        return from_numpy.read(x.to_host(), copy)
    if not _ARRAY(None, buffer)._is_mappable():
        if not wrapped:
            raise DeviceError(
                "the buffer view cannot be mapped; wrap it in a DeviceArray with its device",
                code=Code.UNIMPLEMENTED,
            )
        may_copy(copy, "iree cannot map it to the host", DeviceError)
        return from_numpy.read(x.to_host(), copy)
    shape, packing = tuple(buffer.shape), _TYPES[element]
    if 0 in shape:
        return allocate(shape, element, packing)
    mapped = buffer.map().asarray([buffer.byte_length], np.dtype(np.uint8))
    strides = dense_strides(item_shape(shape, element, packing), element.itemsize)
    return View((buffer, mapped), mapped.ctypes.data, element, shape, strides, packing)


def write(view: View) -> Any:
    device = runtime.get_device("local-task")
    # As bytes, because IREE's DLPack import knows fewer types than its buffers do.
    memory = device.from_dlpack_capsule(view.as_bytes().capsule()).get_buffer()
    buffer = runtime.HalBufferView(memory, list(view.shape), view.dtype.to("iree"))
    # IREE's bindings have no NumPy type for its packed ones.
    named = view.dtype.to("numpy") if view.dtype.bits < 8 else None
    return _ARRAY(device, buffer, implicit_host_transfer=True, override_dtype=named)


EXCHANGE: Final = Exchange(_ARRAY, _NEEDS, read, write)

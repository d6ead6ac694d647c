"""A small framework whose arrays claim to be on a CUDA device, and lie in host memory.

It speaks DLPack's C exchange API, as PyTorch does, so calls take the same native path.
"""

import ctypes
import weakref
from ctypes import CFUNCTYPE, POINTER, c_int, c_int32, c_int64, c_uint32, c_void_p, py_object

import numpy as np

from ferrule.core import frameworks
from ferrule.core.devices import Device
from ferrule.core.dtypes import DTYPES, lanes
from ferrule.core.memory import RawArray
from ferrule.core.native import make_bridge
from ferrule.frameworks.raw.adapter import ADAPTER as RAW
from ferrule.kernels.adapter import Adapter
from ferrule.kernels.dispatch import Dispatcher
from ferrule.signature.binding import ArraySpec

#: The current stream of each device.
streams = {}
_CUDA = 2
_blocks = weakref.WeakValueDictionary()


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("dtype", c_uint32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_int64),
    )


@CFUNCTYPE(c_int, py_object, POINTER(_Tensor))
def _describe(array, tensor):
    code, bits, _ = array.dtype.to("dlpack")
    packed = code | bits << 8 | lanes(array.dtype) << 16
    place = (_CUDA, array.index)
    tensor[0] = _Tensor(array.address, place, array.host.bits.ndim, packed, *array.layout, 0)
    return 0


@CFUNCTYPE(c_int, c_int, c_int32, POINTER(c_void_p))
def _current_stream(_device_type, index, stream):
    stream[0] = streams.get(index, 0)
    return 0


# Version 1.2, no older table, three functions that Ferrule does not use on a GPU, and these two.
_TABLE = (c_void_p * 7)(
    1 | 2 << 32, 0, 0, 0, 0, *(ctypes.cast(f, c_void_p) for f in (_describe, _current_stream))
)
_CAPSULE_NAME = b"dlpack_exchange_api"
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class DeviceArray:
    __dlpack_c_exchange_api__ = _new_capsule(_TABLE, _CAPSULE_NAME, None)

    def __init__(self, host, index, block):
        self.host, self.index, self.block = host, index, block
        self.dtype, self.shape, self.address = host.dtype, host.shape, host.bits.ctypes.data
        steps = [stride // host.bits.itemsize for stride in host.bits.strides]
        self.layout = [(c_int64 * len(steps))(*sizes) for sizes in (host.bits.shape, steps)]

    def viewed(self, host):
        if not np.may_share_memory(host.bits, self.block):
            return put(host, self.index)
        return DeviceArray(host, self.index, self.block)

    def __getitem__(self, where):
        return self.viewed(RawArray(self.host.bits[where], self.dtype))

    def reshape(self, shape):
        return self.viewed(RAW.reshape(self.host, shape))

    def clone(self):
        return put(self.host, self.index)

    def is_contiguous(self):
        return self.host.bits.flags.c_contiguous

    def numpy(self):
        return RAW.to_numpy(self.host)


def empty(shape, dtype, _device_type, index):
    """Dirty memory, aligned as a GPU's allocator aligns it. `shape` is the stored one."""
    size = int(np.prod(shape)) * dtype.itemsize
    spare = np.full(size + 256, 0xAB, np.uint8)
    block = spare[-spare.ctypes.data % 256 :][:size]
    _blocks[id(block)] = block
    return DeviceArray(
        RawArray(block.view(f"u{dtype.itemsize}").reshape(shape), dtype), index, block
    )


def put(array, index):
    """A copy of a NumPy array or a RawArray on a device."""
    host = array if isinstance(array, RawArray) else RAW.from_numpy(np.asarray(array))
    made = empty(host.bits.shape, host.dtype, _CUDA, index)
    made.host.bits[...] = host.bits.view(made.host.bits.dtype)
    return made


def regions():
    """The address and size of every live array."""
    return [(block.ctypes.data, block.size) for block in _blocks.values()]


class StandInAdapter(Adapter):
    name = "stand-in"
    to_numpy = staticmethod(DeviceArray.numpy)
    reshape = staticmethod(DeviceArray.reshape)
    copy = staticmethod(DeviceArray.clone)
    is_contiguous = staticmethod(DeviceArray.is_contiguous)

    def describe(self, array):
        return ArraySpec(array.dtype, array.shape, Device("cuda", array.index))

    def call(self, kernel, args, kwargs):
        return _DISPATCH.run(kernel, *_DISPATCH.arrange(kernel, args, kwargs))

    def bitcast(self, array, dtype):
        return array.viewed(RAW.bitcast(array.host, dtype))

    def from_numpy(self, array, like=None):
        return put(array, like.index)


ADAPTER = StandInAdapter()
_BRIDGE = make_bridge(DeviceArray, holds=DTYPES, copy=DeviceArray.clone, allocate=empty)
_DISPATCH = Dispatcher(ADAPTER.name, ADAPTER.describe, _BRIDGE)
frameworks._ADAPTER_OF_CLASS[DeviceArray] = ADAPTER.name
setattr(frameworks._ADAPTERS, ADAPTER.name, ADAPTER)

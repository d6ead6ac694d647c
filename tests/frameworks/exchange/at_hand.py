"""Makes and reads each framework's arrays with its own calls alone, as a check on `ferrule.to`.

Codes are unsigned integers with an element's bits, one for each element, in the logical shape.
"""

import ctypes
import math

import ml_dtypes
import numpy as np

import ferrule
from tests.support import need

WIDE = {"int64", "uint64", "float64", "complex128"}


def numpy_type(element):
    return np.dtype(getattr(ml_dtypes, element.name, element.name))


def aligned(array, offset=0):
    """A copy that starts `offset` bytes after a multiple of 64."""
    memory = np.zeros(array.nbytes + 128, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
    copy[...] = array
    return copy


def random_codes(element, shape):
    """Any bit pattern, NaNs and subnormals included; 16 bytes are a complex number's own type."""
    count = math.prod(shape) * element.itemsize
    top = 2 if element.name == "bool" else 2 ** min(element.bits, 8)
    octets = np.random.default_rng(element.value).permutation(np.arange(count * 7)) % top
    kind = f"u{element.itemsize}" if element.itemsize <= 8 else "c16"
    return aligned(octets[:count].astype(np.uint8).view(kind).reshape(shape))


def packed(codes, bits):
    """The first element in the lowest bits, with no gaps."""
    number = sum(int(code) << index * bits for index, code in enumerate(codes.flat))
    return aligned(np.frombuffer(number.to_bytes(-(-codes.size * bits // 8), "little"), np.uint8))


def bytes_at(address, count):
    return ctypes.string_at(address, count)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Arrays:
    """`content` gives the bytes of the codes, whose type and shape `describe` gives."""

    def packs(self, element):
        return False

    def holds(self, element):
        return element.to(self.name, default=None) is not None

    def stored(self, codes, element):
        """The bytes that this framework keeps for these codes."""
        return (packed(codes, element.bits) if self.packs(element) else codes).tobytes()

    def content(self, array):
        element, shape = self.describe(array)
        count = math.prod(shape)
        size = element.nbytes(count) if self.packs(element) else count * element.itemsize
        return bytes_at(self.address(array), size)


class NumPy(Arrays):
    name = "numpy"

    def make(self, codes, element):
        return aligned(codes).view(numpy_type(element))

    def describe(self, array):
        assert type(array) is np.ndarray
        return ferrule.dtype(array.dtype), array.shape

    def address(self, array):
        return array.ctypes.data


class Torch(Arrays):
    name = "torch"

    def __init__(self):
        self.torch = need("torch")

    def packs(self, element):
        return element.name == "float4_e2m1fn"

    def make(self, codes, element):
        octets = self.torch.tensor(list(self.stored(codes, element)), dtype=self.torch.uint8)
        return octets.view(element.to("torch")).reshape(*codes.shape[:-1], -1)

    def describe(self, array):
        element, (*leading, last) = ferrule.dtype(array.dtype), array.shape
        return element, (*leading, last * 2 if self.packs(element) else last)

    def address(self, array):
        return array.data_ptr()


class Jax(Arrays):
    name = "jax"

    def __init__(self):
        self.jax = need("jax")

    def packs(self, element):
        return element.bits < 8

    def holds(self, element):
        return element.to("xla", default=None) is not None and element.bits > 1

    def make(self, codes, element):
        with self.jax.enable_x64():
            return self.jax.device_put(aligned(codes).view(numpy_type(element)))

    def describe(self, array):
        assert isinstance(array, self.jax.Array)
        return ferrule.dtype(array.dtype), array.shape

    def address(self, array):
        return array.unsafe_buffer_pointer()

    def content(self, array):
        element, _ = self.describe(array)
        return self.stored(np.asarray(array).view(np.uint8), element)


class Paddle(Arrays):
    name = "paddle"

    def __init__(self):
        self.paddle = need("paddle")

    def make(self, codes, element):
        return self.paddle.to_tensor(codes.view(np.uint8)).view(element.to("paddle"))

    def describe(self, array):
        assert isinstance(array, self.paddle.Tensor)
        return ferrule.dtype(array.dtype), tuple(array.shape)

    def address(self, array):
        return array.data_ptr()


class Tvm(Arrays):
    name = "tvm"

    def __init__(self):
        self.tvm_ffi = need("tvm_ffi")

    def packs(self, element):
        return element.bits < 8 and element.name != "uint1"

    def make(self, codes, element):
        """TVM FFI has no allocator in Python, so NumPy's capsule is given another type."""
        memory = aligned(np.zeros(codes.shape, f"u{element.itemsize}"))
        content = self.stored(codes, element)
        ctypes.memmove(memory.ctypes.data, content, len(content))
        capsule = memory.__dlpack__()
        tensor = tensor_in(capsule)
        tensor.code, tensor.bits, tensor.lanes = element.to("dlpack")
        return self.tvm_ffi.from_dlpack(capsule)

    def describe(self, array):
        assert isinstance(array, self.tvm_ffi.Tensor)
        return ferrule.dtype(array.dtype), tuple(array.shape)

    def address(self, array):
        capsule = array.__dlpack__()
        return tensor_in(capsule).data + tensor_in(capsule).byte_offset


class Iree(Arrays):
    name = "iree"

    def __init__(self):
        self.runtime = need("iree.runtime")
        self.device = self.runtime.get_device("local-task")

    def packs(self, element):
        return element.bits < 8

    def make(self, codes, element):
        octets = np.frombuffer(self.stored(codes, element), np.uint8)
        buffer = self.runtime.asdevicearray(self.device, octets)._buffer_view.get_buffer()
        view = self.runtime.HalBufferView(buffer, list(codes.shape), element.to("iree"))
        return self.runtime.DeviceArray(self.device, view)

    def describe(self, array):
        assert isinstance(array, self.runtime.DeviceArray)
        return ferrule.dtype(array.dtype), tuple(array.shape)

    def address(self, array):
        return array._buffer_view.map().asarray([1], np.dtype(np.uint8)).ctypes.data


def tensor_in(capsule):
    """The description inside a capsule from before DLPack 1, to read or to change."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return DLTensor.from_address(
        prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    )


FRAMEWORKS = {kind.name: kind for kind in (NumPy, Torch, Jax, Paddle, Tvm, Iree)}


def at_hand(name):
    return FRAMEWORKS[name]()


def values_of(array):
    """What the array's own framework reads in it, for types that NumPy has without help."""
    if hasattr(array, "to_host"):
        return array.to_host()
    if hasattr(array, "__chandle__"):  # TVM FFI's, or the subclass that TileLang puts in its place.
        return np.from_dlpack(array)
    return array.numpy() if hasattr(array, "numpy") else np.asarray(array)

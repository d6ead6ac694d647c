"""A DLPack producer written from the header, which says whatever a test wants it to."""

import ctypes

from tests.frameworks.exchange.at_hand import DLTensor

Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
#: Consumers may call a deleter at any later time, so no producer is ever freed.
_ALL = []


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


def numbers(values):
    return None if values is None else (ctypes.c_int64 * len(values))(*values)


class Producer:
    def __init__(
        self,
        memory,
        shape,
        *,
        kind=(2, 32, 1),
        strides=None,
        offset=0,
        flags=0,
        device=(1, 0),
        major=1,
    ):
        self.memory, self.device, self.freed, self.requests = memory, device, 0, []
        address = None if memory is None else memory.ctypes.data
        tensor = DLTensor(
            address, device, len(shape), *kind, numbers(shape), numbers(strides), offset
        )
        self.managed = Versioned((major, 0), None, Deleter(self.free), flags, tensor)
        _ALL.append(self)

    def free(self, _):
        self.freed += 1

    def __dlpack__(self, **request):
        self.requests.append(request)
        return _new_capsule(ctypes.addressof(self.managed), b"dltensor_versioned", None)

    def __dlpack_device__(self):
        return self.device

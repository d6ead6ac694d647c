"""The results of CUDA and NCCL as exceptions. Their table and wording are in results.h."""

from __future__ import annotations

import ctypes
import re

from ferrule.core.errors import Code, Error
from ferrule.cuda import bridge


class _LibraryError(Error):
    code = Code.UNKNOWN
    #: The library's own number, and the C type that it belongs to.
    result: int
    system: str
    #: The library's name for the result, or None for a number that it does not know.
    name: str | None = None


class CudaError(_LibraryError):
    """A `CUresult` or `cudaError_t`. With `fatal`, the process must restart to use the GPU."""


class NcclError(_LibraryError):
    """An `ncclResult_t`. `ncclInProgress` has the code DEFERRED, and is no failure."""


_CLASSES: dict[str, type[CudaError | NcclError]] = {
    "CUresult": CudaError,
    "cudaError_t": CudaError,
    "ncclResult_t": NcclError,
}


def from_native(system: str, number: int, message: str) -> Error:
    """The exception for a result whose message is already written."""
    if system not in _CLASSES:  # A kernel's author may add a library of their own.
        return Error(message, code=Code.UNKNOWN)
    fatal = ctypes.c_bool()
    code = bridge.library().ferrule_classify_result(system.encode(), number, ctypes.byref(fatal))
    error = _CLASSES[system](message, code=code)
    error.result, error.system, error.fatal = number, system, fatal.value
    if (named := re.search(rf"\((\w+) {number}\)", message)) and named[1] != system:
        error.name = named[1]
    return error


def from_result(system: str, number: int, call: str | None, *said: bytes | None) -> Error:
    """The exception for a result, given the library's name, text and detail for it."""
    word = bridge.library().ferrule_word_result
    message = word(system.encode(), number, call.encode() if call else None, *said)
    return from_native(system, number, message.decode(errors="replace"))

"""The results of CUDA and NCCL as exceptions. Their table and wording are in results.h."""

from __future__ import annotations

import ctypes
import re

from ferrule.core.errors import Code, Error
from ferrule.cuda import bridge


class _LibraryError(Error):
    code = Code.UNKNOWN
    #: The library's own number, and the C type that it belongs to.
    result: int | None = None
    system: str | None = None
    #: The library's name for the result, or None for a number that it does not know.
    name: str | None = None


class CudaError(_LibraryError):
    """A `CUresult` or `cudaError_t`. With `fatal`, the process must restart to use the GPU."""


class NcclError(_LibraryError):
    """An `ncclResult_t`. `ncclInProgress` has the code DEFERRED, and is no failure.

    It is never `fatal`, as NCCL does not say which CUDA error is behind `ncclUnhandledCudaError`.
    """


_CLASSES: dict[str, type[CudaError | NcclError]] = {
    "CUresult": CudaError,
    "cudaError_t": CudaError,
    "ncclResult_t": NcclError,
}

#: How NCCL's text for each result starts. torch reports the text, and not the number.
_NCCL_TEXTS = {
    "unhandled cuda error": 1,
    "unhandled system error": 2,
    "internal error": 3,
    "invalid argument": 4,
    "invalid usage": 5,
    "remote process exited": 6,
    "NCCL operation in progress": 7,
    "timeout": 8,
}
_NCCL_INTERNAL, _NCCL_TIMEOUT = _NCCL_TEXTS["internal error"], _NCCL_TEXTS["timeout"]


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


def from_torch(error: BaseException) -> Error | None:
    """The NcclError for a failure that torch.distributed reports in words, or None for any other.

    The wording is that of torch's NCCLUtils.hpp. It needs no NCCL in this process.
    """
    if isinstance(error, Error):
        return error if isinstance(error, NcclError) else None
    report = str(error).partition("\nException raised from ")[0]
    if timeout := re.search(
        r"NCCL timeout in: .*|Watchdog caught collective .*", report, re.DOTALL
    ):
        found = from_result("ncclResult_t", _NCCL_TIMEOUT, None, None, b"timeout", None)
        found.args = (f"{found}; {timeout[0].strip()}",)
        return found
    said = re.search(
        r"NCCL error(?: in: (?P<file>\S+):(?P<line>\d+),|:) (?P<text>.*?)(?:, NCCL version .*)?$"
        r"|NCCL Error (?P<number>\d+): (?P<plain>.*)",
        report,
        re.MULTILINE,
    )
    if not said:
        return None
    text = said["text"] or said["plain"]
    known = (number for start, number in _NCCL_TEXTS.items() if text.startswith(start))
    number = int(said["number"] or next(known, _NCCL_INTERNAL))
    before, _, last = report[said.end() :].partition("Last error:")
    found = from_result("ncclResult_t", number, None, None, text.encode(), last.strip().encode())
    # In place of NCCL's message, torch may give its own reason for aborting the communicator.
    if (reason := before.strip()) and not re.match(r"nccl\w+: |Unknown NCCL error", reason):
        found.args = (f"{found}; {reason}",)
    if said["file"]:
        found.file, found.line = said["file"], int(said["line"])
    return found

"""Turns the failure of a native function into an exception."""

from __future__ import annotations

import re

from ferrule.core.errors import Code, Error, ShapeError
from ferrule.core.native import CODE_OF_KIND


def native_error(kernel: str, *parts: bytes) -> Error:
    """`parts` are a TVM FFI error's kind, message and backtrace."""
    kind, message, backtrace = (part.decode(errors="replace") for part in parts)
    if kind == "ferrule.layout":
        return ShapeError(f"{kernel.rpartition('::')[2]}: {message}")
    origin = re.search(r'File "([^"]+)", line ([1-9]\d*)', backtrace)
    message += f" (in {kernel}{f', {origin[1]}:{origin[2]}' if origin else ''})"
    if result := re.fullmatch(r"ferrule\.\w+:(cudaError_t|CUresult|ncclResult_t):(-?\d+)", kind):
        from ferrule.cuda.errors import from_native

        error: Error = from_native(result[1], int(result[2]), message)
    else:
        error = Error(message, code=CODE_OF_KIND.get(kind.partition(":")[0], Code.INTERNAL))
    if origin:
        error.file, error.line = origin[1], int(origin[2])
    return error

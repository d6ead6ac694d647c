"""Loads the extension, after the TVM FFI runtime that it and every kernel library need."""

from __future__ import annotations

import atexit
import ctypes
import importlib
import importlib.util
import os
from collections.abc import Callable, Iterable
from typing import Any, Final

import numpy as np

from ferrule.core.dtypes import DTYPES, DType, byte_carried, dtype, lanes
from ferrule.core.errors import Code, Error
from ferrule.core.extras import check_version
from ferrule.core.memory import RawArray, contiguous_copy

#: The code for each kind of error that a TVM FFI function or a Python callable may raise.
CODE_OF_KIND: Final = {
    **{f"ferrule.{code.name}": code for code in Code if code is not Code.OK},
    **dict.fromkeys(("ValueError", "TypeError"), Code.INVALID_ARGUMENT),
    **dict.fromkeys(("IndexError", "OverflowError"), Code.OUT_OF_RANGE),
    "KeyError": Code.NOT_FOUND,
    "MemoryError": Code.RESOURCE_EXHAUSTED,
    "NotImplementedError": Code.UNIMPLEMENTED,
    "KeyboardInterrupt": Code.CANCELLED,
}


def _package_folder(name: str) -> str:
    """Finds a package without importing it: `import tvm_ffi` would import torch."""
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        raise Error(f"Ferrule needs the package {name}, which is missing", code=Code.UNAVAILABLE)
    return next(iter(spec.submodule_search_locations))


def _load_tvm_ffi(folder: str) -> None:
    # Global, so that libraries which link to it by name, or not at all, share this one copy.
    library = ctypes.CDLL(f"{folder}/lib/libtvm_ffi.so", mode=ctypes.RTLD_GLOBAL)
    version = (ctypes.c_uint32 * 3)()
    library.TVMFFIGetVersion(version)
    check_version("tvm_ffi", ".".join(map(str, version)))


TVM_FFI_FOLDER: Final = _package_folder("tvm_ffi")
_load_tvm_ffi(TVM_FFI_FOLDER)
extension: Final[Any] = importlib.import_module("ferrule._native")


def _describe_exception(error: BaseException) -> tuple[str, str]:
    """The kind and message under which a Python exception crosses native code."""
    if isinstance(error, Error):
        return f"ferrule.{error.code.name}", str(error)
    kinds = (cls.__name__ for cls in type(error).__mro__)
    kind = next((k for k in kinds if k in CODE_OF_KIND), "RuntimeError")
    return kind, f"{type(error).__name__}: {error}"


extension.configure(
    [
        (d, d.name, *d.to("dlpack")[:2], lanes(d), byte_carried(d), d.to("xla", default=0))
        for d in DTYPES
    ],
    list(CODE_OF_KIND.items()),
    dtype,
    _describe_exception,
)
atexit.register(extension.close)


class NativeFunction:
    """A function that the checked call enters through TVM FFI's C ABI."""

    def __init__(self, capsule: object, description: str) -> None:
        self.capsule = capsule
        self._description = description

    def __repr__(self) -> str:
        return self._description


def package_library(name: str) -> str:
    """The path of a shared library that was installed beside the extension."""
    return f"{extension.__file__.rpartition(os.sep)[0]}{os.sep}{name}"


def load_library(path: str | os.PathLike[str]) -> ctypes.CDLL:
    """Loads a shared library for good."""
    try:
        return ctypes.CDLL(os.fspath(path))
    except OSError as error:
        raise Error(f"cannot load {path}: {error}", code=Code.FAILED_PRECONDITION) from None


def library_function(path: str | os.PathLike[str], name: str) -> NativeFunction:
    """The TVM FFI function `name` of a shared library."""
    try:
        symbol = load_library(path)[f"__tvm_ffi_{name}"]
    except AttributeError:
        raise Error(f"{path} exports no function {name}", code=Code.NOT_FOUND) from None
    address = ctypes.cast(symbol, ctypes.c_void_p).value
    return NativeFunction(extension.function_from_symbol(address), f"{name} in {path}")


def function_from_handle(handle: int, description: str = "a TVM FFI function") -> NativeFunction:
    """Takes a reference of its own to a TVM FFI function object."""
    return NativeFunction(extension.function_from_handle(handle), description)


def make_bridge(
    array_type: type,
    *,
    holds: Iterable[DType],
    copy: Callable[[Any], Any],
    allocate: Callable[[tuple[int, ...], DType, int, int], Any] | None = None,
    adopts_memory: bool = False,
) -> object:
    """Describes a framework to the eager call; native/call/bridge.h explains the fields."""
    exchange = array_type.__dlpack_c_exchange_api__ if allocate else None  # type: ignore[attr-defined]
    mask = sum(1 << element.value for element in holds)
    raw = array_type is RawArray
    return extension.make_bridge(array_type, exchange, raw, mask, copy, allocate, adopts_memory)


NUMPY_BRIDGE: Final = make_bridge(np.ndarray, holds=DTYPES, copy=contiguous_copy)

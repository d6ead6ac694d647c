"""Shared libraries that carry their own signatures (native/include/ferrule/library.h)."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Final, NamedTuple

from ferrule.core import native
from ferrule.core.devices import backend
from ferrule.core.errors import Code, Error, SignatureError
from ferrule.kernels.kernel import Kernel
from ferrule.kernels.registry import kernel
from ferrule.signature.parser import parse
from ferrule.sources.library.dlopen import open_library

_ABI_VERSION: Final = 1


class _KernelInfo(ctypes.Structure):
    _fields_ = (
        ("symbol", ctypes.c_char_p),
        ("backend", ctypes.c_char_p),
        ("signature", ctypes.c_char_p),
        ("next", ctypes.c_void_p),
    )


class Export(NamedTuple):
    """One implementation in a library."""

    name: str
    backend: str
    signature: str
    symbol: str


class Library:
    """The kernels of a shared library, as attributes named without their namespace."""

    def __init__(self, path: Path, exports: Sequence[Export], kernels: dict[str, Kernel]) -> None:
        self.path = path
        self.exports = tuple(exports)
        #: By full name, for those that are ambiguous or hidden by these three attributes.
        self.kernels: Mapping[str, Kernel] = MappingProxyType(kernels)
        for full, declared in kernels.items():
            short = declared.signature.short_name
            if self._named(short) == [full]:
                vars(self).setdefault(short, declared)

    def _named(self, short: str) -> list[str]:
        return [full for full in self.kernels if full.rpartition("::")[2] == short]

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("__") or "kernels" not in vars(self):
            raise AttributeError(name)
        if found := self._named(name):
            raise _NoSuchKernel(f"{self.path} has {' and '.join(found)}; pick one from .kernels")
        raise _NoSuchKernel(f"{self.path} has no kernel {name}; it has {', '.join(self.kernels)}")

    def __repr__(self) -> str:
        return f"<ferrule library {self.path}: {', '.join(self.kernels)}>"


class _NoSuchKernel(Error, AttributeError):
    code = Code.NOT_FOUND


def load(path: str | os.PathLike[str]) -> Library:
    """Declares and implements the kernels that a library exports with FERRULE_KERNEL.

    The result has each kernel as an attribute, and in `.kernels` by its full name. `.exports` lists
    the implementations, as `ferrule inspect` does. A library of a newer ABI version is refused with
    INCOMPATIBLE.

    Loading runs the library's code, so load only what you trust. After a rebuild, loading again
    gives the same kernels the new code. Replace the file, as linkers do: copying over a loaded
    library can crash the process.
    """
    file = Path(path).absolute()
    handle, loaded_as = open_library(file)
    exports = sorted(_read_exports(file, handle))
    # Everything is checked first, so that a faulty library replaces no working kernel.
    _check_agreement(file, exports)
    functions = [native.library_function(loaded_as, export.symbol) for export in exports]
    kernels = {export.name: kernel(export.signature) for export in exports}
    for export, function in zip(exports, functions, strict=True):
        described = native.NativeFunction(function.capsule, f"{export.symbol} in {file}")
        kernels[export.name].implement(described, backend=export.backend)
    return Library(file, exports, kernels)


def _read_exports(file: Path, handle: ctypes.CDLL) -> Iterator[Export]:
    undescribed = Error(
        f"{file} carries no kernel signatures; export its functions with FERRULE_KERNEL, or "
        "declare them with ferrule.kernel and implement them with tvm_ffi.load_module",
        code=Code.NOT_FOUND,
    )
    if not hasattr(handle, "ferrule_abi_version"):
        raise undescribed
    version = ctypes.CFUNCTYPE(ctypes.c_uint32)(("ferrule_abi_version", handle))()
    if not 1 <= version <= _ABI_VERSION:
        raise Error(
            f"{file} has library ABI version {version}, but this Ferrule reads up to version "
            f"{_ABI_VERSION}; upgrade Ferrule, or rebuild the library against this one",
            code=Code.INCOMPATIBLE,
        )
    if not hasattr(handle, "ferrule_kernels"):
        raise undescribed
    address = ctypes.CFUNCTYPE(ctypes.c_void_p)(("ferrule_kernels", handle))()
    if not address:
        raise undescribed
    seen = set()
    while address:
        info = _KernelInfo.from_address(address)
        if address in seen or not (info.symbol and info.backend and info.signature):
            raise Error(f"{file} has a damaged list of kernels", code=Code.DATA_LOSS)
        seen.add(address)
        yield _read_export(file, handle, info)
        address = info.next


def _read_export(file: Path, handle: ctypes.CDLL, info: _KernelInfo) -> Export:
    symbol, backend_name, text = (
        field.decode(errors="replace") for field in (info.symbol, info.backend, info.signature)
    )
    try:
        handle[f"__tvm_ffi_{symbol}"]
    except AttributeError:
        raise Error(
            f"{file} lists {symbol}, but lacks the symbol __tvm_ffi_{symbol}", code=Code.NOT_FOUND
        ) from None
    try:
        signature = parse(text)
        return Export(signature.name, backend(backend_name).name, str(signature), symbol)
    except Error as error:
        raise type(error)(f"{file}: in the export of {symbol}: {error}", code=error.code) from None


def _check_agreement(file: Path, exports: Sequence[Export]) -> None:
    for first, second in itertools.pairwise(exports):
        both = f"{file}: {first.symbol} and {second.symbol}"
        if first.name == second.name and first.signature != second.signature:
            raise SignatureError(f"{both} give {first.name} different signatures")
        if (first.name, first.backend) == (second.name, second.backend):
            raise SignatureError(f"{both} both implement {first.name} for {first.backend}")

"""The CUDA driver, the CUDA runtime and NCCL, loaded on first use."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

from ferrule.core.errors import Code, Error, SignatureError
from ferrule.cuda import errors, locate, symbols


class Library:
    """A loaded library. `path` is its file, and `version` the number that it reports."""

    def __init__(self, spec: symbols.Spec) -> None:
        self._spec = spec
        self._handle, self.path = locate.open_library(spec)
        self._symbols: dict[str, Any] = {}
        self.version = 0
        # A stub library fails this call, and so reads as too old.
        version = ctypes.c_int()
        self._symbol(spec.version_symbol)(ctypes.byref(version))
        self.version = version.value
        if self.version < spec.oldest:
            raise self._unavailable(f"is too old; Ferrule needs version {spec.oldest} or later")
        for name in (*spec.functions, *spec.texts):
            self._symbol(name)

    def __repr__(self) -> str:
        return f"<{self._spec.title}, version {self.version}, {self.path}>"

    def call(self, name: str, *args: Any, note: str | None = None) -> None:
        """Calls the function `name`, and raises unless it succeeds. The error ends with `note`.

        It may be any exported function that returns a result, and its arguments are integers, None
        or `ctypes` values. Where `cuda.h` renames a function, give the exported name, such as
        "cuMemcpyHtoD_v2".
        """
        if error := self._run(name, args, note):
            raise error

    def status(self, name: str, *args: Any, note: str | None = None) -> Error | None:
        """Calls the function `name`, and returns its error or None."""
        return self._run(name, args, note)

    def error(self, result: int, *, note: str | None = None) -> Error | None:
        """The error for a result that was obtained some other way, or None for success."""
        return self._error(int(result), None, note, depth=2)

    def _run(self, name: str, args: tuple[Any, ...], note: str | None) -> Error | None:
        if name in self._spec.texts:
            raise SignatureError(f"{name} returns a string, not a {self._spec.system}")
        function = self._symbol(name)
        if function.argtypes is None:
            # ctypes would cut an address down to a C int.
            args = tuple(ctypes.c_int64(a) if isinstance(a, int) else a for a in args)
        elif len(args) != len(function.argtypes):
            raise SignatureError(
                f"{name} takes {len(function.argtypes)} arguments, but got {len(args)}"
            )
        try:
            result = function(*args)
        except ctypes.ArgumentError as error:
            raise SignatureError(f"{name}: {error}") from None
        # Left pending in the shared runtime, the error would be blamed on the next kernel.
        if result and self._spec is symbols.RUNTIME and name != "cudaPeekAtLastError":
            self._symbol("cudaGetLastError")()
        return self._error(result, name, note, depth=3)

    def _error(
        self, result: int, call: str | None, note: str | None, *, depth: int
    ) -> Error | None:
        if result == 0:
            return None
        error = errors.from_result(self._spec.system, result, call, *self._describe(result))
        caller = sys._getframe(depth)
        error.file, error.line = caller.f_code.co_filename, caller.f_lineno
        remark = f"; {note}" if note else ""
        error.args = (f"{error}{remark}\n  at {error.file}:{error.line}",)
        return error

    def _describe(self, result: int) -> tuple[bytes | None, bytes | None, bytes | None]:
        """The library's name, text and detail for a result."""
        if self._spec is symbols.NCCL:
            text = self._symbol("ncclGetErrorString")(result)
            return None, text, self._symbol("ncclGetLastError")(None)
        if self._spec is symbols.RUNTIME:
            name = self._symbol("cudaGetErrorName")(result)
            return name, self._symbol("cudaGetErrorString")(result), None
        name, text = ctypes.c_char_p(), ctypes.c_char_p()
        self._symbol("cuGetErrorName")(result, ctypes.byref(name))
        self._symbol("cuGetErrorString")(result, ctypes.byref(text))
        return name.value, text.value, None

    def _symbol(self, name: str) -> Any:
        if name not in self._symbols:
            spec = self._spec
            try:
                function: Any = self._handle[spec.renamed.get(name, name)]
            except AttributeError:
                raise self._unavailable(f"has no symbol {name}") from None
            if name in spec.texts:
                function.argtypes, function.restype = spec.texts[name], ctypes.c_char_p
            elif name in spec.functions:
                function.argtypes = spec.functions[name]
            self._symbols[name] = function
        return self._symbols[name]

    def _address(self, name: str) -> int | None:
        return ctypes.cast(self._symbol(name), ctypes.c_void_p).value

    def _unavailable(self, problem: str) -> Error:
        where = f"{self._spec.title} at {self.path} (version {self.version})"
        return Error(f"{where} {problem}", code=Code.UNAVAILABLE)


@functools.cache
def driver() -> Library:
    """The CUDA driver, libcuda."""
    return Library(symbols.DRIVER)


@functools.cache
def runtime() -> Library:
    """The shared CUDA runtime, libcudart."""
    return Library(symbols.RUNTIME)


@functools.cache
def nccl() -> Library:
    """NCCL."""
    return Library(symbols.NCCL)

"""C, C++ and CUDA source as an implementation."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Final

from ferrule.core import cpu, native
from ferrule.core.errors import Code, Error
from ferrule.sources.cpp import toolchain
from ferrule.sources.cpp.compile_cache import build

if TYPE_CHECKING:
    from ferrule.core.devices import Device
    from ferrule.core.dtypes import DType
    from ferrule.signature.syntax import Signature

_COMMENT_OR_STRING: Final = r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"'
_EXPORTS: Final = r"\b(?:FERRULE_EXPORT|FERRULE_KERNEL|TVM_FFI_DLL_EXPORT_TYPED_FUNC|__tvm_ffi_)"
#: A header of the author's, or of Ferrule's, as opposed to one of the standard library.
_PROJECT_INCLUDE: Final = r'#\s*include\s*(?:"|<[^>\n]*/)'
#: A macro that exports a function, then the headers that it needs.
_OWN_EXPORT: Final = ("FERRULE_EXPORT", "ferrule/kernel.h")
_TVM_FFI_EXPORT: Final = (
    "TVM_FFI_DLL_EXPORT_TYPED_FUNC",
    "tvm/ffi/container/tensor.h",
    "tvm/ffi/function.h",
)
_SUFFIXES: Final = {"c": ".c", "c++": ".cc", "cuda": ".cu"}


class CppFunction:
    """A function of some source, compiled when it is first needed."""

    def __init__(self, file_name: str, text: str, name: str, flags: Sequence[str]) -> None:
        self._file_name = file_name
        self._text = text
        self._name = name
        self._flags = tuple(flags)

    def compile(self) -> Path:
        """Compiles now, unless the cache has it, and returns the path of the library."""
        return self._build(None)

    def specialize(
        self, signature: Signature, types: Mapping[str, DType], device: Device
    ) -> native.NativeFunction:
        """The function for `device`. A kernel calls this on its first use there."""
        library = self._build(device)
        cpu.num_threads()  # Starts the pool that the function's loops use.
        try:
            return native.library_function(library, self._name)
        except Error as error:
            if error.code is not Code.NOT_FOUND:
                raise
        remedy = f"add FERRULE_EXPORT({self._name}, your_function)"
        if self._file_name.endswith(".c"):
            remedy = f"define __tvm_ffi_{self._name}"
        raise Error(f"the source exports no function {self._name}; {remedy}", code=Code.NOT_FOUND)

    def _build(self, device: Device | None) -> Path:
        if self._file_name.endswith(".c"):
            return build(self._file_name, self._text, *toolchain.c_command(self._flags))
        if self._file_name.endswith(".cc"):
            return build(self._file_name, self._text, *toolchain.cpp_command(self._flags))
        from ferrule.cuda.launching import capability

        target = capability(device.index) if device and device.type == "cuda" else None
        return build(self._file_name, self._text, *toolchain.cuda_command(self._flags, target))

    def __repr__(self) -> str:
        return f"ferrule.cpp(..., {self._name!r})"


def cpp(
    source: str | os.PathLike[str],
    name: str,
    *,
    flags: Sequence[str] = (),
    language: str | None = None,
) -> CppFunction:
    """The function `name` of C, C++ or CUDA `source`, as an implementation for `Kernel.implement`.

    `source` is the code, or a `Path` to it. If it exports nothing, `name` is exported for you, and
    `<ferrule/kernel.h>` is included, or TVM FFI's headers for code that uses `tvm::ffi` types. For
    several functions to share one compilation, write `FERRULE_EXPORT(name, function);` for each.

    `language` chooses the compiler, and by default follows from the source:

      "c"     A .c file, which defines `__tvm_ffi_<name>` itself. CC, or cc, gcc, clang.
      "cuda"  A .cu file, or code that says `__global__`. CUDACXX, or nvcc in CUDA_HOME or PATH.
      "c++"   Everything else. CXX, or c++, g++, clang++.

    `flags` follow Ferrule's own, `-O3 -ffp-contract=off`. CUDA is built for the arrays' device
    unless they name an architecture, and that device is current while the function runs.

    It compiles at the first call, or at `.compile()`, which returns the library's path. A compile
    error is a `ferrule.Error` with the compiler's message. Libraries are cached in
    FERRULE_CACHE_DIR, by default ~/.cache/ferrule, which you may delete. An entry depends on the
    source, the flags, the files that they name, the compiler, and the included headers other than
    the system's. Processes that race compile once.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
        raise Error(f"the name of a C++ function is an identifier, but got {name!r}")
    if isinstance(flags, str):
        raise Error(f"flags is a list of words, such as {flags.split()}, but got one string")
    flags = [os.fspath(flag) for flag in flags]
    if not isinstance(source, str | os.PathLike):
        raise Error(f"the source is a str of code or a Path, but got {type(source).__name__}")
    file = None if isinstance(source, str) else Path(source).absolute()
    text = _read(file) if file else str(source)
    if file is None and "\n" not in text and text.endswith((*_SUFFIXES.values(), ".cpp", ".cxx")):
        raise Error(f"a str is the code itself; for a file, pass pathlib.Path({text!r})")
    code = re.sub(_COMMENT_OR_STRING, " ", text, flags=re.DOTALL)
    suffix = _suffix(language, file, code)
    # Functions of one source share a library, so its name cannot be theirs.
    file_name = f"{file.stem if file else 'source'}{suffix}"
    if file:
        text = f"#line 1 {json.dumps(str(file), ensure_ascii=False)}\n{text}"
        flags.append(f"-I{file.parent}")
    if suffix != ".c" and not re.search(_EXPORTS, code):
        macro, *headers = _TVM_FFI_EXPORT if "tvm::ffi" in code else _OWN_EXPORT
        text += f"\n{macro}({name}, {name});\n"
        flags += [word for header in headers for word in ("-include", header)]
    elif suffix != ".c" and _lacks_own_header(text, code):
        flags += ["-include", "ferrule/kernel.h"]
    return CppFunction(file_name, text, name, flags)


def _lacks_own_header(text: str, code: str) -> bool:
    """A source that may include it itself keeps its own order, which matters for CUDA's headers."""
    uses_macro = re.search(r"\bFERRULE_(?:EXPORT|KERNEL)\b", code)
    return bool(uses_macro) and not re.search(_PROJECT_INCLUDE, text)


def _suffix(language: str | None, file: Path | None, code: str) -> str:
    if language is None and file is not None and file.suffix in (".c", ".cu"):
        return file.suffix
    language = language or ("cuda" if "__global__" in code else "c++")
    if language not in _SUFFIXES:
        raise Error(f"language is one of {', '.join(_SUFFIXES)}, but got {language!r}")
    return _SUFFIXES[language]


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror}", code=Code.NOT_FOUND) from None

"""Finds a C, C++ or CUDA compiler and its command line, without running it."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from ferrule.core import native
from ferrule.core.errors import Code, Error

# No contraction: a fused multiply-add would give other bits on another machine.
_HOST_FLAGS: Final = ("-fPIC", "-ffp-contract=off", "-fno-semantic-interposition")
_NAMES_AN_ARCHITECTURE: Final = ("-arch", "--gpu-architecture", "-gencode", "--generate-code")


def cpp_command(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words before and after the source file."""
    compiler = _find("CXX", ("c++", "g++", "clang++"), "a C++17 compiler such as g++")
    return [*compiler, "-std=c++17", *_shared_flags(), *_HOST_FLAGS], [*flags, *_link_flags()]


def c_command(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    compiler = _find("CC", ("cc", "gcc", "clang"), "a C compiler such as gcc")
    return [*compiler, *_shared_flags(), *_HOST_FLAGS], [*flags, *_link_flags(), "-lm"]


def cuda_command(flags: Sequence[str], capability: int | None) -> tuple[list[str], list[str]]:
    """The same for nvcc. With no capability it picks its default, and embeds PTX for later GPUs."""
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"))
    names = (*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc")
    before = [*_find("CUDACXX", names, "the CUDA toolkit's nvcc"), "-std=c++17", *_shared_flags()]
    before += ["-Xcompiler", ",".join(_HOST_FLAGS), "--expt-relaxed-constexpr", "--extended-lambda"]
    if capability and not any(flag.startswith(_NAMES_AN_ARCHITECTURE) for flag in flags):
        before.append(f"-arch=sm_{capability}")
    return before, [*flags, *_link_flags()]


def _find(variable: str, names: Sequence[str], wanted: str) -> list[str]:
    chosen = shlex.split(os.environ.get(variable, ""))
    for name in chosen[:1] or names:
        if found := shutil.which(name):
            return [found, *chosen[1:]]
    tried = f"{chosen[0]} from {variable}" if chosen else ", ".join(names)
    raise Error(
        f"no compiler: tried {tried}; install {wanted}, or set {variable} to its path",
        code=Code.UNAVAILABLE,
    )


def _shared_flags() -> list[str]:
    includes = [f"-I{native.package_library('include')}", f"-I{native.TVM_FFI_FOLDER}/include"]
    return ["-O3", "-shared", *includes]


def _link_flags() -> list[str]:
    exports = Path(native.package_library("cmake")) / "exports.map"
    # With `-z defs`, a missing function is the linker's error and not one at the first call.
    linker = (f"--version-script={exports}", "-z", "defs")
    passed = [word for option in linker for word in ("-Xlinker", option)]
    return [*passed, f"-L{native.TVM_FFI_FOLDER}/lib", "-ltvm_ffi", "-ldl", "-lpthread"]

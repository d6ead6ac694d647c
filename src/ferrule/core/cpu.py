"""libferrule_cpu.so: its instruction sets, its threads and its operations."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Final, TypeAlias

from ferrule.core import native
from ferrule.core.dtypes import DType
from ferrule.core.errors import Code, Error

#: What an operation reads by name when it is created; see native/cpu/runtime/options.h.
Options: TypeAlias = Mapping[str, object]
_ISAS: Final = ("avx512", "avx2", "neon", "portable")


@functools.cache
def _library() -> ctypes.CDLL:
    library = native.load_library(native.package_library("libferrule_cpu.so"))
    library.ferrule_cpu_function.restype = ctypes.c_void_p
    return library


def available_isas() -> tuple[str, ...]:
    """The instruction sets that this processor runs, the fastest first."""
    return tuple(name for name in _ISAS if _library().ferrule_cpu_is_available(name.encode()))


@functools.cache
def isa() -> str:
    """The instruction set in use: FERRULE_ISA, or else the fastest."""
    choices, given = available_isas(), os.environ.get("FERRULE_ISA", "")
    if given and given.lower() not in choices:
        raise Error(f"FERRULE_ISA is {given!r}, but this processor runs {', '.join(choices)}")
    return given.lower() or choices[0]


def num_threads() -> int:
    """The threads that a large call gets: FERRULE_NUM_THREADS, or else the usable processors.

    Loading the library also registers ferrule.parallel_for, which users' kernels share.
    """
    count: int = _library().ferrule_cpu_threads()
    if count == 0:
        given = os.environ.get("FERRULE_NUM_THREADS")
        raise Error(f"FERRULE_NUM_THREADS is {given!r}, but must be a whole number from 1 to 1024")
    return count


def adopt_openmp(path: str) -> None:
    """Makes products run on the OpenMP threads of a library that is loaded, if it has any."""
    _library().ferrule_cpu_adopt_openmp(ctypes.c_void_p(ctypes.CDLL(path)._handle))


def function(name: str, options: Options) -> native.NativeFunction:
    """The operation that native/cpu/ops exports as `name`, on the instruction set in use."""
    return function_on(isa(), name, encode(options))


def function_on(isa: str, name: str, options: bytes) -> native.NativeFunction:
    num_threads()  # Refuses a bad setting.
    problem = ctypes.create_string_buffer(256)
    arguments = (isa.encode(), name.encode(), options, problem, len(problem))
    handle = _library().ferrule_cpu_function(*arguments)
    if not handle:
        raise Error(f"cannot create {name}: {problem.value.decode()}", code=Code.INTERNAL)
    try:
        return native.function_from_handle(handle, f"{name} on {isa}")
    finally:
        _library().ferrule_cpu_release(ctypes.c_void_p(handle))


def encode(options: Options) -> bytes:
    """Words of the form name=value. A record's or a tuple's parts get dotted names."""
    return " ".join(word for item in options.items() for word in _words(*item)).encode()


def _words(name: str, value: object) -> Iterator[str]:
    if isinstance(value, DType):
        yield f"{name}={value}"
        for fact in ("exponent_bits", "mantissa_bits", "bias", "emax", "max"):
            yield from _words(f"{name}.{fact}", getattr(value, fact))
    elif isinstance(value, tuple):
        yield f"{name}={len(value)}"
        for key, part in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
            yield from _words(f"{name}.{key}", part)
    elif isinstance(value, float):
        yield f"{name}={_float32_bits(value)}"
    else:
        yield f"{name}={int(value) if isinstance(value, bool) else value}"


def _float32_bits(magnitude: float) -> int:
    if magnitude < 2.0**-126:  # A conversion would flush it, if the calling thread is set to.
        return int(magnitude * 2.0**149)
    return ctypes.c_uint32.from_buffer(ctypes.c_float(magnitude)).value

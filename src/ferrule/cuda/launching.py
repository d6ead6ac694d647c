"""Readies the native side for calls on a GPU, and builds its launchers."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ferrule.core import native
from ferrule.core.errors import Code, Error
from ferrule.core.forking import fork_safe_lock
from ferrule.cuda import bridge, libraries, locate, symbols

#: An operation of native/cuda/program.h with its two operands.
Instruction = tuple[str, int, int]
Program = tuple[Instruction, ...]

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76

_lock = fork_safe_lock()


@dataclasses.dataclass(frozen=True)
class Step:
    """One launch, or without a cubin the clearing of an array; see native/cuda/launcher.h."""

    name: str
    program: Program
    cubin: bytes = b""
    threads: int = 0
    shared_bytes: int = 0


class _Launcher(native.NativeFunction):
    """Keeps alive the callback through which native code asks for another variant."""

    def __init__(self, handle: int, compiler: object) -> None:
        super().__init__(native.extension.function_from_handle(handle), "a CUDA launcher")
        self._compiler = compiler


def prepare() -> None:
    """Hands the driver to native code, and the runtime too once a framework has loaded it."""
    with _lock:
        _attach_driver()
        # Only a runtime that is already here can hold an error of a kernel's.
        if locate.loaded_path(symbols.RUNTIME):
            _attach_runtime()


@functools.cache
def _attach_driver() -> None:
    driver = libraries.driver()
    driver.call("cuInit", 0)
    if bridge.library().ferrule_attach_driver(
        bridge.Finder(lambda name: driver._address(name.decode()))
    ):
        raise Error("ferrule.cuda.launch could not be registered", code=Code.INTERNAL)


@functools.cache
def _attach_runtime() -> None:
    try:
        runtime = libraries.runtime()
    except Error:
        return
    # A runtime that cannot use this driver reports that forever, which would fail every call.
    if runtime.status("cudaGetDeviceCount", ctypes.byref(ctypes.c_int())) is None:
        names = ("cudaGetLastError", "cudaGetErrorName", "cudaGetErrorString")
        bridge.library().ferrule_attach_runtime(*map(runtime._address, names))


def capability(index: int) -> int:
    """The compute capability of a device: 90 for sm_90."""
    driver = libraries.driver()
    handle, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.call("cuDeviceGet", ctypes.byref(handle), index)
    driver.call("cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, handle)
    driver.call("cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, handle)
    return major.value * 10 + minor.value


@functools.cache
def _operations() -> list[str]:
    names: list[str] = bridge.library().ferrule_operations().decode().split()
    return names


def _encode(program: Program) -> tuple[Any, int]:
    words = [word for name, *operands in program for word in (_operations().index(name), *operands)]
    return (ctypes.c_int64 * len(words))(*words), len(program)


def launcher(
    key: Program,
    plan_for: Callable[[Sequence[int]], Sequence[Step]],
    likely: Sequence[int] | None,
) -> Any:
    """A native function that runs `plan_for(k)`, and calls Python only once for each `k`.

    `k` is what `key` leaves for a call, then the device's capability. The plan for `likely` is made
    now, so that most calls never reach Python and a kernel's mistakes are raised here.
    """
    library = bridge.library()
    ready = {tuple(likely): plan_for(likely)} if likely is not None else {}

    def fill(plan: int, values: Any, size: int) -> None:
        try:
            wanted = tuple(values[:size])
            for step in ready.pop(wanted, None) or plan_for(wanted):
                cubin = step.cubin, len(step.cubin)
                shape = step.threads, step.shared_bytes
                library.ferrule_add_step(
                    plan, *_encode(step.program), *cubin, step.name.encode(), *shape
                )
        except Exception as error:
            code = error.code if isinstance(error, Error) else Code.INTERNAL
            library.ferrule_finish_plan(plan, code, str(error).encode(errors="replace"))
        else:
            library.ferrule_finish_plan(plan, Code.OK, b"")

    compiler, handle = bridge.Compiler(fill), ctypes.c_void_p()
    function = library.ferrule_create_launcher(*_encode(key), compiler, ctypes.byref(handle))
    made = _Launcher(function, compiler)
    library.ferrule_release(function)
    if likely is not None:
        library.ferrule_prepare_plan(handle, (ctypes.c_int64 * len(likely))(*likely), len(likely))
    return made

"""Ways to put a chosen build of the CPU kernels behind Ferrule's own functions."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import platform
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np

import ferrule
from ferrule.core import cpu
from ferrule.quant.ops.operation import _DECLARED, Operation
from tests.support import ROOT, missing

HERE, SOURCES = Path(__file__).parent, ROOT / "native" / "cpu"
ON_X86 = platform.machine() == "x86_64"
DIRT = 0xA5
_ABSENT = np.empty(0, np.uint8)
#: A sanitizer that is preloaded for Python is not for compilers, nor for what they build.
PLAIN_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
_FLAGS = ("-std=c++17", "-ffp-contract=off", "-fwrapv", "-pthread", f"-I{SOURCES}")


@contextlib.contextmanager
def running_on(implementation):
    def forget():
        for kernel in _DECLARED.values():
            kernel._plan.forget()

    with mock.patch.object(Operation, "specialize", implementation):
        forget()
        try:
            yield
        finally:
            forget()


@functools.cache
def _arena(_position):
    """Memory that ends at a page which cannot be touched."""
    size = 16 << 20
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[:size]


@functools.cache
def _twin(signature, isa, name, options):
    kernel = ferrule.kernel(signature.replace("ferrule::", f"{isa}_{hash(options) % 2**64}::", 1))
    kernel.implement(cpu.function_on(isa, name, options))
    return kernel


def _options(operation, types):
    return cpu.encode({**types, **operation.cpu_options(types)})


def guarded(isa, around=contextlib.nullcontext):
    """The installed library. Each array ends at a guard page, and outputs start out dirty."""

    def implementation(operation, signature, types, _device):
        kernel = _twin(str(signature), isa, operation.name, _options(operation, types))
        inputs = len(signature.inputs)

        def call(*given):
            arrays = [_ABSENT if array is None else array for array in given]
            rooms = [_arena(i)[-256 - array.nbytes :] for i, array in enumerate(arrays)]
            copies = []
            for room, array in zip(rooms, arrays, strict=True):
                room[:] = DIRT
                if len(copies) < inputs:
                    room[256:] = _bytes(array)
                copies.append(room[256:].view(array.dtype).reshape(array.shape))
            pairs = zip(given[:inputs], copies, strict=False)
            with around():
                kernel(
                    *[None if a is None else copy for a, copy in pairs], out=tuple(copies[inputs:])
                )
            for position, (room, array) in enumerate(zip(rooms, arrays, strict=True)):
                if position >= inputs:
                    _bytes(array)[:] = room[256:]
                assert room.tobytes() == bytes([DIRT] * 256) + array.tobytes(), signature

        return call

    return implementation


def _bytes(array):
    return array.reshape(-1).view(np.uint8)


def compile_program(compiler, program, *arguments):
    if not shutil.which(compiler):
        missing(compiler)
    command = [compiler, *_FLAGS, *arguments, "-o", program]
    done = subprocess.run(command, env=PLAIN_ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return program


def _build_runner(folder, compiler, *table_flags):
    table = compile_program(
        compiler, folder / "table.o", *table_flags, "-c", SOURCES / "simd" / "table.cc"
    )
    sources = [*SOURCES.glob("ops/*.cc"), *SOURCES.glob("runtime/*.cc"), HERE / "runner.cc"]
    sources.remove(SOURCES / "runtime" / "exports.cc")
    return compile_program(compiler, folder / "runner", "-Og", "-static", *sources, table)


def _neon_command(folder):
    if not shutil.which("qemu-aarch64"):
        missing("qemu-aarch64")
    flags = ("-O2", "-Wall", "-Wextra", "-Werror", "-DFERRULE_ISA_Neon", "-DFERRULE_TABLE=kNeon")
    return "neon", ["qemu-aarch64", _build_runner(folder, "aarch64-linux-gnu-g++", *flags)]


def _avx512_command(folder):
    if not Path("/usr/include/simde").is_dir():
        missing("SIMDe")
    # It takes the place of the portable table, which any processor is allowed to choose.
    flags = (
        "-O1",
        "-mavx2",
        "-mfma",
        "-mf16c",
        "-DFERRULE_ISA_Avx512",
        "-DFERRULE_TABLE=kPortable",
    )
    emulation = ("-Wno-psabi", "-include", HERE / "emulated_avx512.h")
    return "portable", [_build_runner(folder, "g++", *flags, *emulation)]


@contextlib.contextmanager
def emulated(isa, folder):
    """A build that this processor cannot run, in a process of its own."""
    isa, command = {"neon": _neon_command, "avx512": _avx512_command}[isa](folder)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=PLAIN_ENVIRONMENT, **pipes) as process:

        def implementation(operation, signature, types, _device):
            request = f"{isa}\n{operation.name}\n".encode() + _options(operation, types) + b"\n"
            inputs = len(signature.inputs)

            def call(*arrays):
                arrays = [_ABSENT if array is None else array for array in arrays]
                sizes = [inputs, len(arrays)]
                for array in arrays:
                    *rows, columns = array.shape or (1,)
                    sizes += [math.prod(rows), columns, array.itemsize * (array is not _ABSENT)]
                given = (array.tobytes() for array in arrays[:inputs])
                process.stdin.write(b"".join([request, np.int64(sizes).tobytes(), *given]))
                process.stdin.flush()
                for array in arrays[inputs:]:
                    received = process.stdout.readinto(_bytes(array))
                    assert received == array.nbytes, f"the runner ended with {process.wait()}"

            return call

        yield implementation

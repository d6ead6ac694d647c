"""The Python half of the stand-in driver: it records calls, injects failures and runs kernels."""

import ctypes
import functools
import importlib.util
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from ferrule.sources.triton import compiler as triton_compiler
from tests.cuda import device_arrays
from tests.cuda.ptx_machine import Machine, parse
from tests.support import missing

HERE = Path(__file__).parent
#: The devices' ordinals. On the first, kernels run in Triton's interpreter; on the others, as PTX.
INTERPRETER, SM_80, SM_90, SM_100 = range(4)
CAPABILITIES = (75, 80, 90, 100)
PRIMARY_CONTEXT = 0x1000
_Hook = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int
)


def package_path(package, pattern):
    """A file or folder inside an installed package, found without importing it."""
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else ()
    found = [path for folder in folders for path in sorted(Path(folder).glob(pattern))]
    return found[-1] if found else missing(f"{package}/{pattern}")


def cuda_headers():
    return package_path("triton", "backends/nvidia/include")


def compile_library(source, library, *flags):
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", HERE / source]
    # TileLang loads stubs of the driver's functions globally, and they would take inner calls.
    command.append("-Wl,-Bsymbolic")
    subprocess.run([*command, "-o", library, f"-I{cuda_headers()}", *flags], check=True)
    return library


class Event(NamedTuple):
    name: str
    context: int
    relaxed_capture: bool
    values: list


class Launch(NamedTuple):
    name: str
    grid: tuple
    threads: int
    shared_bytes: int
    stream: int
    context: int
    parameters: list
    binary: triton_compiler.Binary


class StandIn:
    def __init__(self, path):
        self.path = str(path)
        self.library = ctypes.CDLL(self.path)
        self._hook = _Hook(self._receive)
        devices = (ctypes.c_int * len(CAPABILITIES))(*CAPABILITIES)
        self.library.stand_in_attach(self._hook, devices, len(devices))
        self._compile = triton_compiler.compile_kernel
        self._functions = [None]
        #: Every specialization so far, with its binary.
        self.compiled = []
        self.reset()

    def reset(self):
        self.events, self.launches, self.faults = [], [], []
        #: The result that each named function gives the next time.
        self.failures = {}
        self.runs_kernels = True

    def names(self):
        return [event.name for event in self.events]

    def compile(self, wanted):
        """Stands in for `compile_kernel`, to learn what each cubin is."""
        if wanted.capability == CAPABILITIES[INTERPRETER]:
            token = b"interpret %d\0" % len(self.compiled)
            binary = triton_compiler.Binary(wanted.function.__name__, token, 32, 0)
        else:
            binary = self._compile(wanted)
        self.compiled.append((wanted, binary))
        return binary

    def _receive(self, name, values, count):
        event = Event(name.decode(), values[0], bool(values[1]), values[2:count])
        self.events.append(event)
        try:
            if event.name in self.failures:
                return self.failures.pop(event.name)
            getattr(self, f"_{event.name}", lambda *_: None)(event.context, *event.values)
        except Exception as error:  # ctypes would print it and carry on.
            self.faults.append(error)
            return 719
        return 0

    def _cuModuleGetFunction(self, _context, place, image, name):
        # Reading the whole cubin is safe only once its start, which has its size, has matched.
        found = next(
            (wanted, binary)
            for wanted, binary in reversed(self.compiled)
            if ctypes.string_at(image, min(len(binary.cubin), 12)) == binary.cubin[:12]
            and ctypes.string_at(image, min(len(binary.cubin), 64)) == binary.cubin[:64]
            and ctypes.string_at(image, len(binary.cubin)) == binary.cubin
        )
        assert ctypes.string_at(name).decode() == found[1].name
        ctypes.c_int64.from_address(place).value = len(self._functions)
        self._functions.append(found)

    def _cuMemsetD8Async(self, _context, address, value, size, _stream):
        ctypes.memset(address, value, size)

    def _cuLaunchKernel(self, context, function, x, y, z, threads, shared, stream, parameters):
        wanted, binary = self._functions[function]
        assert wanted.capability == CAPABILITIES[context & 0xFF], "a cubin for another device"
        passed = len(wanted.types) - len(wanted.constants)
        sizes = parse(binary.ptx)[0].values() if binary.ptx else [8] * passed
        places = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))
        read = functools.partial(int.from_bytes, byteorder="little")
        words = [read(ctypes.string_at(places[i], size)) for i, size in enumerate(sizes)]
        shape = (x, y, z), threads, shared
        self.launches.append(Launch(binary.name, *shape, stream, context, words, binary))
        if not self.runs_kernels:
            return
        if binary.ptx:
            Machine(binary.ptx, *shape, words, device_arrays.regions()).run()
        else:
            from tests.cuda.triton_interpreting import interpret

            interpret(wanted, (x, y, z), words)

"""Runs one function of a compiled IREE module on the CPU, over memory that NumPy arrays own."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from ferrule.core.dtypes import DType, dtype
from ferrule.core.errors import Code, DTypeError, Error
from ferrule.core.extras import require

_STATUS: Final = re.compile(rf"(?:([^\s:]+):(\d+): )?\b({'|'.join(Code.__members__)})\b(?:;|$)")
_SLOT: Final = re.compile(
    r"%\w+: (?:tensor<((?:[\d?]+x)*)(\w+|complex<\w+>)>|([^\s,)]+))( \{[^}]*\})?"
)
_MLIR_NAMES: Final = {
    "i1": "bool",
    "index": "int64",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}


class Slot(NamedTuple):
    """An argument or result, as the module declares it."""

    #: MLIR's name of the element or scalar type.
    element: str
    #: None for what is no tensor; a dynamic size is None too.
    shape: tuple[int | None, ...] | None
    #: The result that the module writes into this argument (`iree.abi.output`).
    storage_of: int | None

    @property
    def dtype(self) -> DType:
        name = re.sub(r"^(?:s|(u))?i(?=\d)", r"\1int", _MLIR_NAMES.get(self.element, self.element))
        found = dtype(re.sub(r"^f(\d)E", r"float\1_e", name), default=None)
        if found is None or found.bits < 8:
            raise DTypeError(f"an IREE function cannot take or return {self.element} here")
        return found

    def holds(self, element: DType) -> bool:
        """MLIR's plain integers have no sign, so they hold the unsigned type too."""
        signless = re.fullmatch(r"i\d\d?", self.element) is not None
        return element is self.dtype or (signless and element.name == f"u{self.dtype}")


@contextlib.contextmanager
def _translated(label: str) -> Iterator[None]:
    """IREE's Python bindings keep a status's code only in the exception's text."""
    try:
        yield
    except Exception as cause:
        status = _STATUS.search(str(cause))
        error = Error(f"{label}: {cause}", code=Code[status[3]] if status else Code.UNKNOWN)
        if status and status[1]:
            error.file, error.line = status[1], int(status[2])
        raise error from None


@functools.cache
def _instance() -> Any:
    return require("iree.runtime", extra="iree").VmInstance()


_ENTRIES: Final[weakref.WeakSet[Entry]] = weakref.WeakSet()


@atexit.register
def _release() -> None:
    """Kernels are never freed, and IREE prints a page of warnings about objects left at exit."""
    for entry in list(_ENTRIES):
        entry.close()
    _instance.cache_clear()


def _slots(text: str) -> list[Slot]:
    slots = []
    for sizes, element, other, attributes in _SLOT.findall(text):
        shape = tuple(None if size == "?" else int(size) for size in sizes.split("x")[:-1])
        # A module from StableHLO has signless integers, and notes which were unsigned.
        if element and re.search(rf"iree\.abi\.encoding = tensor<[\d?x]*u{element}>", attributes):
            element = f"u{element}"
        storage = re.search(r"iree\.abi\.output = (\d+)", attributes)
        slots.append(
            Slot(element or other, shape if element else None, int(storage[1]) if storage else None)
        )
    return slots


class Entry:
    """An exported function. Calls take turns, because a context holds the module's state."""

    def __init__(self, content: bytes, name: str) -> None:
        self.name = name
        self._runtime = require("iree.runtime", extra="iree")
        with _translated("cannot load the IREE module"):
            self._module = module = self._runtime.VmModule.copy_buffer(_instance(), content)
            self._start("local-task")
        self._function = module.lookup_function(name.removeprefix(f"{module.name}."))
        if self._function is None:
            names = ", ".join(n for n in module.function_names if not n.startswith("__"))
            raise Error(
                f"the IREE module has no function {name}; it has {names}", code=Code.NOT_FOUND
            )
        self.declaration: str = self._function.reflection.get("iree.abi.declaration", "")
        if not self.declaration.startswith("sync "):
            raise Error(
                f"{name} is not a function of IREE's default, synchronous calling convention",
                code=Code.UNIMPLEMENTED,
            )
        self.arguments, self.results = map(_slots, self.declaration.split(" -> ", 1))

    def _start(self, driver: str) -> None:
        self._lock = threading.Lock()
        self._device = self._runtime.get_device(driver)
        hal = self._runtime.create_hal_module(_instance(), self._device)
        self._context = self._runtime.VmContext(_instance(), [hal, self._module])
        self._process = os.getpid()
        _ENTRIES.add(self)

    def close(self) -> None:
        if self._process == os.getpid():
            with self._lock:
                self._function = self._context = self._device = self._module = None

    def invoke(self, values: Sequence[Any]) -> list[Any]:
        """Takes numbers and aligned, contiguous arrays. A tensor result is its shape and bytes."""
        if self._process != os.getpid():
            # After a fork the device's threads are gone: using or releasing it would wait forever.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._device, self._context)))
            self._start("local-sync")
        inputs = self._runtime.VmVariantList(len(values))
        outputs = self._runtime.VmVariantList(len(self.results))
        with self._lock, _translated(self.name):
            for slot, value in zip(self.arguments, values, strict=True):
                if isinstance(value, np.ndarray):
                    inputs.push_ref(self._share(slot, value))
                elif slot.dtype.mantissa_bits:
                    inputs.push_float(value)
                else:
                    inputs.push_int(value)
            self._context.invoke(self._function, inputs, outputs)
            return [self._result(outputs, index) for index in range(len(self.results))]

    def _share(self, slot: Slot, array: np.ndarray[Any, Any]) -> Any:
        runtime = self._runtime
        # IREE imports writable buffers only, though it writes to few.
        memory = (ctypes.c_char * array.nbytes).from_address(array.ctypes.data)
        buffer = self._device.allocator.import_host_allocation(
            memory,
            memory_type=int(runtime.MemoryType.DEVICE_LOCAL | runtime.MemoryType.HOST_VISIBLE),
            allowed_usage=int(runtime.BufferUsage.DEFAULT | runtime.BufferUsage.MAPPING),
        )
        if slot.shape is None:
            return buffer
        return runtime.HalBufferView(buffer, list(array.shape), slot.dtype.to("iree"))

    def _result(self, outputs: Any, index: int) -> Any:
        if self.results[index].shape is None:
            return outputs.get_variant(index)
        view = outputs.get_as_object(index, self._runtime.HalBufferView)
        size = view.byte_length
        data = view.map().asarray([size], np.dtype(np.uint8)) if size else np.empty(0, np.uint8)
        return tuple(view.shape), data

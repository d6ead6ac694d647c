"""Fits a kernel's arguments to an IREE function, sharing memory where that is safe."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ferrule.core.dtypes import DType
from ferrule.core.errors import Code, DTypeError, Error, ShapeError, SignatureError
from ferrule.core.memory import ALIGNMENT, aligned_bytes
from ferrule.signature.syntax import Array, Scalar, Signature
from ferrule.sources.iree.runtime import Entry, Slot
from ferrule.sources.write_watch import WriteWatch

_Array = np.ndarray[Any, Any]
_MAX_CASES = 256


class IreeCall:
    """Passes a kernel's arguments to the module, and its results to what the kernel writes."""

    def __init__(
        self, entry: Entry, signature: Signature, types: Mapping[str, DType], *, share: bool
    ) -> None:
        self._entry = entry
        self._label = signature.short_name
        self._declared = (*signature.inputs, *signature.outputs)
        self._targets = [self._declared.index(p) for p in signature.results]
        self._input_count = len(signature.inputs)
        plain = sum(slot.storage_of is None for slot in entry.arguments)
        if (plain, len(entry.results)) != (len(signature.inputs), len(self._targets)):
            raise SignatureError(f"{signature} does not fit IREE's {entry.declaration}")
        inputs = iter(range(plain))
        #: For each argument of the module, its place among the kernel's.
        self._sources = [
            next(inputs) if slot.storage_of is None else self._targets[slot.storage_of]
            for slot in entry.arguments
        ]
        slots = (*entry.arguments, *entry.results)
        for slot, index in zip(slots, (*self._sources, *self._targets), strict=True):
            if slot.storage_of is None or slot.shape is not None:
                self._check(slot, self._declared[index], types, is_result=index in self._targets)
        self._share = share
        #: For some shapes and scalars, the inputs that the module was seen to leave alone.
        self._shared: dict[tuple[Any, ...], set[int]] = {}

    def _check(
        self, slot: Slot, declared: Array | Scalar, types: Mapping[str, DType], *, is_result: bool
    ) -> None:
        if isinstance(declared, Scalar):
            fits = not slot.shape and declared.kind in ("int", "bool", "float")
            fits = fits and (declared.kind != "float" or slot.dtype.mantissa_bits > 0)
        else:
            fits = slot.shape is not None or (is_result and not declared.dims)
            element = types[declared.dtype] if isinstance(declared.dtype, str) else declared.dtype
            if fits and not slot.holds(element):
                raise DTypeError(
                    f"{self._label}: dtype of {declared.name} is expected to be {slot.dtype}, "
                    f"but got {element}"
                )
        if not fits or not declared.is_plain:
            raise SignatureError(
                f"{self._label}: `{declared}` does not fit IREE's {self._entry.declaration}"
            )

    def __call__(self, *values: Any) -> None:
        if not any(values[index].size for index in self._targets):
            return
        case = tuple(v.shape if isinstance(v, np.ndarray) else v for v in values)
        # A watch costs more than a copy, so calls that keep changing get copies.
        watching = self._share and len(self._shared) < _MAX_CASES
        shared = self._shared.get(case, None if watching else set())
        passed, watches = [], {}
        for slot, index in zip(self._entry.arguments, self._sources, strict=True):
            value = self._fit(slot, index, values[index])
            if not isinstance(value, np.ndarray):
                passed.append(value)
            elif index in self._targets:
                # Storing one result into a `mut` array must not change another that aliases it.
                passed.append(_aligned(value, copy=index < self._input_count))
            elif shared is None and value.size:
                watches[index] = WriteWatch(value)
                passed.append(watches[index].array)
            else:
                passed.append(_aligned(value, copy=index not in (shared or ())))
        results = self._entry.invoke(passed)
        for slot, index, result in zip(self._entry.results, self._targets, results, strict=True):
            self._store(slot, index, result, values[index])
        if shared is None and all(v.size for v in passed if isinstance(v, np.ndarray)):
            # IREE's compiler may reuse an input's memory, as for a scatter, and does not record it.
            returned = [result[1] for result in results if isinstance(result, tuple)]
            self._shared[case] = {
                index
                for index, watch in watches.items()
                if not watch.written()
                and not any(np.may_share_memory(watch.array, data) for data in returned)
            }

    def _shape(self, slot: Slot, index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape for the module, where a group of any number of axes may be one."""
        declared = self._declared[index]
        if slot.shape is None or not isinstance(declared, Array) or declared.group is None:
            return shape
        if len(slot.shape) != len(declared.dims) + 1:
            return shape
        start = declared.group_at
        end = start + len(shape) - len(declared.dims)
        return (*shape[:start], math.prod(shape[start:end]), *shape[end:])

    def _fit(self, slot: Slot, index: int, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.reshape(self._shape(slot, index, value.shape))
        try:
            # Refuses an integer that IREE would cut short.
            array = np.array(value, slot.dtype.to("numpy"))
        except OverflowError:
            raise Error(
                f"{self._label}: {self._declared[index].name} is {value}, which the module's "
                f"{slot.element} cannot hold",
                code=Code.OUT_OF_RANGE,
            ) from None
        return array.item() if slot.shape is None else array

    def _store(self, slot: Slot, index: int, result: Any, target: _Array) -> None:
        if slot.shape is None:
            target[...] = result
            return
        shape, data = result
        if shape != self._shape(slot, index, target.shape):
            raise ShapeError(
                f"{self._label}: shape of {self._declared[index].name} is expected to be "
                f"{target.shape}, but the IREE module returned {shape}"
            )
        if data.ctypes.data != target.ctypes.data:
            target[...] = data.view(target.dtype).reshape(target.shape)


def _aligned(array: _Array, *, copy: bool) -> _Array:
    if not copy and array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0:
        return array
    aligned = np.ndarray(array.shape, array.dtype, aligned_bytes(array.nbytes))
    aligned[...] = array
    return aligned

"""IREE's names for dtypes and devices."""

from __future__ import annotations

from typing import Any

from ferrule.core.devices import CPU, Device, DeviceNames
from ferrule.core.dtypes import DType, DTypeNames, column, from_number
from ferrule.core.errors import Code, DeviceError


class _DTypes(DTypeNames):
    def of(self, value: Any) -> DType | None:
        is_dtype = type(value).__name__ == "HalElementType"
        return from_number(int(value.value), "iree") if is_dtype else None

    def to(self, element: DType) -> int | None:
        entry = column(element, "iree")
        return int(entry, 0) if entry else None

    spelling = to


class _Devices(DeviceNames):
    system = "iree"

    def of(self, value: Any) -> Device:
        if getattr(value, "_is_mappable", bool)():
            return CPU
        raise DeviceError("IREE does not say where this memory is", code=Code.UNIMPLEMENTED)


DTYPES = _DTypes()
DEVICES = _Devices()

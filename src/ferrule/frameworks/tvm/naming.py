"""TVM FFI's names for dtypes and devices."""

from __future__ import annotations

from typing import Any

from ferrule.core.devices import Device, DeviceNames
from ferrule.core.dtypes import DType, DTypeNames
from ferrule.core.extras import require


class _DTypes(DTypeNames):
    def spelling(self, element: DType) -> str | None:
        return None if "complex" in element.name else element.name

    def to(self, element: DType) -> Any:
        name = self.spelling(element)
        return name and require("tvm_ffi", extra="all").dtype(name)


class _Devices(DeviceNames):
    system = "tvm"

    def to(self, wanted: Device) -> Any:
        pair = super().to(wanted)
        return require("tvm_ffi", extra="all").Device(*pair)


DTYPES = _DTypes()
DEVICES = _Devices()

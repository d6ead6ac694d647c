"""Paddle's names for dtypes and devices. Reading a name does not import it."""

from __future__ import annotations

import sys
from typing import Any, Final

from ferrule.core import devices, dtypes, frameworks
from ferrule.core.devices import CPU, DLPACK_TYPES, Device, DeviceNames
from ferrule.core.dtypes import DType, DTypeNames
from ferrule.core.errors import Code, DeviceError
from ferrule.core.extras import require
from ferrule.core.native import extension

_WORDS: Final = {
    "cpu": "cpu", "cuda": "gpu", "cuda_host": "gpu_pinned", "xpu": "xpu", "ipu": "ipu", "npu": "npu"
}  # fmt: skip
#: The column of the dtype table for each of Paddle's enums.
_COLUMNS: Final = {"dtype": "paddle", "DataType": "paddle", "VarType": "paddle_proto"}


class _DTypes(DTypeNames):
    def of(self, value: Any) -> DType | None:
        column = _COLUMNS.get(type(value).__name__)
        return dtypes.from_number(int(value), column) if column else None

    def spelling(self, element: DType) -> int | None:
        entry = dtypes.column(element, "paddle")
        return int(entry) if entry else None

    def to(self, element: DType) -> Any:
        number = self.spelling(element)
        return None if number is None else require("paddle", extra="paddle").dtype(number)


class _Devices(DeviceNames):
    system = "paddle"

    def words(self) -> dict[str, str]:
        words, paddle = dict(_WORDS), sys.modules.get("paddle")
        if paddle is not None:
            if paddle.is_compiled_with_rocm():
                words["rocm"] = words.pop("cuda")  # The ROCm build calls AMD's GPUs "gpu".
            plugins = paddle.device.get_all_custom_device_type() or ()
            if others := [plugin for plugin in plugins if plugin not in words]:
                words["custom"] = others[0]
        return words

    def type_of(self, word: str) -> str | None:
        return super().type_of("gpu" if word == "cuda" else word)

    def of(self, value: Any) -> Device | None:
        paddle = sys.modules["paddle"]
        if isinstance(value, paddle.pir.Value):
            raise DeviceError("an array that is being traced has no device yet")
        place = value.place if isinstance(value, paddle.Tensor) else value
        if not type(place).__name__.endswith("Place"):
            return None
        if place.is_cpu_place():
            return CPU
        if place.is_custom_place():
            kind = "npu" if place.custom_device_type() == "npu" else "custom"
            return Device(kind, place.custom_device_id())
        return devices.from_name(repr(place).removeprefix("Place(").removesuffix(")"), "paddle")

    def to(self, wanted: Device) -> Any:
        paddle, word = require("paddle", extra="paddle"), self.words().get(wanted.type)
        if word is None or (word == "cpu" and wanted.index):
            raise self.lacking(wanted)
        if word == "cpu":
            return paddle.CPUPlace()
        if word in ("gpu", "gpu_pinned"):
            # CUDAPlace() insists on the hardware, but the place of an empty tensor does not.
            pair = DLPACK_TYPES["cuda" if word == "gpu" else "cuda_host"], wanted.index
            empty = extension.dlpack_lend(None, 64, (1, 8, 1), (0,), (1,), pair, True)
            return frameworks.load("paddle", "compat").place_of_capsule(empty)
        self.require(wanted)
        if word in ("xpu", "ipu"):
            return paddle.XPUPlace(wanted.index) if word == "xpu" else paddle.IPUPlace()
        return paddle.CustomPlace(word, wanted.index)

    def require(self, wanted: Device) -> None:
        """Raises unless Paddle can reach this accelerator."""
        word = self.words().get(wanted.type)
        if word is None:
            raise self.lacking(wanted)
        names = sys.modules["paddle"].device.get_available_device()
        if wanted.index >= sum(name.partition(":")[0] == word for name in names):
            raise DeviceError(f"paddle finds no {wanted} here", code=Code.UNAVAILABLE)

    def current_index(self, kind: str) -> int | None:
        word, _, index = sys.modules["paddle"].device.get_device().partition(":")
        return int(index or 0) if word == self.words().get(kind) else None

    def lacking(self, wanted: Device, reason: str = "") -> DeviceError:
        if wanted.type == "oneapi":
            reason = "that is torch's xpu, Intel's GPU, and Paddle's xpu is Kunlun's"
        return super().lacking(wanted, reason)


DTYPES = _DTypes()
DEVICES = _Devices()

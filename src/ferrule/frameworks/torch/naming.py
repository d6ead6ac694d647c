"""PyTorch's names for dtypes and devices. Reading a name does not import it."""

from __future__ import annotations

import sys
from typing import Any, Final

from ferrule.core import devices, dtypes
from ferrule.core.devices import CPU, Device, DeviceNames
from ferrule.core.dtypes import DType, DTypeNames
from ferrule.core.errors import DeviceError
from ferrule.core.extras import require

_WORDS: Final = {
    "cpu": "cpu", "cuda": "cuda", "rocm": "hip", "oneapi": "xpu", "metal": "mps",
    "opencl": "opencl", "vulkan": "vulkan", "maia": "maia", "ipu": "ipu", "npu": "npu",
    "ext_dev": "privateuseone",
}  # fmt: skip


class _DTypes(DTypeNames):
    def of(self, value: Any) -> DType | None:
        return dtypes.from_name(str(value), None) if type(value).__name__ == "dtype" else None

    def spelling(self, element: DType) -> str | None:
        return {"yes": element.name, "x2": f"{element.name}_x2"}.get(
            dtypes.column(element, "torch")
        )

    def to(self, element: DType) -> Any:
        name = self.spelling(element)
        return name and getattr(require("torch", extra="torch"), name)


class _Devices(DeviceNames):
    system = "torch"

    def words(self) -> dict[str, str]:
        words = dict(_WORDS)
        if "torch" in sys.modules and sys.modules["torch"].version.hip:
            words["rocm"] = words.pop("cuda")  # The ROCm build calls AMD's GPUs "cuda".
        return words

    def of(self, value: Any) -> Device | None:
        torch = sys.modules["torch"]
        place = value.device if isinstance(value, torch.Tensor) else value
        return devices.from_name(str(place), "torch") if isinstance(place, torch.device) else None

    def to(self, wanted: Device) -> Any:
        torch, word = require("torch", extra="torch"), self.words().get(wanted.type)
        # torch keeps an index in a signed byte, and wraps a larger one around.
        if word is None or wanted.index > 127:
            raise self.lacking(wanted)
        try:
            return torch.device("cpu") if wanted == CPU else torch.device(word, wanted.index)
        except RuntimeError:
            raise self.lacking(wanted, "its plug-in is not loaded") from None

    def current_index(self, kind: str) -> int | None:
        module = getattr(sys.modules["torch"], self.words().get(kind, ""), None)
        started = module is not None and getattr(module, "is_initialized", bool)()
        return module.current_device() if module and started else None

    def lacking(self, wanted: Device, reason: str = "") -> DeviceError:
        if wanted.type == "xpu":
            reason = "that is Paddle's Kunlun XPU, and torch's xpu is Intel's GPU, here oneapi"
        return super().lacking(wanted, reason)


DTYPES = _DTypes()
DEVICES = _Devices()

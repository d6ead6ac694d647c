"""Devices, and the backends that run kernels on them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from ferrule.core.errors import DeviceError

#: DLPack's device types. torch's "xpu" is "oneapi" here; "xpu" is Paddle's, other hardware.
DLPACK_TYPES: Final = {
    "cpu": 1, "cuda": 2, "cuda_host": 3, "opencl": 4, "vulkan": 7, "metal": 8, "vpi": 9,
    "rocm": 10, "rocm_host": 11, "ext_dev": 12, "cuda_managed": 13, "oneapi": 14,
    "webgpu": 15, "hexagon": 16, "maia": 17, "trn": 18,
}


@dataclass(frozen=True)
class Device:
    """A kind of hardware and an index."""

    type: str
    index: int = 0

    def __str__(self) -> str:
        return "cpu" if self == CPU else f"{self.type}:{self.index}"


CPU: Final = Device("cpu")


def from_dlpack(number: int, index: int) -> Device:
    for name, known in DLPACK_TYPES.items():
        if known == number:
            return Device(name, index)
    raise DeviceError(f"DLPack device type {number} is unknown")


@dataclass(frozen=True)
class Backend:
    """A family of implementations for one type of device."""

    name: str
    device_type: str
    #: The backend to try when this one has no implementation.
    fallback: str | None = None


#: Within a device type, the preferred backend comes first.
BACKENDS: Final = (
    Backend("onednn", "cpu", fallback="cpu"),
    Backend("cpu", "cpu"),
    Backend("cudnn", "cuda", fallback="cuda"),
    Backend("cuda", "cuda"),
    Backend("rocm", "rocm"),
    Backend("xpu", "xpu"),
    Backend("npu", "npu"),
    Backend("custom", "custom"),
)
_OLD_NAMES: Final = {"mkldnn": "onednn", "gpu": "cuda", "gpudnn": "cudnn"}


def backend(name: str | Backend) -> Backend:
    """The backend of that name, in any letter case."""
    if isinstance(name, Backend):
        return name
    wanted = str(name).lower()
    for known in BACKENDS:
        if known.name == _OLD_NAMES.get(wanted, wanted):
            return known
    raise DeviceError(f"unknown backend {name!r}; there are {', '.join(b.name for b in BACKENDS)}")

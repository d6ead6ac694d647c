"""Devices, and the backends that run kernels on them."""

from __future__ import annotations

import operator
import re
import sys
from dataclasses import dataclass
from typing import Any, ClassVar, Final

from ferrule.core import frameworks
from ferrule.core.errors import Code, DeviceError
from ferrule.core.saving import saved_in

SYSTEMS: Final = ("dlpack", "torch", "jax", "paddle", "tvm")

#: DLPack's device types. torch's "xpu" is "oneapi" here; "xpu" is Paddle's, other hardware.
DLPACK_TYPES: Final = {
    "cpu": 1, "cuda": 2, "cuda_host": 3, "opencl": 4, "vulkan": 7, "metal": 8, "vpi": 9,
    "rocm": 10, "rocm_host": 11, "ext_dev": 12, "cuda_managed": 13, "oneapi": 14,
    "webgpu": 15, "hexagon": 16, "maia": 17, "trn": 18, "tpu": 19, "tpu_host": 20, "ascend": 21,
}  # fmt: skip
_BY_NUMBER: Final = {number: name for name, number in DLPACK_TYPES.items()}
#: DLPack has no number for these.
_OTHER_TYPES: Final = ("xpu", "npu", "ipu", "custom")
_SYNONYMS: Final = {"gpu": "cuda", "hip": "rocm", "mps": "metal"}


@saved_in("ferrule")
@dataclass(frozen=True)
class Device:
    """A kind of hardware and an index. Get one from `ferrule.device`."""

    type: str
    index: int = 0

    def to(self, system: str) -> Any:
        """This device in "torch", "jax", "paddle" or "tvm", or as "dlpack"'s (type, index).

        A device that the system lacks raises DeviceError. JAX's devices, and Paddle's places other
        than CPU and GPU, exist only for hardware that is present; without it the code is
        UNAVAILABLE.
        """
        return _names(_known_system(system)).to(self)

    def __str__(self) -> str:
        return "cpu" if self == CPU else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"ferrule.device({str(self)!r})"


CPU: Final = Device("cpu")


class DeviceNames:
    """DLPack's names for devices. Each framework's `naming` module has a subclass."""

    system: ClassVar[str] = "dlpack"

    def words(self) -> dict[str, str]:
        """The system's own word for each type of device that it has."""
        return {}

    def type_of(self, word: str) -> str | None:
        return next((kind for kind, own in self.words().items() if own.lower() == word), None)

    def of(self, value: Any) -> Device | None:
        """The device of one of the framework's arrays or device objects."""
        return None

    def to(self, wanted: Device) -> Any:
        if wanted.type not in DLPACK_TYPES:
            raise self.lacking(wanted)
        return DLPACK_TYPES[wanted.type], wanted.index

    def current_index(self, kind: str) -> int | None:
        """Asked only if the framework is imported. It must start no driver."""
        return None

    def lacking(self, wanted: Device, reason: str = "") -> DeviceError:
        message = f"{self.system} has no device {wanted}"
        return DeviceError(f"{message}: {reason}" if reason else message, code=Code.UNIMPLEMENTED)


def _names(system: str) -> DeviceNames:
    return DeviceNames() if system == "dlpack" else frameworks.load(system, "naming").DEVICES


def device(value: object, system: str | None = None) -> Device:
    """The device of an array, or the one that a name, a framework's device or a DLPack pair means.

    Types have DLPack's names, such as "vulkan" and "cuda_managed". These go by other names too:

      Type         PyTorch               JAX    Paddle
      cuda (gpu)   cuda                  cuda   gpu
      rocm (hip)   cuda in a ROCm build  rocm   gpu in a ROCm build
      cuda_host                                 gpu_pinned
      oneapi       xpu (Intel's GPU)     sycl
      metal (mps)  mps                   METAL
      xpu                                       XPUPlace (Kunlun's accelerator)
      npu          npu, by its plug-in          CustomPlace
      custom                                    CustomPlace

    A name with no index means the current device of the frameworks that are loaded, or else 0. If
    they disagree, it raises. `system` says whose word a name is, and whose current device counts.
    """
    if system is not None:
        _known_system(system)
    if isinstance(value, Device):
        return value
    if isinstance(value, tuple) and len(value) == 2:
        return from_dlpack(*value)
    cls: type = type(value)
    owner = frameworks.owner_of_array(cls) or frameworks.owner_of_object(cls)
    if isinstance(value, str):  # Some frameworks' own device objects are strings.
        return from_name(str(value), owner or system)
    if owner is not None and owner not in frameworks.having("naming"):
        return CPU
    if found := owner and _names(owner).of(value):
        return found
    if hasattr(value, "dlpack_device_type") and hasattr(value, "index"):
        return from_dlpack(value.dlpack_device_type(), value.index)
    if hasattr(cls, "__dlpack_device__"):
        return from_dlpack(*cls.__dlpack_device__(value))
    raise DeviceError(f"expected an array, a device or its name, but got {cls.__name__}")


def from_dlpack(number: int, index: int | None) -> Device:
    """Paddle gives None as the index of a CPU."""
    name = _BY_NUMBER.get(number) if isinstance(number, int) else None
    if name is None:
        raise DeviceError(f"DLPack device type {number!r} is unknown", code=Code.UNIMPLEMENTED)
    return Device(name, _index(0 if index is None else index))


def from_name(text: str, system: str | None) -> Device:
    parts = re.fullmatch(r"(\w+)(?::([0-9]{1,9}))?", text.strip().lower())
    if parts is None:
        raise DeviceError(f"a device is written like cpu or cuda:1, but got {text!r}")
    word = parts[1]
    kind = (system and _names(system).type_of(word)) or _SYNONYMS.get(word, word)
    if kind not in DLPACK_TYPES and kind not in _OTHER_TYPES:
        known = ", ".join((*DLPACK_TYPES, *_OTHER_TYPES))
        raise DeviceError(
            f"the device type {word} is not supported; there are {known}", code=Code.UNIMPLEMENTED
        )
    return Device(kind, int(parts[2]) if parts[2] else _current_index(kind, system))


@saved_in("ferrule")
@dataclass(frozen=True)
class Backend:
    """A family of implementations for one type of device. Get one from `ferrule.backend`."""

    name: str
    device_type: str
    #: The backend to try when this one has no implementation.
    fallback: str | None = None

    def device(self, index: int | None = None, system: str | None = None) -> Device:
        """Where it runs. With no index, on the current device of `system` or a loaded framework."""
        if system is not None:
            _known_system(system)
        kind = self.device_type
        return Device(kind, _current_index(kind, system) if index is None else _index(index))

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"ferrule.backend({self.name!r})"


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
    """The backend of that name, in any letter case.

    "cpu" and "onednn" (or "mkldnn") run on the CPU, and "cuda" (or "gpu") and "cudnn" (or "gpudnn")
    on CUDA. "rocm", "xpu", "npu" and "custom" run on the device type of their name.
    """
    if isinstance(name, Backend):
        return name
    wanted = str(name).lower()
    for known in BACKENDS:
        if known.name == _OLD_NAMES.get(wanted, wanted):
            return known
    raise DeviceError(f"unknown backend {name!r}; there are {', '.join(b.name for b in BACKENDS)}")


def _known_system(system: str) -> str:
    if system not in SYSTEMS:
        raise DeviceError(f"unknown system {system!r}; devices are known in {', '.join(SYSTEMS)}")
    return system


def _index(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= value < 2**31:
        raise DeviceError(f"a device index is a whole number from 0, but got {value!r}")
    return operator.index(value)


def _current_index(kind: str, system: str | None) -> int:
    """Asks only frameworks that are imported."""
    if kind == "cpu":
        return 0
    found = {}
    for name in frameworks.having("naming"):
        is_asked = system in (None, name) and frameworks.FRAMEWORKS[name].module in sys.modules
        if is_asked and (index := _names(name).current_index(kind)) is not None:
            found[name] = index
    if len(set(found.values())) > 1:
        where = " and ".join(f"{index} in {name}" for name, index in found.items())
        raise DeviceError(f"the current {kind} device is {where}; give an index or system=")
    return next(iter(found.values()), 0)

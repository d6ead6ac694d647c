"""Devices, and the backends that run kernels on them."""

from __future__ import annotations

import operator
import re
import sys
from dataclasses import dataclass
from typing import Any, Final

from ferrule.core.adapters import adapter_of_class
from ferrule.core.errors import Code, DeviceError
from ferrule.core.extras import require

SYSTEMS: Final = ("dlpack", "torch", "jax", "paddle", "tvm")

#: DLPack's device types. torch's "xpu" is "oneapi" here; "xpu" is Paddle's, other hardware.
DLPACK_TYPES: Final = {
    "cpu": 1, "cuda": 2, "cuda_host": 3, "opencl": 4, "vulkan": 7, "metal": 8, "vpi": 9,
    "rocm": 10, "rocm_host": 11, "ext_dev": 12, "cuda_managed": 13, "oneapi": 14,
    "webgpu": 15, "hexagon": 16, "maia": 17, "trn": 18, "tpu": 19, "tpu_host": 20, "ascend": 21,
}  # fmt: skip
_BY_NUMBER: Final = {number: name for name, number in DLPACK_TYPES.items()}
#: Paddle has these, and DLPack has no number for them.
_PADDLE_TYPES: Final = ("xpu", "npu", "ipu", "custom")
_SYNONYMS: Final = {"gpu": "cuda", "hip": "rocm", "mps": "metal"}

#: Each framework's words for the types that it has. Its ROCm build is the exception: `_gpu_type`.
_WORDS: Final = {
    "torch": {
        "cpu": "cpu", "cuda": "cuda", "rocm": "hip", "oneapi": "xpu", "metal": "mps",
        "opencl": "opencl", "vulkan": "vulkan", "maia": "maia", "ipu": "ipu", "npu": "npu",
        "ext_dev": "privateuseone",
    },
    "paddle": {
        "cpu": "cpu", "cuda": "gpu", "cuda_host": "gpu_pinned", "xpu": "xpu", "ipu": "ipu",
        "npu": "npu",
    },
    "jax": {"cpu": "cpu", "cuda": "cuda", "rocm": "rocm", "metal": "METAL", "oneapi": "sycl"},
}  # fmt: skip


@dataclass(frozen=True)
class Device:
    """A kind of hardware and an index. Get one from `ferrule.device`."""

    type: str
    index: int = 0

    def to(self, system: str) -> Any:
        """This device in `system`: its device object or place, or DLPack's (type, index)."""
        if _known_system(system) == "jax":
            return _jax_device(self)
        if system == "paddle":
            return _paddle_place(self)
        if system == "torch":
            return _torch_device(self)
        if self.type not in DLPACK_TYPES:
            raise _lacking(system, self)
        pair = DLPACK_TYPES[self.type], self.index
        return pair if system == "dlpack" else require("tvm_ffi", extra="all").Device(*pair)

    def __str__(self) -> str:
        return "cpu" if self == CPU else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"ferrule.device({str(self)!r})"


CPU: Final = Device("cpu")


def device(value: Any, system: str | None = None) -> Device:
    """The device of an array, or the one that a name, a framework's device or a DLPack pair means.

    `system` says whose word a name is, and whose current device a name with no index means.
    """
    if system is not None:
        _known_system(system)
    if isinstance(value, Device):
        return value
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if isinstance(value, str):
        # Paddle's own device objects are strings.
        return _from_name(str(value), "paddle" if package == "paddle" else system)
    if isinstance(value, tuple) and len(value) == 2:
        return from_dlpack(*value)
    if package == "torch" and kind.__name__ == "device":
        return _from_name(str(value), "torch")
    if package == "paddle" and kind.__name__.endswith("Place"):
        return _from_place(value)
    if package in ("jax", "jaxlib") and kind.__name__ == "Device":
        word = _jax_gpu_type(value) if value.platform == "gpu" else value.platform
        return _from_name(f"{word}:{value.client.local_devices().index(value)}", "jax")
    if hasattr(kind, "dlpack_device_type"):
        return from_dlpack(value.dlpack_device_type(), value.index)
    return _of_array(value)


def from_dlpack(number: int, index: int | None) -> Device:
    """Paddle gives None as the index of a CPU."""
    name = _BY_NUMBER.get(number) if isinstance(number, int) else None
    if name is None:
        raise DeviceError(f"DLPack device type {number!r} is unknown", code=Code.UNIMPLEMENTED)
    return Device(name, _index(0 if index is None else index))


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
    """The backend of that name, in any letter case."""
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


def _lacking(system: str, wanted: Device, reason: str = "") -> DeviceError:
    if wanted.type == "xpu" and system == "torch":
        reason = "that is Paddle's Kunlun XPU, and torch's xpu is Intel's GPU, here oneapi"
    elif wanted.type == "oneapi" and system == "paddle":
        reason = "that is torch's xpu, Intel's GPU, and Paddle's xpu is Kunlun's"
    message = f"{system} has no device {wanted}{': ' * bool(reason)}{reason}"
    return DeviceError(message, code=Code.UNIMPLEMENTED)


def _gpu_type(system: str) -> str:
    """The ROCm builds of torch and Paddle call AMD's GPUs what other builds call NVIDIA's."""
    module = sys.modules.get(system)
    if module is None:
        return "cuda"
    rocm = module.version.hip if system == "torch" else module.is_compiled_with_rocm()
    return "rocm" if rocm else "cuda"


def _words(system: str) -> dict[str, str]:
    words = dict(_WORDS[system])
    if system != "jax":
        words[_gpu_type(system)] = words.pop("cuda")
    if system == "paddle" and system in sys.modules:
        plugins = sys.modules[system].device.get_all_custom_device_type() or ()
        if other := [plugin for plugin in plugins if plugin not in words]:
            words["custom"] = other[0]
    return words


def _from_name(text: str, system: str | None) -> Device:
    parts = re.fullmatch(r"(\w+)(?::([0-9]{1,9}))?", text.strip().lower())
    if parts is None:
        raise DeviceError(f"a device is written like cpu or cuda:1, but got {text!r}")
    word, kind = parts[1], None
    if system in _WORDS:
        word = "gpu" if (system, word) == ("paddle", "cuda") else word
        kind = next((k for k, own in _words(system).items() if own.lower() == word), None)
    kind = kind or _SYNONYMS.get(word, word)
    if kind not in DLPACK_TYPES and kind not in _PADDLE_TYPES:
        known = ", ".join((*DLPACK_TYPES, *_PADDLE_TYPES))
        raise DeviceError(
            f"the device type {word} is not supported; there are {known}", code=Code.UNIMPLEMENTED
        )
    return Device(kind, int(parts[2]) if parts[2] else _current_index(kind, system))


def _of_array(array: Any) -> Device:
    adapter = adapter_of_class(type(array))
    if adapter is None:
        if hasattr(type(array), "__dlpack_device__"):
            return from_dlpack(*array.__dlpack_device__())
        if any(base.__module__.startswith("iree.runtime") for base in type(array).__mro__):
            if getattr(array, "_is_mappable", bool)():
                return CPU
            raise DeviceError("IREE does not say where this memory is", code=Code.UNIMPLEMENTED)
        raise DeviceError(
            f"expected an array, a device or its name, but got {type(array).__name__}"
        )
    if adapter.name in ("numpy", "raw"):
        return CPU
    if adapter.name == "torch":
        return device(array.device)
    # A tracer has no device, and asking for one raises an AttributeError or a RuntimeError.
    if adapter.name == "paddle" and type(array).__name__ != "Value":
        return _from_place(array.place)
    if adapter.name == "paddle" or isinstance(array, sys.modules["jax"].core.Tracer):
        raise DeviceError("an array that is being traced has no device yet")
    if len(array.devices()) > 1:
        raise DeviceError(f"the array lies on {len(array.devices())} devices, not on one")
    return device(*array.devices())


def _current_index(kind: str, system: str | None) -> int:
    """Asks only frameworks that are loaded, and starts no driver."""
    if kind == "cpu":
        return 0
    found = {}
    for name, ask in (("torch", _torch_index), ("paddle", _paddle_index), ("jax", _jax_index)):
        if system in (None, name) and name in sys.modules and (index := ask(kind)) is not None:
            found[name] = index
    if len(set(found.values())) > 1:
        where = " and ".join(f"{index} in {name}" for name, index in found.items())
        raise DeviceError(f"the current {kind} device is {where}; give an index or system=")
    return next(iter(found.values()), 0)


def _torch_index(kind: str) -> int | None:
    module = getattr(sys.modules["torch"], _words("torch").get(kind, ""), None)
    started = module is not None and getattr(module, "is_initialized", bool)()
    return module.current_device() if module and started else None


def _paddle_index(kind: str) -> int | None:
    word, _, index = sys.modules["paddle"].device.get_device().partition(":")
    return int(index or 0) if word == _words("paddle").get(kind) else None


def _jax_index(kind: str) -> int | None:
    chosen = sys.modules["jax"].config.jax_default_device
    if chosen is None or isinstance(chosen, str) or chosen.platform == "tpu":
        return None
    return found.index if (found := device(chosen)).type == kind else None


def _torch_device(wanted: Device) -> Any:
    torch = require("torch", extra="torch")
    word = _words("torch").get(wanted.type)
    # torch keeps an index in a signed byte, and wraps a larger one around.
    if word is None or wanted.index > 127:
        raise _lacking("torch", wanted)
    try:
        return torch.device("cpu") if wanted == CPU else torch.device(word, wanted.index)
    except RuntimeError:
        raise _lacking("torch", wanted, "its plug-in is not loaded") from None


def _jax_devices(platform: str) -> list[Any]:
    return require("jax", extra="jax").local_devices(backend=platform)  # type: ignore[no-any-return]


def _jax_gpu_type(value: Any) -> str:
    return "rocm" if "rocm" in value.client.platform_version.lower() else "cuda"


def _jax_device(wanted: Device) -> Any:
    require("jax", extra="jax")
    if wanted.type not in _WORDS["jax"]:
        raise _lacking("jax", wanted)
    try:
        return _jax_devices(_WORDS["jax"][wanted.type])[wanted.index]
    except (RuntimeError, IndexError):
        raise DeviceError(f"jax finds no {wanted} here", code=Code.UNAVAILABLE) from None


def _from_place(place: Any) -> Device:
    if place.is_cpu_place():
        return CPU
    if place.is_custom_place():
        kind = "npu" if place.custom_device_type() == "npu" else "custom"
        return Device(kind, place.custom_device_id())
    return _from_name(repr(place).removeprefix("Place(").removesuffix(")"), "paddle")


def _paddle_place(wanted: Device) -> Any:
    paddle = require("paddle", extra="paddle")
    word = _words("paddle").get(wanted.type)
    if word is None or (word == "cpu" and wanted.index):
        raise _lacking("paddle", wanted)
    if word == "cpu":
        return paddle.CPUPlace()
    if word in ("gpu", "gpu_pinned"):
        # CUDAPlace() insists on the hardware, but the place of an empty tensor does not.
        from ferrule.core.native import extension

        pair = DLPACK_TYPES["cuda" if word == "gpu" else "cuda_host"], wanted.index
        empty = extension.dlpack_lend(None, 64, (1, 8, 1), (0,), (1,), pair, True)
        return paddle.base.core.from_dlpack(empty)._place()
    require_in_paddle(wanted)
    if word in ("xpu", "ipu"):
        return paddle.XPUPlace(wanted.index) if word == "xpu" else paddle.IPUPlace()
    return paddle.CustomPlace(word, wanted.index)


def require_in_paddle(wanted: Device) -> None:
    """Raises unless Paddle can reach this accelerator."""
    word = _words("paddle").get(wanted.type)
    if word is None:
        raise _lacking("paddle", wanted)
    names = sys.modules["paddle"].device.get_available_device()
    if wanted.index >= sum(name.partition(":")[0] == word for name in names):
        raise DeviceError(f"paddle finds no {wanted} here", code=Code.UNAVAILABLE)

"""JAX's names for dtypes and devices. Reading a name does not import it."""

from __future__ import annotations

import sys
from typing import Any, Final

from ferrule.core import devices, dtypes
from ferrule.core.devices import Device, DeviceNames
from ferrule.core.dtypes import DType, DTypeNames
from ferrule.core.errors import Code, DeviceError
from ferrule.core.extras import require

_WORDS: Final = {"cpu": "cpu", "cuda": "cuda", "rocm": "rocm", "metal": "METAL", "oneapi": "sycl"}


class _DTypes(DTypeNames):
    def of(self, value: Any) -> DType | None:
        """`jax.numpy.float32` and its kin are classes that hold NumPy's dtype."""
        is_scalar_type = isinstance(value, type) and hasattr(value, "dtype")
        return dtypes.dtype(value.dtype, default=None) if is_scalar_type else None

    def spelling(self, element: DType) -> str | None:
        return None if element.name == "complex32" else element.name

    def to(self, element: DType) -> Any:
        return self.spelling(element) and element.to("numpy", default=None)


class _Devices(DeviceNames):
    system = "jax"

    def words(self) -> dict[str, str]:
        return _WORDS

    def of(self, value: Any) -> Device | None:
        jax = sys.modules["jax"]
        if isinstance(value, jax.core.Tracer):
            raise DeviceError("an array that is being traced has no device yet")
        if isinstance(value, jax.Array):
            if len(value.devices()) > 1:
                raise DeviceError(f"the array lies on {len(value.devices())} devices, not on one")
            (value,) = value.devices()
        if type(value).__name__ != "Device":
            return None
        word = value.platform
        if word == "gpu":
            word = "rocm" if "rocm" in value.client.platform_version.lower() else "cuda"
        return devices.from_name(f"{word}:{value.client.local_devices().index(value)}", "jax")

    def to(self, wanted: Device) -> Any:
        jax = require("jax", extra="jax")
        if wanted.type not in _WORDS:
            raise self.lacking(wanted)
        try:
            return jax.local_devices(backend=_WORDS[wanted.type])[wanted.index]
        except (RuntimeError, IndexError):
            raise DeviceError(f"jax finds no {wanted} here", code=Code.UNAVAILABLE) from None

    def current_index(self, kind: str) -> int | None:
        chosen = sys.modules["jax"].config.jax_default_device
        if chosen is None or isinstance(chosen, str) or chosen.platform == "tpu":
            return None
        return found.index if (found := devices.device(chosen)).type == kind else None


DTYPES = _DTypes()
DEVICES = _Devices()

"""Ferrule: one kernel, every framework, down to four bits."""

from ferrule.core.errors import (
    CheckpointError,
    Code,
    DeviceError,
    DTypeError,
    Error,
    ShapeError,
    SignatureError,
)

__all__ = [
    "CheckpointError",
    "Code",
    "DTypeError",
    "DeviceError",
    "Error",
    "ShapeError",
    "SignatureError",
]

"""Ferrule: one kernel, every framework, down to four bits."""

import importlib as _importlib
import typing as _typing

from ferrule.core.devices import Backend, Device, backend, device
from ferrule.core.dtypes import DType, dtype
from ferrule.core.errors import (
    CheckpointError,
    Code,
    DeviceError,
    DTypeError,
    Error,
    ShapeError,
    SignatureError,
)
from ferrule.kernels.kernel import Kernel
from ferrule.kernels.registry import kernel, kernel_name, lookup, op_names

if _typing.TYPE_CHECKING:
    from ferrule import checkpoint, cuda, distributed, recipes, testing
    from ferrule.cuda.errors import CudaError, NcclError
    from ferrule.frameworks.exchange import to
    from ferrule.kernels.cpp import cpp
    from ferrule.kernels.iree import iree
    from ferrule.kernels.library import load
    from ferrule.kernels.tilelang import tilelang
    from ferrule.kernels.triton import triton
    from ferrule.quant.form import Layout, scale_shape
    from ferrule.quant.linear import linear
    from ferrule.quant.quantized import Quantized, dequantize
    from ferrule.quant.quantizing import amax, fake_quantize, quantize

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "CheckpointError",
    "Code",
    "CudaError",
    "DType",
    "DTypeError",
    "Device",
    "DeviceError",
    "Error",
    "Kernel",
    "Layout",
    "NcclError",
    "Quantized",
    "ShapeError",
    "SignatureError",
    "amax",
    "backend",
    "checkpoint",
    "cpp",
    "cuda",
    "dequantize",
    "device",
    "distributed",
    "dtype",
    "fake_quantize",
    "iree",
    "kernel",
    "kernel_name",
    "linear",
    "load",
    "lookup",
    "op_names",
    "quantize",
    "recipes",
    "scale_shape",
    "testing",
    "tilelang",
    "to",
    "triton",
]

#: Public names that are imported on first use, and their modules. A submodule names itself.
_LAZY: dict[str, str] = {
    "linear": "ferrule.quant.linear",
    "Layout": "ferrule.quant.form",
    "scale_shape": "ferrule.quant.form",
    "Quantized": "ferrule.quant.quantized",
    "dequantize": "ferrule.quant.quantized",
    "amax": "ferrule.quant.quantizing",
    "fake_quantize": "ferrule.quant.quantizing",
    "quantize": "ferrule.quant.quantizing",
    "checkpoint": "ferrule.checkpoint",
    "recipes": "ferrule.recipes",
    "cuda": "ferrule.cuda",
    "distributed": "ferrule.distributed",
    "CudaError": "ferrule.cuda.errors",
    "NcclError": "ferrule.cuda.errors",
    "triton": "ferrule.kernels.triton",
    "testing": "ferrule.testing",
    "iree": "ferrule.kernels.iree",
    "tilelang": "ferrule.kernels.tilelang",
    "cpp": "ferrule.kernels.cpp",
    "load": "ferrule.kernels.library",
    "to": "ferrule.frameworks.exchange",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
    module = _importlib.import_module(_LAZY[name])
    value = globals()[name] = module if _LAZY[name] == f"ferrule.{name}" else getattr(module, name)
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})

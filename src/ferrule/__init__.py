"""Ferrule: one kernel, every framework, down to four bits."""

import importlib as _importlib
import typing as _typing

from ferrule.core import saving as _saving
from ferrule.core import version as _version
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
    from ferrule import checkpoint, cuda, distributed, nn, recipes, testing
    from ferrule.cuda.errors import CudaError, NcclError
    from ferrule.frameworks.exchange import to
    from ferrule.models.api import from_pretrained, save_pretrained
    from ferrule.quant.ops.amax import amax
    from ferrule.quant.ops.linear import grouped_linear, linear
    from ferrule.quant.ops.quantize import fake_quantize, quantize
    from ferrule.quant.quantized import Quantized, dequantize
    from ferrule.quant.spec import scale_shape
    from ferrule.quant.storage import Layout
    from ferrule.sources.cpp.function import cpp
    from ferrule.sources.iree.function import iree
    from ferrule.sources.library.loading import load
    from ferrule.sources.tilelang.program import tilelang
    from ferrule.sources.triton.implementation import triton

__version__ = _version.VERSION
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
    "from_pretrained",
    "grouped_linear",
    "iree",
    "kernel",
    "kernel_name",
    "linear",
    "load",
    "lookup",
    "nn",
    "op_names",
    "quantize",
    "recipes",
    "save_pretrained",
    "scale_shape",
    "testing",
    "tilelang",
    "to",
    "triton",
]

#: Public names that are imported on first use, and their modules. A submodule names itself.
_LAZY: dict[str, str] = {
    "linear": "ferrule.quant.ops.linear",
    "grouped_linear": "ferrule.quant.ops.linear",
    "Layout": "ferrule.quant.storage",
    "scale_shape": "ferrule.quant.spec",
    "Quantized": "ferrule.quant.quantized",
    "dequantize": "ferrule.quant.quantized",
    "amax": "ferrule.quant.ops.amax",
    "fake_quantize": "ferrule.quant.ops.quantize",
    "quantize": "ferrule.quant.ops.quantize",
    "checkpoint": "ferrule.checkpoint",
    "recipes": "ferrule.recipes",
    "nn": "ferrule.nn",
    "cuda": "ferrule.cuda",
    "distributed": "ferrule.distributed",
    "CudaError": "ferrule.cuda.errors",
    "NcclError": "ferrule.cuda.errors",
    "triton": "ferrule.sources.triton.implementation",
    "testing": "ferrule.testing",
    "iree": "ferrule.sources.iree.function",
    "tilelang": "ferrule.sources.tilelang.program",
    "cpp": "ferrule.sources.cpp.function",
    "load": "ferrule.sources.library.loading",
    "to": "ferrule.frameworks.exchange",
    "from_pretrained": "ferrule.models.api",
    "save_pretrained": "ferrule.models.api",
}

_saving.answer_for(__name__, "quant.form", "quant.linear", "quant.quantizing")
_saving.answer_for(__name__, "kernels.cpp", "kernels.iree", "kernels.library")
_saving.answer_for(__name__, "kernels.tilelang", "kernels.triton")


def _import_lazily(name: str) -> _typing.Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
    module = _importlib.import_module(_LAZY[name])
    value = globals()[name] = module if _LAZY[name] == f"ferrule.{name}" else getattr(module, name)
    return value


# Hidden from type checkers, which would otherwise accept any misspelt name.
if not _typing.TYPE_CHECKING:
    __getattr__ = _import_lazily


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})

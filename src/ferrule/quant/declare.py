"""Declares each variant as an ordinary kernel, the first time that it is needed."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ferrule.core.forking import fork_safe_lock
from ferrule.kernels.registry import kernel
from ferrule.quant.variants import Measure, Variant

if TYPE_CHECKING:
    from ferrule.core.dtypes import DType
    from ferrule.core.signature import Signature
    from ferrule.kernels.kernel import Kernel

_kernels: dict[Variant, Kernel] = {}
_lock = fork_safe_lock()


@dataclass(frozen=True)
class _Lazy:
    """Leaves a back end unloaded until an array arrives on its device."""

    module: str
    variant: Variant

    def specialize(self, signature: Signature, types: Mapping[str, DType], device: Any) -> Any:
        backend = importlib.import_module(self.module)
        return backend.implementation(self.variant, signature, types, device)


def kernel_for(variant: Variant) -> Kernel:
    with _lock:
        if variant not in _kernels:
            declared = kernel(variant.signature())
            declared._operation.gradient_advice = (
                "use ferrule.fake_quantize for a straight-through gradient, or stop the gradient"
            )
            declared.implement(_Lazy("ferrule.quant.cpu", variant), backend="cpu")
            if not isinstance(variant, Measure):
                declared.implement(_Lazy("ferrule.quant.gpu", variant), backend="cuda")
            _kernels[variant] = declared
        return _kernels[variant]

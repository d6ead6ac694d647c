"""From a tensor's maximum to the scale that the whole tensor shares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ferrule.core import cpu
from ferrule.core.dtypes import DType
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant import arrays
from ferrule.quant.formats import Format, Rule
from ferrule.quant.ops.operation import Operation, kernel_name


@dataclass(frozen=True)
class TensorScale(Operation):
    """Current's m and 1 / m, or NVFP4's G and 1 / G."""

    format: Format
    rule: Rule
    name = "tensor_scale"

    def signature(self) -> str:
        return (
            f"{kernel_name('tensor_scale', self.format, self.rule)}(amax: float32[1])"
            " -> (multiplier: float32[1], scale: float32[1])"
        )

    def cpu_options(self, types: Mapping[str, DType]) -> cpu.Options:
        return {"format": self.format, "rule": self.rule}


def tensor_scale(format: Format, rule: Rule, amax: float | Tensor) -> tuple[Tensor, Tensor]:
    like = np.empty(0) if isinstance(amax, (int, float)) else amax
    adapter = adapter_for(like, "tensor_scale: amax")
    return adapter.untraced(_tensor_scale, (format, rule), (like, amax))


def _tensor_scale(
    format: Format, rule: Rule, like: Tensor, amax: float | Tensor
) -> tuple[Tensor, Tensor]:
    kernel = TensorScale(format, rule).kernel()
    multiplier, scale = kernel(arrays.one_float(like, amax, "tensor_scale: amax"))
    return multiplier, scale

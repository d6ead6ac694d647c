"""GPTQ's inner loop: a block's scale and codes, chosen together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from ferrule.core import cpu
from ferrule.core.dtypes import DType
from ferrule.quant.ops.operation import Operation

LARGEST_BLOCK: Final = 32


@dataclass(frozen=True)
class RoundWithFeedback(Operation):
    """Rounds a block of b columns in each of m rows of a weight. `w` is transposed.

    The loss of a row is `|factor @ (w - values * scale)|²`, and `factor` is lower triangular. Under
    each of the c scales, value j is the `element` that makes term j the least, given those before
    it. The scale with the least loss is chosen, and the first of equal ones.
    """

    element: DType
    name = "round_with_feedback"
    has_gpu_kernel = False

    def signature(self) -> str:
        return (
            f"ferrule::round_with_feedback_{self.element.name.partition('_')[2]}"
            "(w: float32[b, m], factor: float32[b, b], scales: float32[c, m])"
            " -> (values: float32[b, m], losses: float32[m], choices: int32[m])"
        )

    def cpu_options(self, types: Mapping[str, DType]) -> cpu.Options:
        return vars(self)

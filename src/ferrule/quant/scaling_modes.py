"""Transformer Engine's numbers for its scaling modes."""

from __future__ import annotations

from typing import Final

from ferrule.core.tracing import constant
from ferrule.quant.formats import E8M0, PER_TENSOR, Block, Format

_NONE: Final = (None, 100)  # NVTE_INVALID_SCALING
#: `JAXX_Scaling_Mode` and `NVTEScalingMode`, by a recipe's kind and block.
SCALING_MODES: Final[dict[tuple[str, Block], tuple[int | None, int]]] = {
    ("cast", PER_TENSOR): (0, 0),
    ("delayed", PER_TENSOR): (1, 0),
    ("mx", (1, 32)): (2, 1),
    ("current", PER_TENSOR): (3, 0),
    ("nvfp4", (1, 16)): (4, 4),
    ("nvfp4", (16, 16)): (5, 4),
    ("blockwise", (1, 128)): (None, 2),
    ("blockwise", (128, 128)): (None, 3),
}


def scaling_modes_of(kind: str, format: Format) -> tuple[int | None, int]:
    if format.scale is E8M0 and format.element.bits < 8:
        return _NONE
    return SCALING_MODES.get((kind, constant(format.block)), _NONE)

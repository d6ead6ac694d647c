"""Transformer Engine's numbers for its scaling modes."""

from __future__ import annotations

from typing import Final

from ferrule.quant.scheme import E4M3, E5M2, WHOLE, Scheme

_NONE: Final = (None, 100)  # NVTE_INVALID_SCALING

#: `JAXX_Scaling_Mode` and `NVTEScalingMode`, by kind and block.
MODES: Final[dict[tuple[str, tuple[int, int]], tuple[int | None, int]]] = {
    ("cast", (WHOLE, WHOLE)): (0, 0),
    ("delayed", (WHOLE, WHOLE)): (1, 0),
    ("mx", (1, 32)): (2, 1),
    ("current", (WHOLE, WHOLE)): (3, 0),
    ("nvfp4", (1, 16)): (4, 4),
    ("nvfp4", (16, 16)): (5, 4),
    ("blockwise", (1, 128)): (None, 2),
    ("blockwise", (128, 128)): (None, 3),
}


def modes_of(scheme: Scheme) -> tuple[int | None, int]:
    if scheme.kind == "mx" and scheme.element not in (E4M3, E5M2):
        return _NONE
    return MODES.get((scheme.kind, scheme.block), _NONE)

"""The same block scales in another layout."""

from __future__ import annotations

from collections.abc import Mapping

import triton
import triton.language as tl

from ferrule.core.dtypes import DType
from ferrule.quant.ops.relayout import Relayout
from ferrule.quant.triton import launches, tiles
from ferrule.quant.triton.constants import tile_storage
from ferrule.sources.triton.implementation import TritonImplementation


@triton.jit(do_not_specialize=["m", "n", "across"])
def relayout_scales(
    scale: tl.tensor,
    result: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    TILE: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    row, column = tiles.cells(across, TILE)
    source, used, _ = tiles.scale_places(row, column, m, n, SOURCE)
    target, _, stored = tiles.scale_places(row, column, m, n, TARGET)
    tl.store(result + target, tl.load(scale + source, used, 0), stored)


def implementation(operation: Relayout, types: Mapping[str, DType]) -> TritonImplementation:
    source, target = (tile_storage(s, launches.CELLS) for s in (operation.source, operation.target))
    launch = launches.over_cells(relayout_scales, target, SOURCE=source, TARGET=target)
    return TritonImplementation([launch])

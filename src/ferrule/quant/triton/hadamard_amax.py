"""The largest magnitude of a matrix, and that of its random Hadamard transform."""

from __future__ import annotations

from collections.abc import Mapping

import triton
import triton.language as tl

from ferrule.core.dtypes import DType
from ferrule.quant.ops.hadamard_amax import SIGNS, HadamardAmax
from ferrule.quant.triton import hadamard, launches, tiles
from ferrule.quant.triton.amax import raise_amax
from ferrule.quant.triton.constants import Tile
from ferrule.sources.triton.implementation import TritonImplementation

# A thread holds all the rows that a transform mixes.
_TILE = Tile(128, 128, depth=len(SIGNS))


@triton.jit(do_not_specialize=["across"])
def hadamard_amax(
    x: tl.tensor,
    amax: tl.tensor,
    transformed: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """`amax` and `transformed` start as zero."""
    top, left = tiles.corner(across, TILE)
    values = tiles.load(x, top, left, m, n, TILE)
    raise_amax(amax, values)
    # Rounding keeps the order, so only the maximum needs it.
    largest = tl.max(tl.abs(hadamard.transform(values, TILE)), keep_dims=True)
    raise_amax(transformed, largest.to(x.dtype.element_ty).to(tl.float32))


def implementation(operation: HadamardAmax, types: Mapping[str, DType]) -> TritonImplementation:
    launch = launches.tiled(hadamard_amax, _TILE, "m", "n")
    return TritonImplementation([launch], zero=["amax", "transformed"])

"""The random Hadamard transform of a tile, in the order of summation that the CPU has."""

from __future__ import annotations

import triton
import triton.language as tl

from ferrule.quant.ops.hadamard_amax import SIGNS
from ferrule.quant.triton import tiles
from ferrule.quant.triton.elements import as_bits, as_float

_RUN = tl.constexpr(len(SIGNS))
#: Bit i says whether row i of a run changes its sign.
_NEGATED = tl.constexpr(sum(1 << row for row, sign in enumerate(SIGNS) if sign < 0))


@triton.jit
def _butterflies(values: tl.tensor, APART: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """(a + b, a - b) for the pairs of rows that are APART."""
    THREADS: tl.constexpr = TILE.rows // TILE.depth
    # The distance between their positions in the tile.
    STEP: tl.constexpr = APART * THREADS if TILE.depth > APART else APART // TILE.depth
    pairs = tl.reshape(values, (TILE.rows // (2 * STEP), 2, STEP, TILE.columns))
    # The other value may be another thread's. An exact sum of integers fetches it with a shuffle,
    # where `tl.split` would send the tile through shared memory. Within a thread it costs nothing.
    bits = as_bits(pairs)
    other = as_float(tl.sum(bits, 1, keep_dims=True) - bits)
    signed = as_float(bits ^ (tl.arange(0, 2)[None, :, None, None] << 31))
    return tl.reshape(other + signed, (TILE.rows, TILE.columns))


@triton.jit
def transform(values: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """In float32, and not yet rounded to the input's type."""
    negated = (_NEGATED >> (tiles.row_numbers(TILE) % _RUN)) & 1
    values *= tl.where(negated == 1, -0.25, 0.25)[:, None]
    for stage in tl.static_range(4):
        values = _butterflies(values, 1 << stage, TILE)
    return values

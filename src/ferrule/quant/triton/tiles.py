"""Where a tile's elements, codes and scales lie, and reductions over its blocks."""

from __future__ import annotations

import triton
import triton.language as tl

from ferrule.quant.formats import WHOLE
from ferrule.quant.triton import constants
from ferrule.quant.triton.elements import larger

_WHOLE = tl.constexpr(WHOLE)
_VECTOR = tl.constexpr(constants.VECTOR)


@triton.jit
def corner(across: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """This program's first row and column. The grid is flat, as its other axes end at 65535."""
    program = tl.program_id(0).to(tl.uint32)
    row, column = program // across.to(tl.uint32), program % across.to(tl.uint32)
    return row.to(tl.int64) * TILE.rows, column.to(tl.int64) * TILE.columns


@triton.jit
def cells(across: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """This program's rows and columns, where the tile lies over a grid of scales."""
    top, left = corner(across, TILE)
    return top + tl.arange(0, TILE.rows)[:, None], left + tl.arange(0, TILE.columns)[None, :]


@triton.jit
def row_numbers(TILE: tl.constexpr) -> tl.tensor:
    """The row that each position of the tile holds."""
    THREADS: tl.constexpr = TILE.rows // TILE.depth
    position = tl.arange(0, TILE.rows)
    return position % THREADS * TILE.depth + position // THREADS


@triton.jit
def indices(top: tl.tensor, left: tl.tensor, n: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Each element's row-major index, modulo 2^32."""
    within = row_numbers(TILE)[:, None] * n.to(tl.int32) + tl.arange(0, TILE.columns)[None, :]
    return (top * n + left).to(tl.int32) + within


@triton.jit
def places(
    top: tl.tensor,
    left: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    TILE: tl.constexpr,
    PACK: tl.constexpr,
) -> tl.tuple:
    """Offsets and mask of the tile in an (m, n) array with PACK elements to the unit."""
    # Bytes would otherwise go sixteen to a thread, and so would the input, at half the depth.
    RUN: tl.constexpr = _VECTOR // PACK if TILE.depth > 1 else 0
    return _span(top, left, m, n, row_numbers(TILE), tl.arange(0, TILE.columns // PACK), PACK, RUN)


@triton.jit
def load(
    x: tl.tensor, top: tl.tensor, left: tl.tensor, m: tl.tensor, n: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The tile in float32, with zeros beyond the edges."""
    if TILE.paired:
        position = tl.arange(0, TILE.columns // 2)
        columns = position // _VECTOR * (2 * _VECTOR) + position % _VECTOR
        first, in_first = _span(top, left, m, n, tl.arange(0, TILE.rows), columns, 1)
        _, in_second = _span(top, left, m, n, tl.arange(0, TILE.rows), columns + _VECTOR, 1)
        halves = tl.load(x + first, in_first, 0.0), tl.load(x + first + _VECTOR, in_second, 0.0)
        pairs = tl.reshape(tl.join(*halves), (TILE.rows, TILE.columns // (2 * _VECTOR), _VECTOR, 2))
        values = tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), (TILE.rows, TILE.columns))
    else:
        offsets, inside = places(top, left, m, n, TILE, 1)
        values = tl.load(x + offsets, inside, 0.0)
    return values.to(tl.float32)


@triton.jit
def transposed_places(
    top: tl.tensor,
    left: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    TILE: tl.constexpr,
    PACK: tl.constexpr,
) -> tl.tuple:
    """The same for the tile's transpose, in an (n, m) array."""
    rows, columns = tl.arange(0, TILE.columns), tl.arange(0, TILE.rows // PACK)
    # Triton gives accesses of one shape the widest vector that any of them allows.
    RUN: tl.constexpr = _VECTOR if TILE.rows == TILE.columns else 0
    return _span(left, top, n, m, rows, columns, PACK, RUN)


@triton.jit
def _span(
    top: tl.tensor,
    left: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    PACK: tl.constexpr,
    RUN: tl.constexpr = 0,
) -> tl.tuple:
    """A thread gets at most RUN neighbours, unless that is 0."""
    width, first = n // PACK, left // PACK
    # What depends on the program alone is computed once, and a thread compares in 32 bits.
    rows, columns = rows[:, None], columns[None, :]
    inside = (rows < _room(m - top)) & (columns < _room(width - first))
    offsets = (top * width + first) + (rows.to(tl.int64) * width + columns)
    if RUN > 0:
        offsets = tl.max_contiguous(offsets, (1, RUN))
    return offsets, inside


@triton.jit
def _room(extent: tl.tensor) -> tl.tensor:
    return tl.minimum(extent, 2**30).to(tl.int32)


@triton.jit
def transpose(tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """(columns, rows), with the rows back in order."""
    deep = tl.reshape(tile, (TILE.depth, TILE.rows // TILE.depth, TILE.columns))
    return tl.reshape(tl.permute(deep, (2, 1, 0)), (TILE.columns, TILE.rows))


@triton.jit
def untranspose(tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    deep = tl.reshape(tile, (TILE.columns, TILE.rows // TILE.depth, TILE.depth))
    return tl.reshape(tl.permute(deep, (2, 1, 0)), (TILE.rows, TILE.columns))


@triton.jit
def part_amax(parts: tl.tensor, STORAGE: tl.constexpr) -> tl.tensor:
    """The largest magnitude of each part of `STORAGE.view`, skipping NaN."""
    amax = tl.abs(parts)
    # Within a thread first, so that few values cross to other threads.
    if STORAGE.part_rows > 1:
        amax = tl.max(amax, 0, keep_dims=True)
    amax = tl.max(amax, 4, keep_dims=True)
    if STORAGE.part_rows > 1:
        amax = tl.max(amax, 2, keep_dims=True)
    return larger(amax, 0.0)


@triton.constexpr_function
def _halved(shape: tl.tuple, axis: int) -> tuple[int, ...]:
    sizes = [int(size) for size in shape]
    return (*sizes[:axis], sizes[axis] // 2, 2, *sizes[axis + 1 :])


@triton.jit
def _tree_sum(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    # Only a sum of two has an order that Triton cannot change.
    for _ in tl.static_range(5):
        if values.shape[AXIS] > 1:
            values = tl.sum(tl.reshape(values, _halved(values.shape, AXIS)), AXIS + 1)
    return values


@triton.jit
def part_sum(parts: tl.tensor, STORAGE: tl.constexpr) -> tl.tensor:
    """Each part's sum as a balanced tree over neighbours: down its columns, then across."""
    if STORAGE.part_rows > 1:
        parts = _tree_sum(_tree_sum(parts, 0), 2)
    return _tree_sum(parts, 4)


@triton.jit
def cell_count(extent: tl.tensor, CELL: tl.constexpr) -> tl.tensor:
    return tl.full((), 1, tl.int64) if CELL == _WHOLE else (extent + CELL - 1) // CELL


@triton.jit
def _cell_of(index: tl.tensor, CELL: tl.constexpr) -> tl.tensor:
    return index * 0 if CELL == _WHOLE else index // CELL


@triton.jit
def part_cells(top: tl.tensor, left: tl.tensor, STORAGE: tl.constexpr) -> tl.tuple:
    """The row and column, in the grid of scales, of each part of `STORAGE.view`."""
    DEPTH: tl.constexpr = STORAGE.view[0]
    GROUP: tl.constexpr = STORAGE.view[2]
    rows = tl.arange(0, STORAGE.view[1])[None, :, None, None, None] * (GROUP * DEPTH)
    columns = tl.arange(0, STORAGE.view[3])[None, None, None, :, None] * STORAGE.part_columns
    # A scale may be stored once for each row or column of its block.
    if STORAGE.part_rows == 1 or STORAGE.cell_rows == 1:
        rows += tl.arange(0, GROUP)[None, None, :, None, None] * DEPTH
        rows += tl.arange(0, DEPTH)[:, None, None, None, None]
    if STORAGE.cell_columns == 1:
        columns += tl.arange(0, STORAGE.part_columns)[None, None, None, None, :]
    return _cell_of(top + rows, STORAGE.cell_rows), _cell_of(left + columns, STORAGE.cell_columns)


@triton.jit
def scale_places(
    row: tl.tensor, column: tl.tensor, m: tl.tensor, n: tl.tensor, STORAGE: tl.constexpr
) -> tl.tuple:
    """The offsets of cells, whether each has a block, and whether it has a block or is padding."""
    rows, columns = cell_count(m, STORAGE.cell_rows), cell_count(n, STORAGE.cell_columns)
    used = (row < rows) & (column < columns)
    rows = cell_count(rows, STORAGE.pad_rows) * STORAGE.pad_rows
    columns = cell_count(columns, STORAGE.pad_columns) * STORAGE.pad_columns
    stored = (row < rows) & (column < columns)
    if STORAGE.scale_transposed:
        line, entry, width = column, row, rows
    else:
        line, entry, width = row, column, columns
    if STORAGE.swizzled:
        of_line = (line >> 7) * (width * 128) + (line & 31) * 16 + ((line >> 5) & 3) * 4
        offsets = of_line + ((entry >> 2) * 512 + (entry & 3))
    else:
        offsets = line * width + entry
    return offsets, used, stored

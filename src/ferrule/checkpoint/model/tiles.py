"""Cuts weights into pieces of bounded size, and moves a piece between a file and memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ferrule.checkpoint.files.io import Array, Buffers, read_into, read_runs, write_runs
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.model.weight import Weight
from ferrule.core.dtypes import DType
from ferrule.core.memory import RawArray
from ferrule.quant.formats import Block
from ferrule.quant.storage import SWIZZLE_TILE

#: Few enough to stay in the cache from reading to writing, and enough to hide Python's time.
TILE_ELEMENTS = 1 << 20
# A part of a transposed matrix takes a system call for every line, so these are cut less finely.
_TRANSPOSED_FACTOR = 16
_STRIP_ROWS = 64


class Tile(NamedTuple):
    matrix: int
    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def elements(self) -> int:
        return len(self.rows) * len(self.columns)

    def cells(self, block: Block) -> Tile:
        """The scales that cover it."""
        rows, columns = (
            range(span.start // size, -(-span.stop // size)) if size else range(1)
            for span, size in zip((self.rows, self.columns), block, strict=True)
        )
        return Tile(self.matrix, rows, columns)

    def locate(self, weight: Weight, position: tuple[int, ...]) -> list[int]:
        """Where its element `position` is in the whole of `weight`."""
        stack = np.unravel_index(self.matrix, weight.shape[:-2])
        return [*map(int, stack), self.rows[position[0]], self.columns[position[1]]]


def cut(*weights: Weight) -> Iterator[Tile]:
    """Tiles that split no block of any of `weights`, which have one shape."""
    first = weights[0]
    if not first.count:
        return
    blocks = [weight.format.block for weight in weights if weight.format]
    height, width = (math.lcm(*(block[axis] or 1 for block in blocks)) for axis in (0, 1))
    is_transposed = any((w.within.stack if w.within else w).transposed for w in weights)
    limit = TILE_ELEMENTS * (_TRANSPOSED_FACTOR if is_transposed else 1)
    rows = max(limit // first.columns // height, 1) * height
    columns = max(limit // min(rows, first.rows) // width, 1) * width
    if min(rows, first.rows) * first.columns <= 4 * limit:
        columns = first.columns  # Whole rows are worth a larger tile.
    for matrix in range(first.matrices):
        for top in range(0, first.rows, rows):
            band = range(top, min(top + rows, first.rows))
            for left in range(0, first.columns, columns):
                yield Tile(matrix, band, range(left, min(left + columns, first.columns)))


def in_stack(weight: Weight, tile: Tile) -> tuple[Weight, Tile]:
    """The same values as a tile of the whole stack, where `weight` is a slice of one."""
    if weight.within is None:
        return weight, tile
    stack, matrix, top = weight.within
    return stack, Tile(matrix, range(top + tile.rows.start, top + tile.rows.stop), tile.columns)


def read_dense(weight: Weight, tile: Tile, buffers: Buffers, purpose: str) -> RawArray:
    weight, tile = in_stack(weight, tile)
    grid, element = (weight.rows, weight.columns), weight.data.dtype
    if not weight.transposed:
        return RawArray.from_bytes(
            read(weight.data, grid, tile, element.bits, buffers, purpose), element
        )
    return read_transposed(weight.data, grid, tile, element, buffers, purpose)


def write_dense(weight: Weight, tile: Tile, values: RawArray, buffers: Buffers) -> None:
    weight, tile = in_stack(weight, tile)
    grid = (weight.rows, weight.columns)
    if weight.transposed:
        grid, tile, values = grid[::-1], _flipped(tile), _transpose(values, buffers, "transposed")
    write(weight.data, grid, tile, values.dtype.bits, values.bits)


def read_number(tensor: TensorInfo, matrix: int = 0) -> Array:
    """A scale that a whole stack of matrices shares, or that each has one of, as float32[1]."""
    size = tensor.dtype.itemsize
    stored = read_into(tensor, size * (matrix % tensor.count), np.empty(size, np.uint8))
    return RawArray.from_bytes(stored, tensor.dtype).to_float32()


def _flipped(tile: Tile) -> Tile:
    return Tile(tile.matrix, tile.columns, tile.rows)


def _window(grid: tuple[int, int], tile: Tile, bits: int) -> tuple[int, int]:
    """The byte at which a tile begins, and the bytes from each of its rows to the next."""
    stride = grid[1] * bits // 8
    top = tile.matrix * grid[0] + tile.rows.start
    return top * stride + tile.columns.start * bits // 8, stride


def read(
    tensor: TensorInfo, grid: tuple[int, int], tile: Tile, bits: int, buffers: Buffers, purpose: str
) -> Array:
    out = buffers.take(purpose, tile.elements * bits // 8).reshape(len(tile.rows), -1)
    return read_runs(tensor, *_window(grid, tile, bits), out)


def read_transposed(
    tensor: TensorInfo,
    grid: tuple[int, int],
    tile: Tile,
    unit: DType,
    buffers: Buffers,
    purpose: str,
) -> RawArray:
    """A tile of a `grid` of `unit`s, which the file holds with its two axes swapped."""
    stored = read(tensor, grid[::-1], _flipped(tile), unit.bits, buffers, "transposed")
    return _transpose(RawArray.from_bytes(stored, unit), buffers, purpose)


def swizzled_grid(grid: tuple[int, int]) -> tuple[int, int]:
    """The shape of swizzled scales, which is a whole number of cuBLAS's tiles."""
    rows, columns = (-(-size // unit) * unit for size, unit in zip(grid, SWIZZLE_TILE, strict=True))
    return rows, columns


def read_swizzled(
    tensor: TensorInfo, grid: tuple[int, int], cells: Tile, buffers: Buffers, purpose: str
) -> Array:
    """One-byte scales. Only whole bands of 128 rows lie together in the file."""
    padded, (height, width) = swizzled_grid(grid), SWIZZLE_TILE
    top = cells.rows.start // height * height
    rows = range(top, -(-cells.rows.stop // height) * height)
    stored = read(tensor, padded, Tile(cells.matrix, rows, range(padded[1])), 8, buffers, purpose)
    bands = stored.reshape(-1, padded[1] // width, 32, height // 32, width)
    plain = bands.transpose(0, 3, 2, 1, 4).reshape(len(rows), padded[1])
    wanted = plain[cells.rows.start - top : cells.rows.stop - top]
    return np.ascontiguousarray(wanted[:, cells.columns.start : cells.columns.stop])


def write(tensor: TensorInfo, grid: tuple[int, int], tile: Tile, bits: int, values: Array) -> None:
    write_runs(tensor, *_window(grid, tile, bits), values)


def _transpose(values: RawArray, buffers: Buffers, purpose: str) -> RawArray:
    bits = values.bits
    out = buffers.take(purpose, bits.nbytes).view(bits.dtype).reshape(bits.shape[::-1])
    # In strips, since a plain transposition misses the cache at every element.
    for top in range(0, len(bits), _STRIP_ROWS):
        out[:, top : top + _STRIP_ROWS] = bits[top : top + _STRIP_ROWS].T
    return RawArray(out, values.dtype)

"""Cuts weights into pieces of bounded size, and moves a piece between a file and memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ferrule.checkpoint.arithmetic import Coded, as_raw, widen
from ferrule.checkpoint.files import Array, Buffers, read_into, read_runs, write_runs
from ferrule.checkpoint.formats import PER_TENSOR, Block, Format
from ferrule.checkpoint.header import Stored
from ferrule.checkpoint.weight import Weight
from ferrule.core.raw import RawArray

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
    limit = TILE_ELEMENTS * (_TRANSPOSED_FACTOR if any(w.transposed for w in weights) else 1)
    rows = max(limit // first.columns // height, 1) * height
    columns = max(limit // min(rows, first.rows) // width, 1) * width
    if min(rows, first.rows) * first.columns <= 4 * limit:
        columns = first.columns  # Whole rows are worth a larger tile.
    for matrix in range(first.matrices):
        for top in range(0, first.rows, rows):
            band = range(top, min(top + rows, first.rows))
            for left in range(0, first.columns, columns):
                yield Tile(matrix, band, range(left, min(left + columns, first.columns)))


def read_dense(weight: Weight, tile: Tile, buffers: Buffers, purpose: str) -> RawArray:
    grid, element = (weight.rows, weight.columns), weight.data.dtype
    if not weight.transposed:
        return as_raw(_read(weight.data, grid, tile, element.bits, buffers, purpose), element)
    stored = _read(weight.data, grid[::-1], _flipped(tile), element.bits, buffers, "transposed")
    return _transpose(as_raw(stored, element), buffers, purpose)


def write_dense(weight: Weight, tile: Tile, values: RawArray, buffers: Buffers) -> None:
    grid = (weight.rows, weight.columns)
    if weight.transposed:
        grid, tile, values = grid[::-1], _flipped(tile), _transpose(values, buffers, "transposed")
    _write(weight.data, grid, tile, values.dtype.bits, values.bits)


def read_coded(weight: Weight, tile: Tile, buffers: Buffers, purpose: str) -> Coded:
    form, scale = weight.format, weight.scale
    assert form is not None and scale is not None
    grid = (weight.rows, weight.columns)
    codes = _read(weight.data, grid, tile, _bits(form), buffers, f"{purpose} codes")
    if form.block == PER_TENSOR:
        scales = read_number(scale, tile.matrix).reshape(1, 1)
    else:
        cells, bits = tile.cells(form.block), scale.dtype.bits
        scales = _read(scale, form.grid(*grid), cells, bits, buffers, f"{purpose} scales")
        if form.scale == "float":
            scales = widen(as_raw(scales, scale.dtype))
    overall = read_number(weight.global_scale, tile.matrix) if weight.global_scale else None
    return Coded(form, codes, scales, overall, weight.divides)


def write_coded(weight: Weight, tile: Tile, coded: Coded) -> None:
    form, scale, grid = coded.format, weight.scale, (weight.rows, weight.columns)
    assert scale is not None
    _write(weight.data, grid, tile, _bits(form), coded.codes)
    # A scale that several tiles share is written by the first of them.
    spans = zip((tile.rows, tile.columns), form.block, strict=True)
    if all(size or span.start == 0 for span, size in spans):
        _write(scale, form.grid(*grid), tile.cells(form.block), scale.dtype.bits, coded.scales)
    if weight.global_scale and tile.rows.start == tile.columns.start == 0:
        assert coded.global_scale is not None
        write_runs(weight.global_scale, 4 * tile.matrix, 0, coded.global_scale[None])


def read_number(tensor: Stored, matrix: int = 0) -> Array:
    """A scale that a whole stack of matrices shares, or that each has one of, as float32[1]."""
    size = tensor.dtype.itemsize
    stored = read_into(tensor, size * (matrix % tensor.count), np.empty(size, np.uint8))
    return widen(as_raw(stored, tensor.dtype))


def _bits(form: Format) -> int:
    return 4 if form.is_packed else 8


def _flipped(tile: Tile) -> Tile:
    return Tile(tile.matrix, tile.columns, tile.rows)


def _window(grid: tuple[int, int], tile: Tile, bits: int) -> tuple[int, int]:
    """The byte at which a tile begins, and the bytes from each of its rows to the next."""
    stride = grid[1] * bits // 8
    top = tile.matrix * grid[0] + tile.rows.start
    return top * stride + tile.columns.start * bits // 8, stride


def _read(
    tensor: Stored, grid: tuple[int, int], tile: Tile, bits: int, buffers: Buffers, purpose: str
) -> Array:
    out = buffers.take(purpose, tile.elements * bits // 8).reshape(len(tile.rows), -1)
    return read_runs(tensor, *_window(grid, tile, bits), out)


def _write(tensor: Stored, grid: tuple[int, int], tile: Tile, bits: int, values: Array) -> None:
    write_runs(tensor, *_window(grid, tile, bits), values)


def _transpose(values: RawArray, buffers: Buffers, purpose: str) -> RawArray:
    bits = values.bits
    out = buffers.take(purpose, bits.nbytes).view(bits.dtype).reshape(bits.shape[::-1])
    # In strips, since a plain transposition misses the cache at every element.
    for top in range(0, len(bits), _STRIP_ROWS):
        out[:, top : top + _STRIP_ROWS] = bits[top : top + _STRIP_ROWS].T
    return RawArray(out, values.dtype)

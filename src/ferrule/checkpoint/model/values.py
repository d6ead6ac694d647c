"""A weight's values, tile by tile: as they are stored, as a `Quantized`, and expanded."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.checkpoint.files.io import Array, Buffers, write_runs
from ferrule.checkpoint.findings import spelled
from ferrule.checkpoint.model import tiles
from ferrule.checkpoint.model.tiles import Tile
from ferrule.checkpoint.model.weight import Weight
from ferrule.core.dtypes import UINT8, DType
from ferrule.core.memory import RawArray
from ferrule.kernels.adapter import Tensor
from ferrule.quant.formats import E2M1, E4M3, E8M0, FLOAT32, MXFP8, Format
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import Cast, default_recipe
from ferrule.quant.storage import storage_of


def as_quantized(
    format: Format,
    codes: Array,
    scales: Array,
    convert: Callable[[Array], Tensor] = lambda array: RawArray(array, array.dtype),
    **options: Any,
) -> Quantized:
    """Wraps bytes and their grid of scales, as files have them. `options` go to `from_parts`."""
    if format.scale is E8M0 and format.block != MXFP8.block:
        format, scales = format._replace(scale=FLOAT32), byte_values(E8M0)[scales]
    if storage_of(format, colwise=False).scale_transposed:
        scales = np.ascontiguousarray(scales.swapaxes(-1, -2))
    return Quantized.from_parts(convert(codes), convert(scales), default_recipe(format), **options)


def tensor_scale_option(weight: Weight, value: Tensor) -> dict[str, Any]:
    """How `from_parts` takes the weight's global scale."""
    return {"global_divisor" if weight.divides else "global_scale": value}


def read_quantized(weight: Weight, tile: Tile, buffers: Buffers, purpose: str) -> Quantized:
    weight, tile = tiles.in_stack(weight, tile)
    assert weight.format is not None
    codes = read_codes(weight, tile, buffers, f"{purpose} codes")
    scales = read_scales(weight, tile, buffers, f"{purpose} scales")
    overall = read_global_scale(weight, tile.matrix)
    return as_quantized(weight.format, codes, scales, **tensor_scale_option(weight, overall))


def read_codes(weight: Weight, tile: Tile, buffers: Buffers, purpose: str) -> Array:
    """A tile's bytes, row by row, with the first of two codes in the low nibble."""
    assert weight.format is not None
    bits = weight.format.element.bits
    if weight.packing.transposed:
        grid = (weight.rows, weight.columns * bits // 8)
        pairs = tile.cells((1, 8 // bits))
        codes = tiles.read_transposed(weight.data, grid, pairs, UINT8, buffers, purpose).bits
    else:
        codes = tiles.read(weight.data, (weight.rows, weight.columns), tile, bits, buffers, purpose)
    if weight.packing.high_nibble_first:
        first = buffers.take("nibbles", codes.size).reshape(codes.shape)
        np.right_shift(codes, 4, out=first)
        codes *= 16  # NumPy vectorizes this, and not a shift of bytes to the left.
        codes |= first
    return codes


def read_scales(weight: Weight, tile: Tile, buffers: Buffers, purpose: str) -> Array:
    """The scales that cover a tile, as bytes or float32."""
    format, scale = weight.format, weight.scale
    assert format is not None and scale is not None
    if format.has_one_scale:
        return tiles.read_number(scale, tile.matrix)
    grid, cells = format.grid(weight.rows, weight.columns), tile.cells(format.block)
    if weight.packing.swizzled:
        return tiles.read_swizzled(scale, grid, cells, buffers, purpose)
    if weight.packing.transposed and format.has_byte_scales:
        return tiles.read_transposed(scale, grid, cells, UINT8, buffers, purpose).bits
    scales = tiles.read(scale, grid, cells, scale.dtype.bits, buffers, purpose)
    if format.scale is FLOAT32:
        return RawArray.from_bytes(scales, scale.dtype).to_float32()
    return scales


def read_global_scale(weight: Weight, matrix: int = 0) -> Array | None:
    """What multiplies or divides a matrix's block scales, as float32[1], if its format has that."""
    assert weight.format is not None
    if not weight.format.has_tensor_scale:
        return None
    if weight.global_scale is None:
        return np.ones(1, np.float32)
    number = tiles.read_number(weight.global_scale, matrix)
    return number / np.float32(E2M1.max * E4M3.max) if weight.packing.holds_amax else number


def write_quantized(weight: Weight, tile: Tile, q: Quantized) -> None:
    format, scale, size = weight.format, weight.scale, (weight.rows, weight.columns)
    assert format is not None and scale is not None
    tiles.write(weight.data, size, tile, format.element.bits, q.data.bits)
    # A scale that several tiles share is written by the first of them.
    spans = zip((tile.rows, tile.columns), format.block, strict=True)
    if all(extent or span.start == 0 for span, extent in spans):
        cells = tile.cells(format.block)
        tiles.write(scale, format.grid(*size), cells, scale.dtype.bits, scale_grid(q))
    if weight.global_scale and tile.rows.start == tile.columns.start == 0:
        write_runs(weight.global_scale, 4 * tile.matrix, 0, tensor_scale(q)[None])


def read_values(weight: Weight, tile: Tile, buffers: Buffers, purpose: str = "source") -> RawArray:
    if weight.format is None:
        return tiles.read_dense(weight, tile, buffers, purpose)
    return expand(read_quantized(weight, tile, buffers, purpose), FLOAT32, buffers, purpose)


def expand(q: Quantized, element: DType, buffers: Buffers, purpose: str) -> RawArray:
    rows, columns = q.data.shape
    memory = buffers.take(purpose, rows * columns * element.itemsize).reshape(rows, -1)
    values: RawArray = q.dequantize(element, out=RawArray.from_bytes(memory, element))
    return values


def scale_grid(q: Quantized) -> Array:
    """A tile's scales as files have them: a matrix of float32 or of bytes."""
    scales = q.scale.to_float32() if q.scale.dtype is FLOAT32 else q.scale.bits
    grid: Array = np.atleast_2d(scales)
    return np.ascontiguousarray(grid.T) if q._spec.storage.scale_transposed else grid


def scale_values(q: Quantized) -> Array:
    """The same as float32, without the global scale."""
    format = q._spec.format
    if format.scale is None or format.scale is FLOAT32:
        return scale_grid(q)
    return byte_values(format.scale)[scale_grid(q)]


def tensor_scale(q: Quantized) -> Array:
    """A tile's global scale or divisor, as float32[1]."""
    value: RawArray = q._tensor_scale
    return value.to_float32()


@functools.cache
def byte_values(element: DType) -> Array:
    """The value of each byte of a type that scales have."""
    if element is E8M0:
        return np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
    codes = RawArray(np.arange(256, dtype=np.uint8), element)
    values: RawArray = Quantized.from_parts(codes, None, Cast(element)).dequantize()
    return values.to_float32()


def first_nonfinite(values: Array) -> tuple[int, ...] | None:
    faults = np.argwhere(~np.isfinite(values))
    return tuple(map(int, faults[0])) if len(faults) else None


def describe(weight: Weight, tile: Tile, values: Array, position: tuple[int, ...]) -> str:
    """Says what a tile has at `position`, and where that is in the unquantized tensor."""
    index = tile.locate(weight, position)
    if weight.transposed:
        index[-2:] = index[-1], index[-2]
    elif not (weight.format or weight.within) and weight.shape != weight.data.shape:
        index = [*map(int, np.unravel_index(index[-1], weight.data.shape))]
    return f"holds {spelled(values[position])} at {index}"

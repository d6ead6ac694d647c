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
from ferrule.core.dtypes import DType
from ferrule.core.memory import RawArray
from ferrule.kernels.adapter import Tensor
from ferrule.quant.formats import E8M0, FLOAT32, MXFP8, Format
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
        scales = np.ascontiguousarray(np.moveaxis(scales, -1, 0))
    return Quantized.from_parts(convert(codes), convert(scales), default_recipe(format), **options)


def tensor_scale_option(weight: Weight, value: Tensor) -> dict[str, Any]:
    """How `from_parts` takes the weight's global scale."""
    return {"global_divisor" if weight.divides else "global_scale": value}


def read_quantized(weight: Weight, tile: Tile, buffers: Buffers, purpose: str) -> Quantized:
    weight, tile = tiles.in_stack(weight, tile)
    format, scale, size = weight.format, weight.scale, (weight.rows, weight.columns)
    assert format is not None and scale is not None
    codes = tiles.read(weight.data, size, tile, format.element.bits, buffers, f"{purpose} codes")
    if format.has_one_scale:
        scales = tiles.read_number(scale, tile.matrix)
    else:
        cells, bits = tile.cells(format.block), scale.dtype.bits
        scales = tiles.read(scale, format.grid(*size), cells, bits, buffers, f"{purpose} scales")
        if format.scale is FLOAT32:
            scales = RawArray.from_bytes(scales, scale.dtype).to_float32()
    overall = weight.global_scale and tiles.read_number(weight.global_scale, tile.matrix)
    return as_quantized(format, codes, scales, **tensor_scale_option(weight, overall))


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

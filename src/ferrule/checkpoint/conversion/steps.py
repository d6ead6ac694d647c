"""Turns one weight into another, a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from ferrule.checkpoint.files.io import Array, Buffers, read_into, write_from
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.findings import spelled
from ferrule.checkpoint.model import tiles
from ferrule.checkpoint.model.families import fused_group
from ferrule.checkpoint.model.tiles import Tile
from ferrule.checkpoint.model.values import (
    as_quantized,
    byte_values,
    describe,
    expand,
    first_nonfinite,
    read_quantized,
    read_values,
    scale_values,
    tensor_scale,
    tensor_scale_option,
    write_quantized,
)
from ferrule.checkpoint.model.weight import Weight
from ferrule.checkpoint.parallel.workers import Task
from ferrule.core.errors import CheckpointError
from ferrule.core.memory import RawArray
from ferrule.quant.formats import E2M1, E4M3, FLOAT16, FLOAT32, MXFP4, PER_ROW, Block, Format
from ferrule.quant.ops.amax import amax as find_amax
from ferrule.quant.ops.measure import ErrorStats, measure
from ferrule.quant.ops.quantize import quantize
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import NVFP4, Blockwise, Current, Recipe

_COPY_BYTES = 1 << 21


@dataclass(frozen=True)
class Step:
    source: Weight
    target: Weight
    #: None where the target is not quantized.
    recipe: Recipe | None = None
    #: Whether the aim is the source's own values, and every other one is counted.
    converts: bool = False
    reason: str = ""
    #: Whether a server keeps one FP8 scale for this weight and those that it is fused with.
    shares_scale: bool = False
    #: Where calibration has put the target's codes and scales.
    calibrated: Weight | None = None
    #: What calibration found for the target's input scale, as float32[1].
    input_scale: Array | None = field(default=None, compare=False)
    #: Whether the source is a value in memory, which the source's files do not have.
    is_new: bool = False

    @property
    def is_copy(self) -> bool:
        return self.source.format is None and self.target.format is None

    @property
    def home(self) -> Path:
        """The source's shard whose counterpart gets the target. A stack cannot span two."""
        return self.target.data.path if self.target.within else self.source.data.path

    @property
    def keeps_codes(self) -> bool:
        before, after = self.source.format, self.target.format
        return bool(self.converts and before and after and after.refines(before))

    def amax_group(self, tile: Tile) -> str | None:
        """A name for all whose amax the tile's scales depend on, if that is more than the tile."""
        format = self.target.format
        if format is None or self.calibrated or (self.keeps_codes and self.source.format != MXFP4):
            return None
        if format.has_tensor_scale or self.shares_scale:
            return fused_group(self.target.module)
        if format.block == PER_ROW and len(tile.columns) < self.target.columns:
            return f"{self.target.name}[{tile.rows.start}]"
        return self.target.name if format.needs_amax else None


def amax_tasks(step: Step) -> Iterator[Task[float]]:
    """The amax of each tile, named for its group."""
    format = step.target.format
    if format is None or not (format.needs_amax or format.block == PER_ROW):
        return
    for tile in tiles.cut(step.source, step.target):
        if name := step.amax_group(tile):
            yield Task(name, tile.elements, partial(_amax, step.source, tile))


def writing_tasks(step: Step, amaxes: Mapping[str, float]) -> Iterator[Task[ErrorStats]]:
    source, target = step.source, step.target
    if step.is_copy and not (source.within or target.within):
        for start in range(0, source.data.size, _COPY_BYTES):
            size = min(_COPY_BYTES, source.data.size - start)
            work = partial(_copy, source.data, target.data, start, size)
            yield Task(source.name, size * 8 // source.data.dtype.bits, work)
        return
    for tile in tiles.cut(source, target):
        name = step.amax_group(tile)
        if step.is_copy:
            work = partial(_copy_tile, step, tile)
        elif target.format is None:
            work = partial(_dequantize, step, tile)
        elif step.calibrated:
            work = partial(_copy_calibrated, step, tile)
        else:
            function = _convert if step.converts else _quantize
            work = partial(function, step, tile, amaxes[name] if name else None)
        yield Task(source.name, tile.elements, work)
    if step.input_scale is not None:
        yield Task(source.name, 0, partial(_write_input_scale, target, step.input_scale))
    elif source.input_scale and target.input_scale:
        yield Task(source.name, 0, partial(_carry_input_scale, source, target))


def _amax(weight: Weight, tile: Tile, buffers: Buffers) -> float:
    return float(find_amax(read_values(weight, tile, buffers)).to_float32()[0])


def _copy(
    source: TensorInfo, target: TensorInfo, start: int, size: int, buffers: Buffers
) -> ErrorStats:
    chunk = read_into(source, start, buffers.take("source", size))
    write_from(target, start, chunk)
    if not Weight.dense(source).has_values:
        return ErrorStats()
    values = RawArray.from_bytes(chunk, source.dtype)
    return ErrorStats(nonfinite=measure(values, values).nonfinite)


def _copy_tile(step: Step, tile: Tile, buffers: Buffers) -> ErrorStats:
    values = tiles.read_dense(step.source, tile, buffers, "source")
    tiles.write_dense(step.target, tile, values, buffers)
    return ErrorStats(nonfinite=measure(values, values).nonfinite)


def _dequantize(step: Step, tile: Tile, buffers: Buffers) -> ErrorStats:
    q = read_quantized(step.source, tile, buffers, "source")
    values = expand(q, step.target.data.dtype, buffers, "result")
    if measure(values, values).nonfinite:
        raise _nonfinite_error(step, tile, values, buffers)
    tiles.write_dense(step.target, tile, values, buffers)
    if values.dtype is not FLOAT16:
        return ErrorStats()
    # Only float16 has less range than the scales, so that small weights can vanish.
    return measure(expand(q, FLOAT32, buffers, "source"), values)


def _quantize(step: Step, tile: Tile, amax: float | None, buffers: Buffers) -> ErrorStats:
    values = read_values(step.source, tile, buffers)
    return _store(step, tile, values, _quantized(step, values, amax), buffers)


def _copy_calibrated(step: Step, tile: Tile, buffers: Buffers) -> ErrorStats:
    assert step.calibrated is not None
    q = read_quantized(step.calibrated, tile, buffers, "calibrated")
    return _store(step, tile, read_values(step.source, tile, buffers), q, buffers)


def _quantized(step: Step, values: RawArray, amax: float | None) -> Quantized:
    """`amax` is that of all that shares a scale with this tile, if that is more than the tile."""
    recipe = step.recipe
    assert recipe is not None
    if amax is not None and isinstance(recipe, Blockwise):
        # The tile is part of a row of over 4 * TILE_ELEMENTS values, whose scale is not searched.
        recipe = Current(recipe.element, recipe.pow2, recipe.epsilon, recipe.scale_dtype)
    q = quantize(values, recipe, amax=amax)
    if not isinstance(recipe, NVFP4):
        return q
    # Files hold a number that was derived from the amax, and loaders read that.
    divisor, factor = recipe.tensor_scale(q.amax)
    stored = tensor_scale_option(step.target, divisor if step.target.divides else factor)
    return Quantized.from_parts(q.data, q.scale, recipe, **stored)


def _convert(step: Step, tile: Tile, amax: float | None, buffers: Buffers) -> ErrorStats:
    source, target = step.source, step.target
    before = after = read_quantized(source, tile, buffers, "source")
    values = expand(before, FLOAT32, buffers, "source")
    if target.format != source.format and step.keeps_codes:
        after = _rescale(step, before, values, amax)
    elif target.format != source.format:
        after = _quantized(step, values, amax)
    elif target.global_scale and target.divides != source.divides:
        inverted = tensor_scale_option(target, _reciprocal(tensor_scale(before), source))
        after = Quantized.from_parts(before.data, before.scale, before.recipe, **inverted)
    return _store(step, tile, values, after, buffers)


def _rescale(step: Step, before: Quantized, values: RawArray, amax: float | None) -> Quantized:
    """Keeps the codes of each block whose scale the new format can hold."""
    format = step.target.format
    assert format is not None and format.scale is not None
    grid = format.grid(*values.shape)
    scales = _repeat_scales(scale_values(before), before._spec.format, format.block, grid)
    if format.scale is FLOAT32:
        return as_quantized(format, before.data.bits, scales)
    if amax is not None:
        # The global scale becomes a power of two that takes the largest block scale to 256.
        exponent = math.frexp(amax / 3)[1] - 1 - 8
        amax, scales = math.ldexp(E2M1.max * E4M3.max, exponent), np.ldexp(scales, -exponent)
    after = _quantized(step, values, amax)
    # The finite scales ascend with their bytes, up to the first NaN.
    table = byte_values(format.scale)
    table = table[: np.argmax(np.isnan(table))]
    nearest = np.minimum(np.searchsorted(table, scales), len(table) - 1).astype(np.uint8)
    kept = table[nearest] == scales
    np.copyto(after.scale.bits, nearest, where=kept)
    new, old = (q.data.bits.reshape(*grid, -1) for q in (after, before))
    np.copyto(new, old, where=kept[..., None])
    return after


def _repeat_scales(scales: Array, format: Format, block: Block, grid: tuple[int, int]) -> Array:
    """The scales of `format` for a `grid` of smaller blocks."""
    for axis, (coarse, fine) in enumerate(zip(format.block, block, strict=True)):
        starts = np.arange(grid[axis]) * fine
        scales = scales.take(starts // coarse if coarse else np.zeros_like(starts), axis)
    return scales


def _store(step: Step, tile: Tile, values: RawArray, q: Quantized, buffers: Buffers) -> ErrorStats:
    """Writes a tile, and measures what a loader will read back."""
    result = expand(q, FLOAT32, buffers, "result")
    stats = measure(values, result)
    if stats.nonfinite:
        raise _nonfinite_error(step, tile, result, buffers)
    write_quantized(step.target, tile, q)
    if step.converts and stats.noise:
        differs = values.to_float32() != result.to_float32()
        return stats._replace(changed=int(np.count_nonzero(differs)))
    return stats


def _carry_input_scale(source: Weight, target: Weight, buffers: Buffers) -> ErrorStats:
    assert source.input_scale
    scale = tiles.read_number(source.input_scale, source.within.matrix if source.within else 0)
    if source.input_divides != target.input_divides:
        scale = _reciprocal(scale, source)
    return _write_input_scale(target, scale, buffers)


def _write_input_scale(target: Weight, scale: Array, buffers: Buffers) -> ErrorStats:
    assert target.input_scale
    write_from(target.input_scale, 0, scale)
    return ErrorStats()


def _reciprocal(scale: Array, owner: Weight) -> Array:
    with np.errstate(all="ignore"):
        result = np.float32(1) / scale
    if not (np.isfinite(result).all() and np.isfinite(scale).all()):
        raise CheckpointError(
            f"{owner.data.path}: {owner.name} has the global scale {spelled(scale[0])}, which the "
            "other dialect cannot hold, as it stores the reciprocal"
        )
    return result


def _nonfinite_error(step: Step, tile: Tile, result: RawArray, buffers: Buffers) -> CheckpointError:
    source = step.source
    values = read_values(source, tile, buffers).to_float32()
    position = first_nonfinite(values)
    advice = "; `ferrule check` looks for a faulty scale" if source.format else ""
    if position is None:
        position = first_nonfinite(result.to_float32()) or (0, 0)
        advice = f", which is out of range for {step.target.storage}"
    fault = describe(source, tile, values, position)
    return CheckpointError(f"{source.data.path}: {source.name} {fault}{advice}")

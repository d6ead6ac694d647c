"""Turns one weight into another, a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from ferrule.checkpoint import arithmetic, tiles
from ferrule.checkpoint.architecture import fused_group
from ferrule.checkpoint.arithmetic import FLOAT32, Choice, Coded
from ferrule.checkpoint.files import Array, Buffers, read_into, write_from
from ferrule.checkpoint.formats import E4M3, MXFP4, PER_ROW, Format
from ferrule.checkpoint.header import Stored
from ferrule.checkpoint.reports import Tally, spelled
from ferrule.checkpoint.tiles import Tile
from ferrule.checkpoint.weight import Weight
from ferrule.checkpoint.workers import Task
from ferrule.core.errors import CheckpointError
from ferrule.core.raw import RawArray

_COPY_BYTES = 1 << 21
_NVFP4_RANGE = 448 * 6


@dataclass(frozen=True)
class Step:
    source: Weight
    target: Weight
    choice: Choice = Choice()  # noqa: RUF009 (a tuple)
    #: Whether the aim is the source's own values, and every other one is counted.
    converts: bool = False
    reason: str = ""

    @property
    def is_copy(self) -> bool:
        return self.source.format is None and self.target.format is None

    @property
    def keeps_codes(self) -> bool:
        before, after = self.source.format, self.target.format
        return bool(self.converts and before and after and after.refines(before))

    def sharers(self, tile: Tile) -> str | None:
        """A name for all whose amax the tile's scales depend on, if that is more than the tile."""
        form = self.target.format
        if form is None or (self.keeps_codes and self.source.format != MXFP4):
            return None
        if form.has_global_scale:
            return fused_group(self.target.module)
        if form.block == PER_ROW and len(tile.columns) < self.target.columns:
            return f"{self.target.name}[{tile.rows.start}]"
        return self.target.name if form.needs_amax else None


def survey_tasks(step: Step) -> Iterator[Task[float]]:
    """The amax of each tile, named for its sharers."""
    for tile in () if step.is_copy else tiles.cut(step.source, step.target):
        if name := step.sharers(tile):
            yield Task(name, tile.elements, partial(_amax, step.source, tile))


def writing_tasks(step: Step, largest: Mapping[str, float]) -> Iterator[Task[Tally]]:
    source, target = step.source, step.target
    if step.is_copy:
        for start in range(0, source.data.size, _COPY_BYTES):
            size = min(_COPY_BYTES, source.data.size - start)
            work = partial(_copy, source.data, target.data, start, size)
            yield Task(source.name, size * 8 // source.data.dtype.bits, work)
        return
    for tile in tiles.cut(source, target):
        name = step.sharers(tile)
        if target.format is None:
            work = partial(_expand, step, tile)
        else:
            function = _convert if step.converts else _quantize
            work = partial(function, step, tile, largest[name] if name else None)
        yield Task(source.name, tile.elements, work)
    if source.input_scale and target.input_scale:
        yield Task(source.name, 0, partial(_carry_input_scale, source, target))


def read_values(weight: Weight, tile: Tile, buffers: Buffers, purpose: str = "source") -> RawArray:
    if weight.format is None:
        return tiles.read_dense(weight, tile, buffers, purpose)
    coded = tiles.read_coded(weight, tile, buffers, purpose)
    return arithmetic.decode(coded, FLOAT32, buffers, purpose)


def first_not_finite(values: Array) -> tuple[int, ...] | None:
    faults = np.argwhere(~np.isfinite(values))
    return tuple(map(int, faults[0])) if len(faults) else None


def describe(weight: Weight, tile: Tile, values: Array, position: tuple[int, ...]) -> str:
    """Says what a tile has at `position`, and where that is in the unquantized tensor."""
    index = tile.locate(weight, position)
    if weight.transposed:
        index[-2:] = index[-1], index[-2]
    elif weight.format is None and weight.shape != weight.data.shape:
        index = [*map(int, np.unravel_index(index[-1], weight.data.shape))]
    return f"holds {spelled(values[position])} at {index}"


def _amax(weight: Weight, tile: Tile, buffers: Buffers) -> float:
    return arithmetic.amax(read_values(weight, tile, buffers))


def _copy(source: Stored, target: Stored, start: int, size: int, buffers: Buffers) -> Tally:
    chunk = read_into(source, start, buffers.take("source", size))
    write_from(target, start, chunk)
    if not Weight.dense(source).has_values:
        return Tally()
    values = arithmetic.as_raw(chunk, source.dtype)
    return Tally(not_finite=arithmetic.compare(values, values).not_finite)


def _expand(step: Step, tile: Tile, buffers: Buffers) -> Tally:
    coded = tiles.read_coded(step.source, tile, buffers, "source")
    values = arithmetic.decode(coded, step.target.data.dtype, buffers, "result")
    if arithmetic.compare(values, values).not_finite:
        raise _not_finite(step, tile, values, buffers)
    tiles.write_dense(step.target, tile, values, buffers)
    if values.dtype.name != "float16":
        return Tally()
    # Only float16 has less range than the scales, so that small weights can vanish.
    return arithmetic.compare(arithmetic.decode(coded, FLOAT32, buffers, "source"), values)


def _quantize(step: Step, tile: Tile, largest: float | None, buffers: Buffers) -> Tally:
    values = read_values(step.source, tile, buffers)
    return _store(step, tile, values, _encode(step, values, largest, buffers), buffers)


def _convert(step: Step, tile: Tile, largest: float | None, buffers: Buffers) -> Tally:
    form = step.target.format
    assert form is not None
    before = tiles.read_coded(step.source, tile, buffers, "source")
    values = arithmetic.decode(before, FLOAT32, buffers, "source")
    if form == before.format:
        after = before._replace(divides=step.target.divides)
        if before.global_scale is not None and after.divides != before.divides:
            after = after._replace(global_scale=_reciprocal(before.global_scale))
    elif not step.keeps_codes:
        after = _encode(step, values, largest, buffers)
    else:
        after = _rescale(step, before, values, largest, buffers)
    return _store(step, tile, values, after, buffers)


def _rescale(
    step: Step, before: Coded, values: RawArray, largest: float | None, buffers: Buffers
) -> Coded:
    """Keeps the codes of each block whose scale the new format can hold."""
    form = step.target.format
    assert form is not None
    grid = form.grid(*values.shape)
    scales = arithmetic.scale_values(before)
    scales = arithmetic.repeat_scales(scales, before.format, form.block, grid)
    if form.scale == "float":
        return Coded(form, before.codes, scales)
    if largest is not None:
        # The global scale becomes a power of two that takes the largest block scale to 256.
        exponent = math.frexp(largest / 3)[1] - 1 - 8
        largest, scales = math.ldexp(_NVFP4_RANGE, exponent), np.ldexp(scales, -exponent)
    after = _encode(step, values, largest, buffers)
    table = _byte_scale_values(form)
    nearest = np.minimum(np.searchsorted(table, scales), len(table) - 1).astype(np.uint8)
    kept = table[nearest] == scales
    np.copyto(after.scales, nearest, where=kept)
    np.copyto(
        after.codes.reshape(*grid, -1), before.codes.reshape(*grid, -1), where=kept[..., None]
    )
    return after


def _byte_scale_values(form: Format) -> Array:
    """The finite scales, in ascending order, which is that of their bytes."""
    if form.has_global_scale:
        return arithmetic.code_values(E4M3)[:0x7F]
    return arithmetic.powers_of_two()[:0xFF]


def _encode(step: Step, values: RawArray, largest: float | None, buffers: Buffers) -> Coded:
    form, divides = step.target.format, step.target.divides
    assert form is not None
    return arithmetic.encode(values, form, step.choice, buffers, largest=largest, divides=divides)


def _store(step: Step, tile: Tile, values: RawArray, coded: Coded, buffers: Buffers) -> Tally:
    """Writes a tile, and measures what a loader will read back."""
    result = arithmetic.decode(coded, FLOAT32, buffers, "result")
    tally = arithmetic.compare(values, result)
    if tally.not_finite:
        raise _not_finite(step, tile, result, buffers)
    tiles.write_coded(step.target, tile, coded)
    if step.converts and tally.noise:
        differs = arithmetic.widen(values) != arithmetic.widen(result)
        return tally._replace(changed=int(np.count_nonzero(differs)))
    return tally


def _carry_input_scale(source: Weight, target: Weight, buffers: Buffers) -> Tally:
    assert source.input_scale and target.input_scale
    scale = tiles.read_number(source.input_scale)
    write_from(
        target.input_scale, 0, scale if source.divides == target.divides else _reciprocal(scale)
    )
    return Tally()


def _reciprocal(scale: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.float32(1) / scale


def _not_finite(step: Step, tile: Tile, result: RawArray, buffers: Buffers) -> CheckpointError:
    source = step.source
    values = arithmetic.widen(read_values(source, tile, buffers))
    position = first_not_finite(values)
    advice = "; `ferrule check` looks for a faulty scale" if source.format else ""
    if position is None:
        position = first_not_finite(arithmetic.widen(result)) or (0, 0)
        advice = f", which is out of range for {step.target.storage}"
    fault = describe(source, tile, values, position)
    return CheckpointError(f"{source.data.path}: {source.name} {fault}{advice}")

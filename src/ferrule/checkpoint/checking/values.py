"""Faults in a weight's values and block scales, alone or beside the original's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ferrule.checkpoint.checking import other_dtypes
from ferrule.checkpoint.files.io import Array, Buffers
from ferrule.checkpoint.findings import (
    LEAST_SNR_DB,
    Finding,
    spelled,
)
from ferrule.checkpoint.model import tiles
from ferrule.checkpoint.model.tiles import Tile
from ferrule.checkpoint.model.values import (
    describe,
    expand,
    first_nonfinite,
    read_quantized,
    read_values,
    scale_values,
    tensor_scale,
)
from ferrule.checkpoint.model.weight import Weight
from ferrule.checkpoint.parallel.workers import Task
from ferrule.core.memory import RawArray
from ferrule.quant.formats import FLOAT32
from ferrule.quant.ops.amax import amax
from ferrule.quant.ops.measure import ErrorStats, measure
from ferrule.quant.quantized import Quantized

# An inverted scale turns an amax of a into 448^2 / a, or for NVFP4 into 2688^2 / a.
IMPLAUSIBLE = {False: 4096.0, True: 32768.0}


class TileResult(NamedTuple):
    """What one tile holds. It travels between ranks as JSON."""

    stats: ErrorStats
    largest: float
    #: The fields of a Finding.
    fault: tuple[Any, ...] | None


def value_error(weight: Weight, buffers: Buffers) -> Finding | None:
    """What `check` finds in one weight that has no original."""
    seen = [task.work(buffers) for task in tile_tasks(weight, None)]
    return find_fault(weight, None, seen, ErrorStats(), LEAST_SNR_DB)


def _aligned(*weights: Weight) -> list[Weight]:
    """The weights as matrices of one shape."""
    if any(weight.within for weight in weights):
        return [*weights]
    if not any(weight.format for weight in weights):
        return [weight.flat() for weight in weights]
    transposed = any(weight.transposed for weight in weights)
    return [w if w.format else Weight.dense(w.data, transposed=transposed) for w in weights]


def tile_tasks(weight: Weight, original: Weight | None) -> Iterator[Task[TileResult]]:
    if original or not other_dtypes.is_exact(weight):
        weights = _aligned(weight, original) if original else _aligned(weight)
        for tile in tiles.cut(*weights):
            yield Task(weight.name, tile.elements, partial(_inspect, weights, tile))


def _inspect(weights: list[Weight], tile: Tile, buffers: Buffers) -> TileResult:
    weight, values, fault = weights[0], None, None
    if weight.format:
        q = read_quantized(weight, tile, buffers, "result")
        fault = _scale_fault(weight, tile, q)
        values = expand(q, FLOAT32, buffers, "result")

    def numbers() -> list[Array]:
        purposes = zip(weights, ("result", "source"), strict=False)
        return [other_dtypes.read_numbers(w, tile, buffers, purpose) for w, purpose in purposes]

    largest = float(amax(values).to_float32()[0]) if values else 0.0
    if all(w.has_values for w in weights):
        values = values or tiles.read_dense(weight, tile, buffers, "result")
        reference = read_values(weights[1], tile, buffers) if weights[1:] else values
        stats = measure(reference, values)
    else:
        arrays = numbers()
        stats = other_dtypes.compare(arrays[-1], arrays[0])
    if stats.nonfinite and not fault:
        fault = _value_fault(weight, tile, *numbers())
    stats = stats._replace(nonfinite=stats.nonfinite if fault else 0)
    return TileResult(stats, largest, fault)


def _value_fault(
    weight: Weight, tile: Tile, values: Array, reference: Array | None = None
) -> tuple[str, str, str] | None:
    shown = np.abs(values) if np.iscomplexobj(values) else values
    # Masks are stored as -inf, and an original's own faults are not this checkpoint's.
    position = first_nonfinite(shown if weight.format else np.nan_to_num(shown, nan=np.nan))
    if position is not None:
        return "values", weight.name, describe(weight, tile, shown, position)
    if reference is None:
        return None
    differs = (
        (np.isinf(values) | np.isinf(reference)) & (values != reference) & ~np.isnan(reference)
    )
    if differs.any():
        position = tuple(map(int, np.argwhere(differs)[0]))
        message = f"{describe(weight, tile, shown, position)}, unlike the original"
        return "original", weight.name, message
    return None


def _scale_fault(weight: Weight, tile: Tile, q: Quantized) -> tuple[str, str, str] | None:
    assert weight.format is not None and weight.scale is not None
    if weight.global_scale:
        number = float(tensor_scale(q)[0])
        if not 0 < number < math.inf:
            message = f"is {spelled(number)}, and must be positive and finite"
            return "scale", weight.global_scale.name, message
    scales = scale_values(q)
    if scales.min() >= 0 and scales.max() < math.inf:
        return None
    position = first_nonfinite(np.where(scales < 0, np.nan, scales))
    assert position is not None
    index = tile.cells(weight.format.block).locate(weight, position)
    return "scale", weight.scale.name, f"holds {spelled(scales[position])} at {index}"


def find_fault(
    weight: Weight,
    original: Weight | None,
    seen: list[TileResult],
    stats: ErrorStats,
    least_db: float,
) -> Finding | None:
    if fault := next((result.fault for result in seen if result.fault), None):
        return Finding("error", *fault)
    largest = max((result.largest for result in seen), default=0.0)
    scale = weight.global_scale or weight.scale
    is_huge = largest > IMPLAUSIBLE[weight.global_scale is not None]
    if scale and is_huge and (original is None or stats.snr_db < 0):
        message = f"looks inverted: it makes values of {weight.name} as large as {largest:.3g}"
        return Finding("error", "scale", scale.name, message)
    if stats.changed and any(map(other_dtypes.is_exact, (weight, original or weight))):
        unit = "bytes" if other_dtypes.is_packed(weight) else "values"
        message = f"differs from the original in {stats.changed:,} of its {unit}"
        return Finding("error", "original", weight.name, message)
    if original is None or stats.snr_db >= least_db:
        return None
    cause = ": its nibbles are swapped" if _has_swapped_nibbles(weight, original, least_db) else ""
    message = f"is far from the original, with a signal-to-noise of {stats.snr_db:.1f} dB{cause}"
    return Finding("error", "original", weight.name, message)


def _has_swapped_nibbles(weight: Weight, original: Weight, least_db: float) -> bool:
    if not (weight.format and weight.format.is_packed and original.has_values):
        return False
    weight, original = _aligned(weight, original)
    tile, buffers = next(tiles.cut(weight, original)), Buffers()
    q = read_quantized(weight, tile, buffers, "result")
    q.data = RawArray(q.data.bits << 4 | q.data.bits >> 4, q.data.dtype)
    values = expand(q, FLOAT32, buffers, "result")
    stats = measure(read_values(original, tile, buffers), values)
    return bool(stats.signal) and stats.snr_db >= least_db

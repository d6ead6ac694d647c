"""`check`: reads every value of a checkpoint, and compares it with the original's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ferrule.checkpoint.checking import metadata, other_dtypes
from ferrule.checkpoint.checking.loaders import verdicts
from ferrule.checkpoint.dialects import kv_cache
from ferrule.checkpoint.dialects.libraries import assumptions
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.history import calibrations
from ferrule.checkpoint.files.io import Array, Buffers
from ferrule.checkpoint.files.source import Location
from ferrule.checkpoint.findings import (
    LEAST_CALIBRATED_SNR_DB,
    LEAST_SNR_DB,
    CheckedTensor,
    Finding,
    spelled,
)
from ferrule.checkpoint.loaders import named as named_loaders
from ferrule.checkpoint.model import stacks, tiles
from ferrule.checkpoint.model.families import Role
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
from ferrule.checkpoint.parallel.coordinator import TIMEOUT
from ferrule.checkpoint.parallel.ranks import joined
from ferrule.checkpoint.parallel.workers import Progress, Task, Workers
from ferrule.checkpoint.reports import CheckReport
from ferrule.core.memory import RawArray
from ferrule.quant.formats import FLOAT32
from ferrule.quant.ops.amax import amax
from ferrule.quant.ops.measure import ErrorStats, measure
from ferrule.quant.quantized import Quantized

# An inverted scale turns an amax of a into 448^2 / a, or for NVFP4 into 2688^2 / a.
IMPLAUSIBLE = {False: 4096.0, True: 32768.0}
_CALIBRATED_ROLES = (Role.LINEAR, Role.STACKED)


class _Seen(NamedTuple):
    """In one tile."""

    stats: ErrorStats
    largest: float
    #: The fields of a Finding.
    fault: tuple[Any, ...] | None


def check(
    source: Location,
    against: Location | None = None,
    *,
    loaders: Iterable[str] = (),
    progress: Progress | None = None,
    distributed: bool = False,
    timeout: float = TIMEOUT,
) -> CheckReport:
    """Looks for what makes a checkpoint load silently and then generate garbage.

    Faults are returned; only a file that cannot be read at all raises. Whatever keeps
    one of `loaders` from loading it rightly is an error.
    """
    named = named_loaders(loaders)
    with joined(distributed, timeout) as coordinator:
        model = Model(source)
        original = None if against is None else Model.readable(against)
        coordinator.agree(
            {
                "command": "check",
                "source's tensors": model.source.digest(),
                "original's tensors": original and original.source.digest(),
            }
        )
        findings = metadata.all_findings(model)
        sources = [model.source, original.source] if original else [model.source]
        findings += [Finding("warning", "index", "", note) for s in sources for note in s.notes]
        stored = model
        if original:
            model, original = _comparable(model, original)
        findings += [Finding("warning", "config", "", note) for note in assumptions(model)]
        pairs = [(weight, _partner(weight, original)) for weight in model.weights.values()]
        tasks = [task for pair in pairs for task in _tasks(*pair)]
        workers = Workers(coordinator, sum(task.elements for task in tasks), progress)
        seen: dict[str, list[_Seen]] = defaultdict(list)
        for name, result in workers.share(tasks, range(coordinator.size)):
            seen[name].append(_Seen._make(result))
        for opened in sources:
            opened.require_unchanged()
    tensors = []
    is_calibrated = original and calibrations(model.source) != calibrations(original.source)
    measured_anew = {*kv_cache.scale_names(model)} if is_calibrated else set()
    for weight, partner in pairs:
        was_moved = is_calibrated and model.architecture.role(weight.name) in _CALIBRATED_ROLES
        least = LEAST_CALIBRATED_SNR_DB if was_moved else LEAST_SNR_DB
        if weight.name in measured_anew:
            least = -math.inf
        stats = ErrorStats()
        for result in seen[weight.name]:
            stats = stats.plus(ErrorStats(*result.stats))
        snr = (-math.inf if stats.nonfinite else stats.snr_db) if partner else None
        if finding := _judge(weight, partner, seen[weight.name], stats, least):
            findings.append(finding)
        is_quantized = weight.format is not None
        tensors.append(
            CheckedTensor(weight.name, weight.dense_shape, weight.storage, is_quantized, snr)
        )
    findings += _unmatched(model, original) if original else ()
    # Unlike scales of fused weights harm only the loaders that fuse them, which say so themselves.
    is_sound = all(f.severity != "error" or f.kind == "fused" for f in findings)
    judged = verdicts(stored, named)
    findings += judged.findings
    findings.sort(key=lambda finding: finding.severity)
    tensors.sort(key=lambda tensor: (tensor.snr_db is None, tensor.snr_db))
    return CheckReport(
        model.source.label,
        original.source.label if original else None,
        model.dialect.name if model.dialect else None,
        tuple(findings),
        tuple(tensors),
        judged.loads_in if is_sound else (),
        judged.fails_in,
    )


def value_error(weight: Weight, buffers: Buffers) -> Finding | None:
    """What `check` finds in one weight that has no original."""
    seen = [task.work(buffers) for task in _tasks(weight, None)]
    return _judge(weight, None, seen, ErrorStats(), LEAST_SNR_DB)


def _comparable(model: Model, original: Model) -> tuple[Model, Model]:
    """The two with like names and shapes for what they only store differently."""
    ours, theirs = (stacks.orders_of(m.weights.values(), m.architecture) for m in (model, original))
    if any({ours[name], theirs[name]} == {False, True} for name in ours.keys() & theirs.keys()):
        model, original = model.unstacked(), original.unstacked()
    else:  # One of the two may have the experts stacked, and the other not.
        model, original = model.unstacked(original.weights), original.unstacked(model.weights)
    return model, kv_cache.named_like(original, model)


def _partner(weight: Weight, original: Model | None) -> Weight | None:
    """The original of `weight`, if the two can be compared."""
    other = original.weights.get(weight.name) if original else None
    return other if other and not _mismatch(weight, other) else None


def _mismatch(weight: Weight, other: Weight) -> str | None:
    """Why a weight cannot be compared with its original."""
    if weight.dense_shape != other.dense_shape:
        return (
            f"has shape {list(weight.dense_shape)}, and in the original {list(other.dense_shape)}"
        )
    if weight.format and other.format and weight.transposed != other.transposed:
        return "has its blocks along another axis than the original's; dequantize one of the two"
    is_packed = other_dtypes.is_packed(weight) or other_dtypes.is_packed(other)
    if is_packed and weight.storage != other.storage:
        return f"is {weight.storage}, and in the original {other.storage}"
    return None


def _aligned(*weights: Weight) -> list[Weight]:
    """The weights as matrices of one shape."""
    if any(weight.within for weight in weights):
        return [*weights]
    if not any(weight.format for weight in weights):
        return [weight.flat() for weight in weights]
    transposed = any(weight.transposed for weight in weights)
    return [w if w.format else Weight.dense(w.data, transposed=transposed) for w in weights]


def _tasks(weight: Weight, partner: Weight | None) -> Iterator[Task[_Seen]]:
    if partner or not other_dtypes.is_exact(weight):
        weights = _aligned(weight, partner) if partner else _aligned(weight)
        for tile in tiles.cut(*weights):
            yield Task(weight.name, tile.elements, partial(_inspect, weights, tile))


def _inspect(weights: list[Weight], tile: Tile, buffers: Buffers) -> _Seen:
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
    return _Seen(stats, largest, fault)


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


def _judge(
    weight: Weight, partner: Weight | None, seen: list[_Seen], stats: ErrorStats, least_db: float
) -> Finding | None:
    if fault := next((result.fault for result in seen if result.fault), None):
        return Finding("error", *fault)
    largest = max((result.largest for result in seen), default=0.0)
    scale = weight.global_scale or weight.scale
    is_huge = largest > IMPLAUSIBLE[weight.global_scale is not None]
    if scale and is_huge and (partner is None or stats.snr_db < 0):
        message = f"looks inverted: it makes values of {weight.name} as large as {largest:.3g}"
        return Finding("error", "scale", scale.name, message)
    if stats.changed and any(map(other_dtypes.is_exact, (weight, partner or weight))):
        unit = "bytes" if other_dtypes.is_packed(weight) else "values"
        message = f"differs from the original in {stats.changed:,} of its {unit}"
        return Finding("error", "original", weight.name, message)
    if partner is None or stats.snr_db >= least_db:
        return None
    cause = ": its nibbles are swapped" if _has_swapped_nibbles(weight, partner, least_db) else ""
    message = f"is far from the original, with a signal-to-noise of {stats.snr_db:.1f} dB{cause}"
    return Finding("error", "original", weight.name, message)


def _has_swapped_nibbles(weight: Weight, partner: Weight, least_db: float) -> bool:
    if not (weight.format and weight.format.is_packed and partner.has_values):
        return False
    weight, partner = _aligned(weight, partner)
    tile, buffers = next(tiles.cut(weight, partner)), Buffers()
    q = read_quantized(weight, tile, buffers, "result")
    q.data = RawArray(q.data.bits << 4 | q.data.bits >> 4, q.data.dtype)
    values = expand(q, FLOAT32, buffers, "result")
    stats = measure(read_values(partner, tile, buffers), values)
    return bool(stats.signal) and stats.snr_db >= least_db


def _unmatched(model: Model, original: Model) -> Iterator[Finding]:
    known = {finding.tensor.removesuffix("_packed") for finding in model.unreadable}
    # A dequantized model has none of the cache's scales.
    cache = {*kv_cache.scale_names(model), *kv_cache.scale_names(original)}
    known |= cache
    for name, other in original.weights.items():
        weight = model.weights.get(name)
        if weight is None and name not in known:
            finding = Finding("error", "original", name, "is in the original, but missing here")
            is_tied = original.architecture.role(name) is Role.TIED_HEAD
            yield replace(finding, severity="warning") if is_tied else finding
        elif weight and (message := _mismatch(weight, other)):
            yield Finding("error", "original", name, message)
    for name in sorted(model.weights.keys() - original.weights.keys() - cache):
        yield Finding("warning", "original", name, "is not in the original")

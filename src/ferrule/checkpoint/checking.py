"""`check`: reads every value of a checkpoint, and compares it with the original's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ferrule.checkpoint import arithmetic, audit, tiles
from ferrule.checkpoint.architecture import Role
from ferrule.checkpoint.arithmetic import FLOAT32, Coded
from ferrule.checkpoint.files import Buffers
from ferrule.checkpoint.model import Model
from ferrule.checkpoint.reports import CheckedTensor, CheckReport, Finding, Tally, spelled
from ferrule.checkpoint.source import Location
from ferrule.checkpoint.steps import describe, first_not_finite, read_values
from ferrule.checkpoint.team import TIMEOUT, joined
from ferrule.checkpoint.tiles import Tile
from ferrule.checkpoint.weight import Weight
from ferrule.checkpoint.workers import Progress, Task, Workers

#: FP4 keeps about 18 dB and FP8 about 31. Swapped nibbles give -3.
LEAST_SNR_DB = 10.0
# An inverted scale turns an amax of a into 448^2 / a, or for NVFP4 into 2688^2 / a.
_IMPLAUSIBLE = {False: 4096.0, True: 32768.0}


class _Seen(NamedTuple):
    """In one tile."""

    tally: Tally
    largest: float
    #: The fields of a Finding.
    fault: tuple[Any, ...] | None


def check(
    source: Location,
    against: Location | None = None,
    *,
    progress: Progress | None = None,
    distributed: bool = False,
    timeout: float = TIMEOUT,
) -> CheckReport:
    """Looks for what makes a checkpoint load silently and then generate garbage.

    Faults are returned; only a file that cannot be read at all raises.
    """
    with joined(distributed, timeout) as team:
        model = Model(source)
        original = None if against is None else Model.readable(against)
        team.agree(
            {
                "command": "check",
                "source's tensors": model.source.digest(),
                "original's tensors": original and original.source.digest(),
            }
        )
        findings = audit.all_findings(model)
        findings += [Finding("warning", "index", "", note) for note in model.source.notes]
        pairs = [(weight, _partner(weight, original)) for weight in model.weights.values()]
        tasks = [task for pair in pairs for task in _tasks(*pair)]
        workers = Workers(team, sum(task.elements for task in tasks), progress)
        seen: dict[str, list[_Seen]] = defaultdict(list)
        for name, result in workers.share(tasks, range(team.size)):
            seen[name].append(_Seen._make(result))
    tensors = []
    for weight, partner in pairs:
        tally = Tally()
        for result in seen[weight.name]:
            tally = tally.plus(Tally._make(result.tally))
        snr = (-math.inf if tally.not_finite else tally.snr_db) if partner else None
        if finding := _judge(weight, partner, seen[weight.name], tally):
            findings.append(finding)
        is_quantized = weight.format is not None
        tensors.append(
            CheckedTensor(weight.name, weight.dense_shape, weight.storage, is_quantized, snr)
        )
    findings += _unmatched(model, original) if original else ()
    findings.sort(key=lambda finding: finding.severity)
    tensors.sort(key=lambda tensor: (tensor.snr_db is None, tensor.snr_db))
    return CheckReport(
        model.source.label,
        original.source.label if original else None,
        model.dialect.name if model.dialect else None,
        tuple(findings),
        tuple(tensors),
    )


def _partner(weight: Weight, original: Model | None) -> Weight | None:
    """The original of `weight`, if the two can be compared."""
    other = original.weights.get(weight.name) if original else None
    if other is None or other.dense_shape != weight.dense_shape:
        return None
    if weight.format and other.format and weight.transposed != other.transposed:
        return None
    return other if weight.has_values and other.has_values else None


def _aligned(*weights: Weight) -> list[Weight]:
    """The weights as matrices of one shape."""
    if not any(weight.format for weight in weights):
        return [weight.flat() for weight in weights]
    transposed = any(weight.transposed for weight in weights)
    return [w if w.format else Weight.dense(w.data, transposed=transposed) for w in weights]


def _tasks(weight: Weight, partner: Weight | None) -> Iterator[Task[_Seen]]:
    if weight.has_values:
        weights = _aligned(weight, partner) if partner else _aligned(weight)
        for tile in tiles.cut(*weights):
            yield Task(weight.name, tile.elements, partial(_inspect, weights, tile))


def _inspect(weights: list[Weight], tile: Tile, buffers: Buffers) -> _Seen:
    weight, fault = weights[0], None
    if weight.format:
        coded = tiles.read_coded(weight, tile, buffers, "result")
        fault = _scale_fault(weight, tile, coded)
        values = arithmetic.decode(coded, FLOAT32, buffers, "result")
    else:
        values = tiles.read_dense(weight, tile, buffers, "result")
    reference = read_values(weights[1], tile, buffers) if weights[1:] else values
    tally = arithmetic.compare(reference, values)
    if tally.not_finite and not fault:
        widened = arithmetic.widen(values)
        # Masks are stored as -inf, and an original's own faults are not this checkpoint's.
        position = first_not_finite(
            widened if weight.format else np.nan_to_num(widened, nan=np.nan)
        )
        if position is not None:
            fault = "values", weight.name, describe(weight, tile, widened, position)
    tally = tally._replace(not_finite=tally.not_finite if fault else 0)
    return _Seen(tally, arithmetic.amax(values) if weight.format else 0.0, fault)


def _scale_fault(weight: Weight, tile: Tile, coded: Coded) -> tuple[str, str, str] | None:
    assert weight.scale is not None
    if weight.global_scale and coded.global_scale is not None:
        number = float(coded.global_scale[0])
        if not 0 < number < math.inf:
            message = f"is {spelled(number)}, and must be positive and finite"
            return "scale", weight.global_scale.name, message
    scales = arithmetic.scale_values(coded)
    if scales.min() >= 0 and scales.max() < math.inf:
        return None
    position = first_not_finite(np.where(scales < 0, np.nan, scales))
    assert position is not None
    index = tile.cells(coded.format.block).locate(weight, position)
    return "scale", weight.scale.name, f"holds {spelled(scales[position])} at {index}"


def _judge(
    weight: Weight, partner: Weight | None, seen: list[_Seen], tally: Tally
) -> Finding | None:
    if fault := next((result.fault for result in seen if result.fault), None):
        return Finding("error", *fault)
    largest = max((result.largest for result in seen), default=0.0)
    scale = weight.global_scale or weight.scale
    is_huge = largest > _IMPLAUSIBLE[weight.global_scale is not None]
    if scale and is_huge and (partner is None or tally.snr_db < 0):
        message = f"looks inverted: it makes values of {weight.name} as large as {largest:.3g}"
        return Finding("error", "scale", scale.name, message)
    if partner is None or tally.snr_db >= LEAST_SNR_DB:
        return None
    cause = ": its nibbles are swapped" if _has_swapped_nibbles(weight, partner) else ""
    message = f"is far from the original, with a signal-to-noise of {tally.snr_db:.1f} dB{cause}"
    return Finding("error", "original", weight.name, message)


def _has_swapped_nibbles(weight: Weight, partner: Weight) -> bool:
    if not (weight.format and weight.format.is_packed):
        return False
    weight, partner = _aligned(weight, partner)
    tile, buffers = next(tiles.cut(weight, partner)), Buffers()
    coded = tiles.read_coded(weight, tile, buffers, "result")
    swapped = coded._replace(codes=coded.codes << 4 | coded.codes >> 4)
    values = arithmetic.decode(swapped, FLOAT32, buffers, "result")
    tally = arithmetic.compare(read_values(partner, tile, buffers), values)
    return bool(tally.signal) and tally.snr_db >= LEAST_SNR_DB


def _unmatched(model: Model, original: Model) -> Iterator[Finding]:
    known = {finding.tensor.removesuffix("_packed") for finding in model.unreadable}
    for name, other in original.weights.items():
        weight = model.weights.get(name)
        if weight is None and name not in known:
            finding = Finding("error", "original", name, "is in the original, but missing here")
            is_tied = original.architecture.role(name) is Role.TIED_HEAD
            yield replace(finding, severity="warning") if is_tied else finding
        elif weight and weight.dense_shape != other.dense_shape:
            shapes = f"{list(weight.dense_shape)}, and in the original {list(other.dense_shape)}"
            yield Finding("error", "original", name, f"has shape {shapes}")
    for name in sorted(model.weights.keys() - original.weights.keys()):
        yield Finding("warning", "original", name, "is not in the original")

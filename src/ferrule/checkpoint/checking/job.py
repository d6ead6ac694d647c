"""`check`: pairs each weight with its original, and gathers all findings into a report."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ferrule.checkpoint.checking import metadata, other_dtypes
from ferrule.checkpoint.checking.loaders import verdicts
from ferrule.checkpoint.checking.values import TileResult, find_fault, tile_tasks
from ferrule.checkpoint.dialects import kv_cache
from ferrule.checkpoint.dialects.libraries import assumptions
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.history import calibrations
from ferrule.checkpoint.files.source import Location
from ferrule.checkpoint.findings import (
    LEAST_CALIBRATED_SNR_DB,
    LEAST_SNR_DB,
    CheckedTensor,
    Finding,
)
from ferrule.checkpoint.loaders import named as named_loaders
from ferrule.checkpoint.model import stacks
from ferrule.checkpoint.model.families import Role
from ferrule.checkpoint.model.weight import Weight
from ferrule.checkpoint.parallel.coordinator import TIMEOUT
from ferrule.checkpoint.parallel.ranks import joined
from ferrule.checkpoint.parallel.workers import Progress, Workers
from ferrule.checkpoint.reports import CheckReport
from ferrule.quant.ops.measure import ErrorStats

_CALIBRATED_ROLES = (Role.LINEAR, Role.STACKED)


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
        pairs = [(weight, _reference_of(weight, original)) for weight in model.weights.values()]
        tasks = [task for pair in pairs for task in tile_tasks(*pair)]
        workers = Workers(coordinator, sum(task.elements for task in tasks), progress)
        seen: dict[str, list[TileResult]] = defaultdict(list)
        for name, result in workers.share(tasks, range(coordinator.size)):
            seen[name].append(TileResult._make(result))
        for opened in sources:
            opened.require_unchanged()
    tensors = []
    is_calibrated = original and calibrations(model.source) != calibrations(original.source)
    measured_anew = {*kv_cache.scale_names(model)} if is_calibrated else set()
    for weight, reference in pairs:
        was_moved = is_calibrated and model.architecture.role(weight.name) in _CALIBRATED_ROLES
        least = LEAST_CALIBRATED_SNR_DB if was_moved else LEAST_SNR_DB
        if weight.name in measured_anew:
            least = -math.inf
        stats = ErrorStats()
        for result in seen[weight.name]:
            stats = stats.plus(ErrorStats(*result.stats))
        snr = (-math.inf if stats.nonfinite else stats.snr_db) if reference else None
        if finding := find_fault(weight, reference, seen[weight.name], stats, least):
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


def _comparable(model: Model, original: Model) -> tuple[Model, Model]:
    """The two with like names and shapes for what they only store differently."""
    ours, theirs = (stacks.orders_of(m.weights.values(), m.architecture) for m in (model, original))
    if any({ours[name], theirs[name]} == {False, True} for name in ours.keys() & theirs.keys()):
        model, original = model.unstacked(), original.unstacked()
    else:  # One of the two may have the experts stacked, and the other not.
        model, original = model.unstacked(original.weights), original.unstacked(model.weights)
    return model, kv_cache.named_like(original, model)


def _reference_of(weight: Weight, original: Model | None) -> Weight | None:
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

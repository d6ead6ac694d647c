"""The jobs that write a checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping

from ferrule.checkpoint import dialects
from ferrule.checkpoint.checking.sources import value_warnings
from ferrule.checkpoint.conversion import calibrated
from ferrule.checkpoint.conversion.audience import Audience
from ferrule.checkpoint.conversion.budget import average_bits
from ferrule.checkpoint.conversion.defaults import NAMED_FORMATS, RULES
from ferrule.checkpoint.conversion.plan import (
    Draft,
    Plan,
    declared,
    draft_quantize,
    plan_convert,
    plan_dequantize,
)
from ferrule.checkpoint.conversion.steps import Step
from ferrule.checkpoint.conversion.writer import Writer, file_names
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.source import Location
from ferrule.checkpoint.files.staging import Staging
from ferrule.checkpoint.findings import LEAST_CALIBRATED_SNR_DB, LEAST_SNR_DB, Finding, grouped
from ferrule.checkpoint.parallel.coordinator import TIMEOUT
from ferrule.checkpoint.parallel.ranks import joined
from ferrule.checkpoint.parallel.workers import Progress
from ferrule.checkpoint.reports import Action, Report, TensorReport
from ferrule.core.dtypes import DType, DTypeLike
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import CheckpointError, DTypeError, either
from ferrule.quant.formats import FLOAT_TYPES, NVFP4, Format
from ferrule.quant.ops.measure import ErrorStats
from ferrule.quant.recipes import Recipe


def quantize(
    source: Location,
    destination: Location,
    recipe: Recipe | str,
    *,
    rule: str | None = None,
    recipe_for: Mapping[str, str] | None = None,
    ignore: Iterable[str] = (),
    dialect: str | None = None,
    dynamic_activations: bool = False,
    loaders: Iterable[str] = (),
    servers_only: bool = False,
    calibrate: bool = False,
    text: Location | None = None,
    tokens: int | None = None,
    bits: float | None = None,
    kv_cache: str | None = None,
    trust_remote_code: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    distributed: bool = False,
    timeout: float = TIMEOUT,
) -> Report:
    """Quantizes the linear layers of a file, a folder or a hub id, quantized already or not.

    A `Recipe` gives the codes of `ferrule.quantize`, except to weights that share a scale. A name
    takes the converter's own default rule, or `rule`, and rounds float scales to the model's type.
    `recipe_for` maps patterns of weights to the names of other recipes, which take `rule` if they
    have it. Each of `loaders` loads the result, or it is refused. The dialect is compressed-tensors
    unless one is named, or mxfp4 for gpt-oss in MXFP4.
    `progress` is called with the elements done and their total, from 0 again in each stage of a
    calibration. With `distributed`, every rank that torchrun started makes this call, and one that
    is silent for `timeout` seconds fails it. A failure raises `CheckpointError`.

    `calibrate` runs the model on `tokens` tokens of the file `text`, or of its own writing, and
    chooses the codes that change its output least. `bits` is then the average size of a quantized
    value, within which some weights are kept in FP8. `kv_cache="fp8"` adds the cache's scales.
    """
    is_named = dialect is not None
    dialect = dialects.DEFAULT_DIALECT if dialect is None else dialect
    format, written = choose(recipe, rule, dialect), dialects.named(dialect)
    given = recipe if isinstance(recipe, Recipe) else None
    if given and (RULES[format] or given._rule.name != "amax"):
        rule = given._rule.name
    patterns = [ignore] if isinstance(ignore, str) else [*ignore]
    formats_for = {p: choose(name, None, dialect) for p, name in (recipe_for or {}).items()}
    if not all(isinstance(name, str) for name in (recipe_for or {}).values()):
        raise CheckpointError("recipe_for takes the names of recipes, such as 'fp8'")
    audience = Audience.asked(loaders, servers_only)
    calibration = calibrated.asked(
        format,
        written,
        calibrate=calibrate,
        text=text,
        tokens=tokens,
        bits=bits,
        kv_cache=kv_cache,
        trust_remote_code=trust_remote_code,
        dynamic_activations=dynamic_activations,
        distributed=distributed,
    )

    def draft(model: Model) -> Draft:
        return draft_quantize(
            model,
            format,
            rule,
            given,
            formats_for,
            written if is_named else None,
            patterns,
            dynamic_activations,
            audience,
        )

    def plan(model: Model) -> Plan:
        return declared(draft(model))

    if calibration is None:
        return run(plan, source, destination, dry_run, overwrite, progress, distributed, timeout)
    model = Model.readable(source)
    staging = Staging(destination, model.source, overwrite=overwrite)
    job = calibrated.Job(draft(model), calibration, bits)
    if dry_run:
        return _preview(job.preview(), staging)
    finished, writer = job.run(staging, progress)
    return _report(finished, staging, writer.stats_by_name, writer.resumed)


def dequantize(
    source: Location,
    destination: Location,
    dtype: DTypeLike | None = None,
    *,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    distributed: bool = False,
    timeout: float = TIMEOUT,
) -> Report:
    """Expands each quantized weight to `dtype`, or to bfloat16. Other tensors are copied.

    A `dtype` that is given also becomes the config's. The markers and configs of the source's
    dialect are dropped, and so are the scales of inputs and of the KV cache.
    """
    plan = functools.partial(plan_dequantize, element=None if dtype is None else dense_dtype(dtype))
    return run(plan, source, destination, dry_run, overwrite, progress, distributed, timeout)


def convert(
    source: Location,
    destination: Location,
    dialect: str,
    *,
    dynamic_activations: bool = False,
    loaders: Iterable[str] = (),
    servers_only: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    distributed: bool = False,
    timeout: float = TIMEOUT,
) -> Report:
    """Rewrites a quantized checkpoint in another dialect, and counts the values that change."""
    written, audience = dialects.named(dialect), Audience.asked(loaders, servers_only)

    def plan(model: Model) -> Plan:
        return plan_convert(model, written, dynamic_activations, audience)

    return run(plan, source, destination, dry_run, overwrite, progress, distributed, timeout)


def choose(recipe: Recipe | str, rule: str | None, dialect: str) -> Format:
    """The format of `recipe`, if the rule and the dialect go with it."""
    if isinstance(recipe, Recipe):
        if rule is not None or recipe._rule.is_delayed:
            problem = "has its own rule" if rule else "needs the maxima of earlier tensors"
            raise CheckpointError(f"{recipe!r} {problem}; pass a name such as 'fp8' instead")
        format = recipe._format
    elif isinstance(recipe, str) and recipe.lower() in NAMED_FORMATS:
        format = NAMED_FORMATS[recipe.lower()]
    else:
        raise CheckpointError(f"unknown recipe {recipe!r}; choose from {either(NAMED_FORMATS)}")
    if rule is not None and rule not in RULES[format]:
        rules = f"its rules are {', '.join(RULES[format])}" if RULES[format] else "it has no rules"
        raise CheckpointError(f"{format.name} has no rule {rule!r}; {rules}")
    writes = dialects.named(dialect).writes
    if format not in writes:
        names = ", ".join(known.name for known in writes)
        raise CheckpointError(f"the {dialect} dialect holds {names}, and not {format.name}")
    return format


def dense_dtype(dtype: DTypeLike) -> DType:
    found = find_dtype(dtype)
    if found not in FLOAT_TYPES:
        raise DTypeError(f"dtype is expected to be {either(FLOAT_TYPES)}, but got {found}")
    return found


def run(
    make_plan: Callable[[Model], Plan],
    source: Location | Model,
    destination: Location,
    dry_run: bool,
    overwrite: bool,
    progress: Progress | None,
    distributed: bool,
    timeout: float,
) -> Report:
    with joined(distributed, timeout) as coordinator:
        model = source if isinstance(source, Model) else Model.readable(source)
        staging = Staging(destination, model.source, overwrite=overwrite)
        plan = make_plan(model)
        coordinator.agree({"dry run": dry_run})
        if dry_run:
            return _preview(plan, staging)
        plan.warnings += value_warnings(model, coordinator)
        writer = Writer(plan, staging, coordinator, progress)
        writer.run()
        plan.warnings += writer.warnings
    return _report(plan, staging, writer.stats_by_name, writer.resumed)


def _preview(plan: Plan, staging: Staging) -> Report:
    plan.warnings += staging.preview(file_names(plan))
    return _report(plan, staging, None, 0)


def _report(
    plan: Plan, staging: Staging, stats_by_name: Mapping[str, ErrorStats] | None, resumed: int
) -> Report:
    tensors = [
        _tensor_report(step, stats_by_name[step.source.name] if stats_by_name else None)
        for step in plan.steps
    ]
    measured = (
        [stats_by_name[s.source.name] for s in plan.steps if s.target.format]
        if stats_by_name
        else []
    )
    return Report(
        command=plan.settings["command"],
        source=plan.model.source.label,
        destination=staging.label,
        dialect=plan.settings.get("dialect"),
        recipe=plan.settings.get("recipe"),
        rule=plan.settings.get("rule"),
        dry_run=stats_by_name is None,
        bytes_before=sum(tensor.bytes_before for tensor in tensors),
        bytes_after=sum(tensor.bytes_after for tensor in tensors),
        snr_db=functools.reduce(ErrorStats.plus, measured).snr_db if measured else None,
        resumed_shards=resumed,
        dropped=tuple(plan.dropped),
        warnings=(*plan.warnings, *(_value_warnings(plan, stats_by_name) if stats_by_name else ())),
        tensors=tuple(tensors),
        loads_in=plan.loads_in,
        calibrated=bool(plan.settings.get("calibrated")),
        bits=average_bits(plan.steps),
    )


def _tensor_report(step: Step, stats: ErrorStats | None) -> TensorReport:
    source, target = step.source, step.target
    measured = stats if target.format else None
    expanded: Action = "dequantized" if source.format else "added" if step.is_new else "copied"
    return TensorReport(
        name=source.name,
        shape=source.dense_shape,
        action=("converted" if step.converts else "quantized") if target.format else expanded,
        format_before=source.storage,
        format_after=target.storage,
        bytes_before=0 if step.is_new else source.size,
        bytes_after=target.size,
        snr_db=measured.snr_db if measured else None,
        changed=measured.changed if measured and step.converts else None,
        reason=step.reason,
        calibrated=step.calibrated is not None,
    )


def _value_finding(step: Step, stats: ErrorStats) -> Finding | None:
    if stats.nonfinite:
        message = f"was copied as it is, with {stats.nonfinite:,} NaN or infinite values"
        return Finding("warning", "values", step.source.name, message)
    if stats.snr_db < (LEAST_CALIBRATED_SNR_DB if step.calibrated else LEAST_SNR_DB):
        cause = "its values are out of that format's range"
        if step.calibrated:
            cause = "calibration moved it far, or its values are out of that format's range"
        message = (
            f"is ruined in {step.target.storage}, with a signal-to-noise of "
            f"{stats.snr_db:.1f} dB: {cause}"
        )
        return Finding("warning", "original", step.source.name, message)
    return None


def _value_warnings(plan: Plan, stats_by_name: Mapping[str, ErrorStats]) -> Iterable[str]:
    findings = (_value_finding(step, stats_by_name[step.source.name]) for step in plan.steps)
    yield from map(str, grouped(filter(None, findings)))
    moved = [
        step.source.name
        for step in plan.steps
        if step.source.format == step.target.format == NVFP4
        and stats_by_name[step.source.name].changed
    ]
    if moved:
        yield (
            f"the global scale of {len(moved)} weights, such as {moved[0]}, does not invert "
            "exactly in float32: codes and block scales are unchanged, and values move "
            "only in their last float32 bits"
        )

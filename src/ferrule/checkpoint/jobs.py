"""The jobs that write a checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ferrule.checkpoint import dialects
from ferrule.checkpoint.formats import DENSE, NVFP4, RECIPES, RULES, Format
from ferrule.checkpoint.model import Model
from ferrule.checkpoint.planning import Plan, plan_convert, plan_dequantize, plan_quantize
from ferrule.checkpoint.reports import (
    LEAST_SNR_DB,
    Action,
    Finding,
    Report,
    Tally,
    TensorReport,
    grouped,
)
from ferrule.checkpoint.source import Location
from ferrule.checkpoint.staging import Staging
from ferrule.checkpoint.steps import Step
from ferrule.checkpoint.team import TIMEOUT, joined
from ferrule.checkpoint.workers import Progress
from ferrule.checkpoint.writing import Writer, file_names
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import CheckpointError, DTypeError


def quantize(
    source: Location,
    destination: Location,
    recipe: str,
    *,
    rule: str | None = None,
    ignore: Iterable[str] = (),
    dialect: str = dialects.DEFAULT_DIALECT,
    dynamic_activations: bool = False,
    servers_only: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    distributed: bool = False,
    timeout: float = TIMEOUT,
) -> Report:
    """Quantizes the linear layers of a file, a folder or a hub id, quantized already or not.

    `progress` is called with the elements done and their total. With `distributed`, every rank
    that torchrun started makes this call, and one that is silent for `timeout` seconds fails it.
    """
    form, written = choose(recipe, rule, dialect), dialects.named(dialect)
    patterns = [ignore] if isinstance(ignore, str) else [*ignore]

    def plan(model: Model) -> Plan:
        return plan_quantize(
            model, form, rule, written, patterns, dynamic_activations, servers_only
        )

    return _run(plan, source, destination, dry_run, overwrite, progress, distributed, timeout)


def dequantize(
    source: Location,
    destination: Location,
    dtype: Any = None,
    *,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    distributed: bool = False,
    timeout: float = TIMEOUT,
) -> Report:
    """Expands each quantized weight to `dtype`, or to bfloat16. Other tensors are copied."""
    plan = functools.partial(plan_dequantize, element=None if dtype is None else dense_dtype(dtype))
    return _run(plan, source, destination, dry_run, overwrite, progress, distributed, timeout)


def convert(
    source: Location,
    destination: Location,
    dialect: str,
    *,
    dynamic_activations: bool = False,
    servers_only: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    distributed: bool = False,
    timeout: float = TIMEOUT,
) -> Report:
    """Rewrites a quantized checkpoint in another dialect, and counts the values that change."""
    written = dialects.named(dialect)

    def plan(model: Model) -> Plan:
        return plan_convert(model, written, dynamic_activations, servers_only)

    return _run(plan, source, destination, dry_run, overwrite, progress, distributed, timeout)


def choose(recipe: str, rule: str | None, dialect: str) -> Format:
    """The format that `recipe` names, if the rule and the dialect go with it."""
    form = RECIPES.get(recipe.lower()) if isinstance(recipe, str) else None
    if form is None:
        raise CheckpointError(f"no loader knows the recipe {recipe!r}; use {', '.join(RECIPES)}")
    if rule is not None and rule not in RULES.get(form, ()):
        rules = f"its rules are {', '.join(RULES[form])}" if form in RULES else "it has no rules"
        raise CheckpointError(f"{form.name} has no rule {rule!r}; {rules}")
    writes = dialects.named(dialect).writes
    if form not in writes:
        names = ", ".join(known.name for known in writes)
        raise CheckpointError(f"the {dialect} dialect holds {names}, and not {form.name}")
    return form


def dense_dtype(dtype: Any) -> str:
    name = find_dtype(dtype).name
    if name not in DENSE:
        raise DTypeError(f"dtype is expected to be one of {', '.join(DENSE)}, but got {name}")
    return name


def _run(
    make_plan: Callable[[Model], Plan],
    source: Location,
    destination: Location,
    dry_run: bool,
    overwrite: bool,
    progress: Progress | None,
    distributed: bool,
    timeout: float,
) -> Report:
    with joined(distributed, timeout) as team:
        model = Model.readable(source)
        staging = Staging(destination, model.source, overwrite=overwrite)
        plan = make_plan(model)
        team.agree({"dry run": dry_run})
        if dry_run:
            plan.warnings += staging.preview(file_names(plan))
            return _report(plan, staging, None, 0)
        writer = Writer(plan, staging, team, progress)
        writer.run()
        plan.warnings += writer.warnings
    return _report(plan, staging, writer.tallies, writer.resumed)


def _report(
    plan: Plan, staging: Staging, tallies: Mapping[str, Tally] | None, resumed: int
) -> Report:
    tensors = [_tensor_report(step, tallies and tallies[step.source.name]) for step in plan.steps]
    measured = [tallies[s.source.name] for s in plan.steps if s.target.format] if tallies else []
    return Report(
        command=plan.settings["command"],
        source=plan.model.source.label,
        destination=staging.label,
        dialect=plan.settings.get("dialect"),
        recipe=plan.settings.get("recipe"),
        rule=plan.settings.get("rule"),
        dry_run=tallies is None,
        bytes_before=sum(tensor.bytes_before for tensor in tensors),
        bytes_after=sum(tensor.bytes_after for tensor in tensors),
        snr_db=functools.reduce(Tally.plus, measured).snr_db if measured else None,
        resumed_shards=resumed,
        dropped=tuple(plan.dropped),
        warnings=(*plan.warnings, *(_value_warnings(plan, tallies) if tallies else ())),
        tensors=tuple(tensors),
    )


def _tensor_report(step: Step, tally: Any) -> TensorReport:
    source, target = step.source, step.target
    measured = tally if target.format else None
    expanded: Action = "dequantized" if source.format else "copied"
    return TensorReport(
        name=source.name,
        shape=source.dense_shape,
        action=("converted" if step.converts else "quantized") if target.format else expanded,
        format_before=source.storage,
        format_after=target.storage,
        bytes_before=source.size,
        bytes_after=target.size,
        snr_db=measured.snr_db if measured else None,
        changed=measured.changed if measured and step.converts else None,
        reason=step.reason,
    )


def _harm(step: Step, tally: Tally) -> Finding | None:
    if tally.not_finite:
        message = f"was copied as it is, with {tally.not_finite:,} NaN or infinite values"
        return Finding("warning", "values", step.source.name, message)
    if tally.snr_db < LEAST_SNR_DB:
        message = (
            f"is ruined in {step.target.storage}, with a signal-to-noise of "
            f"{tally.snr_db:.1f} dB: its values are out of that format's range"
        )
        return Finding("warning", "original", step.source.name, message)
    return None


def _value_warnings(plan: Plan, tallies: Mapping[str, Tally]) -> Iterable[str]:
    harms = (_harm(step, tallies[step.source.name]) for step in plan.steps)
    yield from map(str, grouped(filter(None, harms)))
    moved = [
        step.source.name
        for step in plan.steps
        if step.source.format == step.target.format == NVFP4 and tallies[step.source.name].changed
    ]
    if moved:
        yield (
            f"the global scale of {len(moved)} weights, such as {moved[0]}, does not invert "
            "exactly in float32: codes and block scales are unchanged, and values move "
            "only in their last float32 bits"
        )

"""When stacked experts are written one by one, and when single experts are stacked again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ferrule.checkpoint import dialects
from ferrule.checkpoint.conversion.steps import Step
from ferrule.checkpoint.dialects.base import Dialect
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.loaders.transformers import needs_single_experts
from ferrule.checkpoint.model import stacks
from ferrule.checkpoint.model.families import Architecture, expert_layer
from ferrule.quant.formats import Format


def best_dialect(model: Model, format: Format, usual: Dialect) -> Dialect:
    """Loaders read gpt-oss's experts, which are nearly all of it, in its own dialect alone."""
    own = dialects.named("mxfp4")
    return own if model.architecture.family == "gpt_oss" and format in own.writes else usual


def keep_stacks(steps: Sequence[Step], architecture: Architecture, dialect: Dialect) -> list[Step]:
    """Copies a layer's stacks as they are unless all of its experts are quantized."""
    if needs_single_experts(architecture, dialect):
        return [*steps]
    # Once vLLM has met a stack of Llama 4's, it takes all later experts for stacks.
    is_all_or_none = stacks.layout_of(architecture) is stacks.LLAMA4

    def group(step: Step) -> str:
        return "" if is_all_or_none else expert_layer(step.source.name)

    reasons = {group(s): s.reason for s in steps if s.source.within and not s.target.format}
    kept = []
    for step in steps:
        within = step.source.within
        if within is None or group(step) not in reasons:
            kept.append(step)
        elif within.is_first:
            plain = within.stack.expanded(architecture.dtype)
            kept.append(Step(within.stack, plain, reason=reasons[group(step)]))
    return kept


def restack(steps: Sequence[Step], architecture: Architecture) -> list[Step]:
    """Makes unquantized targets the stacks that the family's plain model reads."""
    layout = stacks.layout_of(architecture)
    if layout is None or layout.is_merged_on_loading:
        return [*steps]
    homes = {step.target.name: step.source.data.path for step in steps}
    slices = stacks.restacked((step.target for step in steps), layout, homes)
    return [replace(step, target=slices.get(step.target.name, step.target)) for step in steps]

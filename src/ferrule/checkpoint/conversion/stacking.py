"""When stacked experts are written one by one, and when single experts are stacked again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ferrule.checkpoint import dialects
from ferrule.checkpoint.conversion import selection
from ferrule.checkpoint.conversion.steps import Step
from ferrule.checkpoint.dialects.base import Dialect
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.loaders.transformers import needs_single_experts
from ferrule.checkpoint.model import stacks
from ferrule.checkpoint.model.families import Architecture, expert_layer
from ferrule.core.errors import CheckpointError
from ferrule.quant.formats import Format


def best_dialect(
    model: Model,
    format: Format,
    formats_for: Mapping[str, Format],
    ignore: Sequence[str],
    dynamic_inputs: bool,
    warnings: list[str],
) -> Dialect:
    """Loaders read gpt-oss's experts, which are nearly all of it, in its own dialect alone."""
    usual, own = dialects.named(dialects.DEFAULT_DIALECT), dialects.named("mxfp4")
    if model.architecture.family != "gpt_oss" or format not in own.writes:
        return usual
    experts = {*filter(model.architecture.is_transposed_stack, model.weights)}
    if experts <= selection.ignored_names(model, ignore, []):
        return usual
    if not dynamic_inputs and all(other in own.writes for other in formats_for.values()):
        return own
    flag = "--dynamic-activations" if dynamic_inputs else "--recipe-for"
    warnings.append(
        f"{flag} needs the {usual.name} dialect, in which gpt-oss's experts stay unquantized; "
        f"without that flag they get {format.name}"
    )
    return usual


def unstacked(model: Model) -> Model:
    """The model with a weight for each expert. Refuses stacks whose axes cannot be told apart."""
    for name, transposed in stacks.orders_of(model.weights.values(), model.architecture).items():
        if transposed is None:
            raise CheckpointError(
                f"{model.source.label}: cannot tell whether {name}, of shape "
                f"{list(model.weights[name].dense_shape)}, is [experts, in, out] or [experts, out, "
                "in]; the layer's gate_up_proj and down_proj must fit each other and hidden_size"
            )
    return model.unstacked()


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


def restack(steps: Sequence[Step], architecture: Architecture, warnings: list[str]) -> list[Step]:
    """Makes unquantized targets the stacks that the family's plain model reads."""
    layout = stacks.layout_of(architecture)
    if layout is None or layout.is_merged_on_loading:
        return [*steps]
    homes = {step.target.name: step.source.data.path for step in steps}
    targets, has_choice = [step.target for step in steps], stacks.has_either_order(architecture)
    slices = stacks.restacked(targets, layout, has_choice or bool(layout.transposed), homes)
    made = (weight.within.stack for weight in slices.values() if weight.within)
    if has_choice and any(stack.rows == stack.columns for stack in made):
        slices = stacks.restacked(targets, layout, False, homes)
        warnings.append(
            "the experts are stacked as [experts, out, in], which vLLM does not load: "
            "transformers would misread this model's square stacks in vLLM's order"
        )
    return [replace(step, target=slices.get(step.target.name, step.target)) for step in steps]

"""Which calibrated scales of layers' inputs a conversion carries over."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.checkpoint.checking.activations import is_sound
from ferrule.checkpoint.conversion.selection import Decision
from ferrule.checkpoint.conversion.steps import Step
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.model.weight import Weight
from ferrule.quant.formats import FP8, FP8_CHANNEL, NVFP4, Format


def carried_formats(
    model: Model, decisions: Sequence[Decision], dynamic_inputs: bool
) -> set[Format]:
    """The formats whose weights keep them: a config declares them for all of a format or none."""
    formats = {NVFP4} if dynamic_inputs else {NVFP4, FP8, FP8_CHANNEL}
    formats &= {decision.format for decision in decisions}
    for decision in decisions:
        if decision.format in formats and not _can_carry(model, decision.weight, decision.format):
            formats.remove(decision.format)
    return formats


def loss_warnings(steps: Sequence[Step]) -> list[str]:
    lost = [
        step.source.input_scale.name
        for step in steps
        if step.source.input_scale and step.target.format and not step.target.input_scale
    ]
    if not lost:
        return []
    return [
        f"the calibrated input scales of {len(lost):,} layers, such as {lost[0]}, are left out: "
        "they are kept where all layers of a format keep that format and have a sound one"
    ]


def _can_carry(model: Model, weight: Weight, format: Format) -> bool:
    scale, declaration = weight.input_scale, model.declaration
    if scale is None or weight.format != format:
        return False
    if format != NVFP4 and not (declaration and declaration.has_static_inputs(weight.module)):
        return False
    experts = weight.within.stack.matrices if weight.within else 1
    return scale.count in (1, experts) and is_sound(scale)

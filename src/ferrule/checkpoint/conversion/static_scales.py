"""Turns the maxima that calibration saw into the scales of layers' inputs and of the KV cache."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ferrule.checkpoint.conversion.plan import Draft
from ferrule.checkpoint.conversion.steps import Step
from ferrule.checkpoint.dialects import kv_cache
from ferrule.checkpoint.files.io import Array
from ferrule.checkpoint.findings import listed
from ferrule.checkpoint.model import in_memory
from ferrule.checkpoint.model.families import fused_group, loading_unit
from ferrule.checkpoint.model.weight import Weight
from ferrule.quant.formats import E4M3, FLOAT32, NVFP4

# Between these, a scale and its reciprocal are normal numbers.
_LEAST_AMAX, _GREATEST_AMAX = 2.0**-64, 2.0**64
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")


def with_inputs(
    draft: Draft, amax_of: Callable[[str], float | None], rarely_run: Container[str] = ()
) -> Draft:
    """Gives an input scale to each weight that needs one, if its layer ran.

    `amax_of` answers by a weight's name. The experts in `rarely_run` saw too few tokens for their
    own maximum to be trusted.
    """
    dialect = draft.dialect

    def needs_scale(step: Step) -> bool:
        format = step.target.format
        if format is None:
            return False
        return draft.dynamic_inputs if format == NVFP4 else dialect.needs_input_scale(format)

    scaled = [*filter(needs_scale, draft.steps)]
    seen = {step.source.module: amax_of(step.source.name) for step in scaled}
    of_group, of_siblings = _largest(seen, fused_group), _largest(seen, _siblings)
    amaxes: dict[str, float | None] = {}
    for weight in (step.source for step in scaled):
        own = None if weight.name in rarely_run else of_group.get(fused_group(weight.module))
        amaxes[weight.module] = own or of_siblings.get(_siblings(weight.module))
    shared = _largest(amaxes, fused_group)
    # A server loads a layer's experts in one way, so that they all have a scale or none has.
    idle = {loading_unit(module) for module, amax in amaxes.items() if amax is None}
    changed, weight_only, unscaled = {}, [], []
    for step in scaled:
        source, format = step.source, step.target.format
        assert format is not None
        amax = shared.get(fused_group(source.module))
        if format == NVFP4 and loading_unit(source.module) in idle:
            amax = None
            weight_only.append(source.module)
        elif amax is None:
            amax = E4M3.max
            unscaled.append(source.module)
        target = dialect.store(source, format, input_scale=amax is not None)
        largest_code = target.largest_input_code
        scale = None if amax is None else _scale(amax, largest_code, target.input_divides)
        changed[source.name] = replace(step, target=target, input_scale=scale)
    warnings = [*draft.warnings]
    if weight_only:
        warnings.append(
            f"{len(weight_only):,} layers keep their activations unquantized, as calibration gave "
            f"them no input, or only zeros or values that are not finite: {listed(weight_only)}"
        )
    if unscaled:
        warnings.append(_unscaled("inputs", unscaled))
    steps = [changed.get(step.source.name, step) for step in draft.steps]
    return draft._replace(steps=steps, warnings=warnings)


def with_cache(draft: Draft, amaxes_of: Callable[[int], Sequence[float | None]]) -> Draft:
    """Adds the cache's scales, in place of the source's. `amaxes_of` answers by a layer's index."""
    model, dialect = draft.model, draft.dialect
    old = {scale.weight.name for scale in kv_cache.scales(model)}
    steps = [step for step in draft.steps if step.source.name not in old]
    unscaled = []
    for attention in kv_cache.attention_layers(model):
        for kind, amax in zip("kv", amaxes_of(attention.layer), strict=True):
            name = kv_cache.scale_name(model, dialect, attention.module, kind)
            if amax is None:
                unscaled.append(name)
            number = in_memory.tensor(name, _scale(amax or E4M3.max, E4M3.max, False), FLOAT32)
            # It goes to the shard that has the layer.
            place = attention.keys.data
            scale = Weight.dense(
                replace(number, shape=dialect.scalar_shape, path=place.path, offset=place.offset)
            )
            steps.append(Step(scale, scale, is_new=True))
    warnings = [*draft.warnings, *([_unscaled("keys or values", unscaled)] if unscaled else [])]
    return draft._replace(steps=steps, warnings=warnings, fp8_cache=True)


def _siblings(module: str) -> str:
    """The same layer of all experts has one name."""
    return _EXPERT_NUMBER.sub("*", fused_group(module))


def _largest(amaxes: dict[str, float | None], group: Callable[[str], str]) -> dict[str, float]:
    largest: dict[str, float] = defaultdict(float)
    for module, amax in amaxes.items():
        if amax is not None:
            largest[group(module)] = max(largest[group(module)], amax)
    return largest


def _scale(amax: float, largest_code: float, divides: bool) -> Array:
    amax = min(max(amax, _LEAST_AMAX), _GREATEST_AMAX)
    return np.array([largest_code / amax if divides else amax / largest_code], np.float32)


def _unscaled(what: str, names: Iterable[str]) -> str:
    return (
        f"calibration saw no {what} that are finite and not all zero for {listed(names)}; "
        "their scale is 1, which rounds them to FP8 as they are"
    )

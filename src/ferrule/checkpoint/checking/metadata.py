"""The faults that show in headers, configs and single numbers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from ferrule.checkpoint.checking import activations
from ferrule.checkpoint.dialects import DEFAULT_DIALECT, libraries
from ferrule.checkpoint.dialects.comfyui import MARKER, ComfyUI
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.findings import Finding, grouped, pattern
from ferrule.checkpoint.model.families import Role, fused_group
from ferrule.checkpoint.model.tiles import read_number
from ferrule.checkpoint.model.weight import Weight
from ferrule.quant.formats import E8M0

# Every loader quantizes these unless the config excludes them.
_USUAL_LAYER = re.compile(
    r"(.*\.)?layers\.\d+\.(self_attn|mlp(\.experts(\.\d+)?)?)\.([qkvo]|gate|up|gate_up|down)_proj"
)


def all_findings(model: Model) -> list[Finding]:
    return [
        *model.unreadable,
        *_index(model),
        *_undeclared(model),
        *_stale_markers(model),
        *_unquantized(model),
        *_loaders(model),
        *fused_scales(model),
        *activations.all_findings(model),
    ]


def reading_notes(model: Model) -> list[str]:
    """What was overlooked in order to read the checkpoint: all that `check` would call an error."""
    stale = [f"the index is stale, so the shards were trusted: {n}" for n in summary(_index(model))]
    errors = [f for f in all_findings(model) if f.severity == "error" and f.kind != "index"]
    faults = [f"in the source, {finding}" for finding in grouped(errors)]
    return [*model.source.notes, *libraries.assumptions(model), *stale, *faults]


def summary(findings: Iterable[Finding]) -> list[str]:
    """One line for all of `findings`, if there are any."""
    found = [*findings]
    more = f" (and {len(found) - 1} more like it)" if len(found) > 1 else ""
    return [f"{finding}{more}" for finding in found[:1]]


def fused_scales(model: Model) -> Iterator[Finding]:
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for weight in model.weights.values():
        # Only the dialects that Ferrule writes go to servers.
        is_served = model.dialect is not None and bool(model.dialect.writes)
        if is_served and weight.global_scale and weight.global_scale.count == 1:
            number = float(read_number(weight.global_scale)[0])
            groups[fused_group(weight.module)][weight.global_scale.name] = number
    for group in groups.values():
        (first, expected), *others = group.items()
        for name, number in others:
            if number != expected:
                message = (
                    f"is {number:.9g} and {first} is {expected:.9g}, but servers fuse the two "
                    "weights under one global scale; `ferrule quantize` gives them one"
                )
                yield Finding("error", "fused", name, message)


def _index(model: Model) -> Iterator[Finding]:
    if index := model.source.index:
        for name, message in index.disagreements(model.source.tensors):
            yield Finding("error", "index", name, message)


def _undeclared(model: Model) -> Iterator[Finding]:
    """Weights whose codes a loader would take for values."""
    for weight in model.weights.values():
        if weight.format is None:
            continue
        if model.declaration is None and model.source.config and model.is_stored:
            message = f"is {weight.storage}, but config.json has no quantization_config"
            yield Finding("error", "config", weight.name, message)
        elif model.declaration and not model.declaration.formats(weight.module):
            message = f"is {weight.storage}, but the config calls it unquantized"
            yield Finding("error", "config", weight.name, message)


def _stale_markers(model: Model) -> Iterator[Finding]:
    for marker in model.markers:
        weight = model.weights.get(marker.name.removesuffix(MARKER) + ".weight")
        if weight and not (weight.format and isinstance(model.dialect, ComfyUI)):
            message = f"marks {weight.name} as quantized for ComfyUI, which it is not"
            yield Finding("error", "config", marker.name, message)


def _unquantized(model: Model) -> Iterator[Finding]:
    """Weights whose scales a loader would look for in vain."""
    if model.declaration is None or model.dialect is None or not model.dialect.writes:
        return
    architecture, formats = model.architecture, model.declaration.formats
    may_be_unlisted = _unlisted_layers(model)
    expected = Role.STACKED if model.dialect.stacks_experts else Role.LINEAR
    for weight in model.weights.values():
        is_expected = weight.format is None and architecture.role(weight.name) is expected
        if is_expected and (declared := formats(weight.module)):
            message = f"is {weight.storage}, but the config says {declared[0].name}"
            if may_be_unlisted(weight.module):
                message += (
                    "; it loads only where the model's own code leaves this layer unquantized"
                )
                yield Finding("warning", "config", weight.name, message)
            else:
                yield Finding("error", "config", weight.name, message)
    head = model.weights.get("lm_head.weight")
    is_dense = head.format is None if head else architecture.has_head
    if is_dense and model.dialect.name == DEFAULT_DIALECT and formats("lm_head"):
        message = "is not quantized, but the config does not list it under ignore"
        yield Finding("error", "config", "lm_head.weight", message)


def _unlisted_layers(model: Model) -> Callable[[str], bool]:
    """Tells the layers that releases leave unquantized without listing them in the config.

    These are draft layers, and layers of a family's own that are plain throughout, such as
    DeepSeek's indexer. A compressed-tensors config is derived from the model, and lists those.
    """
    groups = {fused_group(weight.module) for weight in model.weights.values() if weight.format}
    kinds = {*map(pattern, groups)}
    lists_all = model.dialect is not None and model.dialect.name == DEFAULT_DIALECT

    def may_be_unlisted(module: str) -> bool:
        group = fused_group(module)
        if model.is_draft_layer(module):
            return group not in groups
        is_usual = _USUAL_LAYER.fullmatch(module) is not None
        return not (lists_all or is_usual or pattern(group) in kinds)

    return may_be_unlisted


def _loaders(model: Model) -> Iterator[Finding]:
    for weight in model.weights.values():
        if (
            weight.format
            and model.dialect
            and model.dialect.writes
            and (finding := _loader_finding(model, weight))
        ):
            yield finding


def _loader_finding(model: Model, weight: Weight) -> Finding | None:
    assert model.dialect and weight.format and weight.scale
    role = model.architecture.role(weight.name)
    if role.is_misread:
        return Finding("error", "loader", weight.name, f"is quantized, but is {role.value}")
    if weight.scale.dtype is E8M0 and model.dialect.name == DEFAULT_DIALECT:
        message = "is typed F8_E8M0, which loaders misread in this dialect; they expect U8"
        return Finding("error", "loader", weight.scale.name, message)
    if role is Role.ROUTER:
        return Finding("warning", "loader", weight.name, f"is quantized, but is {role.value}")
    return None

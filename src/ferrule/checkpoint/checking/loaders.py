"""Which loaders load a checkpoint, and why the others do not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ferrule.checkpoint.dialects.libraries import arranged_for
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.findings import Finding
from ferrule.checkpoint.loaders import LOADERS, TRANSFORMERS, VLLM
from ferrule.checkpoint.loaders.base import Description, Loader
from ferrule.checkpoint.model.families import fused_group
from ferrule.checkpoint.model.tiles import read_number
from ferrule.checkpoint.model.values import read_global_scale
from ferrule.checkpoint.model.weight import Weight
from ferrule.quant.formats import FP8


class Verdicts(NamedTuple):
    findings: list[Finding]
    loads_in: tuple[str, ...]
    #: The first reason of each loader that fails.
    fails_in: dict[str, str]


def verdicts(model: Model, named: Sequence[Loader]) -> Verdicts:
    """A named loader's limitations are errors. Those of the others matter if they are silent."""
    findings: list[Finding] = []
    if model.architecture.family is None:
        message = "needs a config.json with a model_type"
        findings += [Finding("error", "loader", "", f"{n.title} {message}") for n in named]
        return Verdicts(findings, (), {})
    if model.dialect is None or model.declaration is None:
        return Verdicts(findings, (), {})
    weights = [*model.weights.values()]
    stored = Description(
        model.architecture,
        model.dialect,
        weights,
        model.source.quantization,
        global_scales=stored_global_scales(weights),
        arranged_for=arranged_for(model),
    )
    fails_in = {}
    for loader in LOADERS.values():
        is_expected = loader is TRANSFORMERS and not named and model.dialect.name in loader.dialects
        for found in loader.limitations(stored):
            if loader.name not in fails_in:
                fails_in[loader.name] = str(found)
            if found.is_fault:
                continue
            verb = "is misread by" if found.is_silent else "does not load in"
            subject = "" if found.tensor else "the checkpoint "
            message = f"{subject}{verb} {loader.title}: {found._replace(tensor='')}"
            if loader in named:
                findings.append(Finding("error", "loader", found.tensor, message))
            elif is_expected or (found.is_silent and not named):
                findings.append(Finding("warning", "loader", found.tensor, message))
    if VLLM in named:
        has_inputs = model.dialect.has_quantized_inputs(stored.config)
        findings += unshared_scales(w for w in weights if w.format == FP8 and has_inputs(w.module))
    return Verdicts(findings, tuple(name for name in LOADERS if name not in fails_in), fails_in)


def stored_global_scales(weights: Iterable[Weight]) -> dict[str, float]:
    """Those of single matrices, by the weight's name."""
    return {
        weight.name: float(scale[0])
        for weight in weights
        if weight.format and len(weight.shape) == 2
        if (scale := read_global_scale(weight, weight.within.matrix if weight.within else 0))
        is not None
    }


def unshared_scales(weights: Iterable[Weight]) -> Iterator[Finding]:
    """Among `weights`, whose inputs are quantized, the FP8 scales that vLLM would replace."""
    firsts: dict[str, tuple[str, float]] = {}
    for weight in weights:
        if weight.format == FP8 and weight.scale and weight.scale.count == 1:
            own = weight.scale.name, float(read_number(weight.scale)[0])
            name, number = firsts.setdefault(fused_group(weight.module), own)
            if number != own[1]:
                message = (
                    f"differs from {name}, so vLLM requantizes the two weights to one scale, "
                    "which costs about 3 dB; `ferrule quantize` on the original avoids that"
                )
                yield Finding("warning", "fused", own[0], message)

"""Which loaders load a checkpoint, and why the others do not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.findings import Finding
from ferrule.checkpoint.loaders import LOADERS, TRANSFORMERS
from ferrule.checkpoint.loaders.base import Description, Loader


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
    stored = Description(model.architecture, model.dialect, weights, model.source.quantization)
    fails_in = {}
    for loader in LOADERS.values():
        is_expected = loader is TRANSFORMERS and not named and model.dialect.name in loader.dialects
        for found in loader.limitations(stored):
            if loader.name not in fails_in:
                fails_in[loader.name] = str(found)
            verb = "is misread by" if found.is_silent else "does not load in"
            subject = "" if found.tensor else "the checkpoint "
            message = f"{subject}{verb} {loader.title}: {found._replace(tensor='')}"
            if loader in named:
                findings.append(Finding("error", "loader", found.tensor, message))
            elif is_expected or (found.is_silent and not named):
                findings.append(Finding("warning", "loader", found.tensor, message))
    return Verdicts(findings, tuple(name for name in LOADERS if name not in fails_in), fails_in)

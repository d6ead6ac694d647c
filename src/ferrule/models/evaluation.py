"""Judges a checkpoint by running it beside its original."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.utils import logging

from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.history import jobs_of
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.source import Location, Source
from ferrule.checkpoint.parallel.workers import Progress
from ferrule.core.errors import CheckpointError, Code, Error
from ferrule.models import attribution, cache, classes, divergence, text
from ferrule.models.api import from_pretrained
from ferrule.models.divergence import Figures
from ferrule.models.quantizer import packed_modules
from ferrule.models.tokenizer import load_tokenizer

#: Takes a stage's title, and gives what the stage reports to.
Stage = Callable[[str], AbstractContextManager[Progress | None]]


class WeightCost(NamedTuple):
    name: str
    format: str
    bytes: int
    #: Its part of the KL divergence, or None if that was not measured.
    kl: float | None


@dataclass(frozen=True)
class Evaluation:
    source: str
    against: str
    #: None if the original wrote it.
    text: str | None
    sequences: int
    length: int
    quantized_activations: bool
    quantized_kv_cache: bool
    bytes: int
    original_bytes: int
    figures: Figures
    #: The quantized weights, if their costs were asked for.
    weights: tuple[WeightCost, ...] | None

    def to_json(self) -> Json:
        """Plain values for `json.dumps`. Infinities become None."""
        document: Json = {}
        for name, estimate in self.figures._asdict().items():
            for key, number in zip((name, f"{name}_error"), estimate, strict=True):
                document[key] = number if number is not None and math.isfinite(number) else None
        document |= {k: v for k, v in vars(self).items() if k not in ("figures", "weights")}
        document["tokens"] = self.sequences * self.length
        if self.weights is not None:
            document["weights"] = [weight._asdict() for weight in self.weights]
        return document


def evaluate(
    source: Location,
    against: Location,
    *,
    tokens: int,
    text_file: Location | None = None,
    by_weight: bool = False,
    weights_only: bool = False,
    device: str | None = None,
    trust_remote_code: bool = False,
    stage: Stage = lambda title: contextlib.nullcontext(),
    shows_progress: bool = True,
) -> Evaluation:
    """Everything that can be refused is refused before a weight is read."""
    if not shows_progress:
        logging.disable_progress_bar()
    digest = None if text_file is None else text.digest(text_file)
    stored, stored_original = Model.readable(source), Model.readable(against)
    ours, theirs = stored.source, stored_original.source
    # Any job counts, as a calibrated checkpoint may have been converted since.
    if digest and any(job.get("calibration_text") == digest for job in jobs_of(ours)):
        raise Error(
            f"{ours.label} was calibrated on {text_file}, which would flatter it; give another "
            "text, or none",
            code=Code.FAILED_PRECONDITION,
        )
    config = _shared_config(ours, theirs, trust_remote_code)
    tokenizer = _shared_tokenizer(ours, theirs, trust_remote_code)
    # A standard error needs two sequences.
    length = text.window(config, min(text.LENGTH, math.ceil(tokens / 2)))
    windows = None
    if text_file is not None:
        if tokenizer is None:
            raise _refusal(f"neither {ours.label} nor {theirs.label} has a tokenizer for the text")
        windows = _read(text_file, tokenizer, tokens, length, config)

    options: dict[str, Any] = {
        "dtype": torch.float32,
        "device_map": device or ("cuda" if torch.cuda.is_available() else "cpu"),
        "trust_remote_code": trust_remote_code,
    }
    original = from_pretrained(against, quantize_activations=False, **options)
    model = from_pretrained(source, quantize_activations=not weights_only, **options)
    has_cache = not weights_only and cache.simulate(model, stored)
    if windows is None:
        with stage("Writing text") as progress:
            windows = text.write(
                original, tokenizer, tokens, length, text.EVALUATION_SEED, progress
            )
    with stage("Comparing") as progress:
        figures = divergence.compare(model, original, windows, progress)
    if not math.isfinite(figures.kl.value):
        label = theirs.label if math.isnan(figures.original_perplexity.value) else ours.label
        raise CheckpointError(
            f"{label} computes NaN or infinity; `ferrule check` may find the cause",
            code=Code.DATA_LOSS,
        )
    weights = None
    if by_weight:
        with stage("Tracing the cost") as progress:
            costs = attribution.costs(model, original, windows, progress)
        quantized = [weight for weight in stored.weights.values() if weight.format]
        weights = tuple(WeightCost(w.name, w.storage, w.size, costs.get(w.name)) for w in quantized)
    return Evaluation(
        ours.label,
        theirs.label,
        None if text_file is None else str(text_file),
        len(windows),
        windows.shape[1],
        _quantizes_inputs(model),
        has_cache,
        sum(tensor.size for tensor in ours.tensors.values()),
        sum(tensor.size for tensor in theirs.tensors.values()),
        figures,
        weights,
    )


def _refusal(message: str) -> CheckpointError:
    return CheckpointError(message, code=Code.FAILED_PRECONDITION)


def _shared_config(ours: Source, theirs: Source, trust_remote_code: bool) -> Any:
    """The original's config, once both are known to be the same causal language model."""
    model, original = (_skeleton(source, trust_remote_code) for source in (ours, theirs))
    both = f"{ours.label} and {theirs.label}"
    sizes = [one.config.get_text_config().vocab_size for one in (model, original)]
    if sizes[0] != sizes[1]:
        raise _refusal(f"{both} have different vocabularies, of {sizes[0]} and {sizes[1]} tokens")
    names = type(model).__name__, type(original).__name__
    if names[0] != names[1]:
        raise _refusal(f"{both} have different architectures, {names[0]} and {names[1]}")
    first, second = (
        {name: [*tensor.shape] for name, tensor in one.state_dict().items()}
        for one in (model, original)
    )
    for name in first | second:
        if first.get(name) != second.get(name):
            raise _refusal(
                f"{both} have different architectures: {name} is {first.get(name, 'missing')} in "
                f"one and {second.get(name, 'missing')} in the other"
            )
    return original.config


def _skeleton(source: Source, trust_remote_code: bool) -> Any:
    cls, config = classes.causal(source, trust_remote_code)
    with torch.device("meta"):
        return cls(copy.deepcopy(config))


def _shared_tokenizer(ours: Source, theirs: Source, trust_remote_code: bool) -> Any:
    """The original's, or the other's, or None."""
    found = []
    for source in (theirs, ours):
        with contextlib.suppress(CheckpointError):
            found.append(load_tokenizer(str(source.folder), trust_remote_code))
    if len(found) == 2 and found[0].get_vocab() != found[1].get_vocab():
        raise _refusal(f"the tokenizers of {ours.label} and {theirs.label} differ in vocabulary")
    return found[0] if found else None


def _read(path: Location, tokenizer: Any, tokens: int, length: int, config: Any) -> torch.Tensor:
    windows = text.read(path, tokenizer, tokens, length)
    if len(windows) == 1 and windows.shape[1] >= 8:
        windows = text.read(path, tokenizer, tokens, windows.shape[1] // 2)
    text.require_known(windows, config, path)
    return windows


def _quantizes_inputs(model: Any) -> bool:
    modules = packed_modules(model).values()
    parts = (part for m in modules for name in m.packed_names for part in m.packed(name).parts)
    return any(part.inputs is not None for part in parts)

"""How far a model's predictions are from the original's, a few sequences at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ferrule.checkpoint.parallel.workers import Progress

#: Bounds on one batch, which has at least one sequence.
_MOST_LOGITS, _MOST_TOKENS = 1 << 25, 2048


class Estimate(NamedTuple):
    value: float
    #: The standard error over sequences, or None if there is only one.
    error: float | None


class Figures(NamedTuple):
    #: KL(original ‖ model), in nats for each token.
    kl: Estimate
    perplexity: Estimate
    original_perplexity: Estimate
    #: Far surer than the two perplexities, whose errors come from the text that they share.
    perplexity_ratio: Estimate
    #: The share of tokens at which both models find the same token likeliest.
    top1: Estimate


def compare(
    model: Any, original: Any, tokens: torch.Tensor, progress: Progress | None = None
) -> Figures:
    means = []
    for batch in batches(model, tokens, progress):
        with torch.no_grad():
            actual = predictions(model, batch)
            expected = predictions(original, batch).to(actual.device)
        following = batch[:, 1:, None].to(actual.device)
        by_token = [
            kl(actual, expected),
            -actual.gather(-1, following)[..., 0],
            -expected.gather(-1, following)[..., 0],
            (actual.argmax(-1) == expected.argmax(-1)).float(),
        ]
        means.append(torch.stack(by_token).cpu().double().mean(-1))
    divergence, loss, original_loss, agreement = torch.cat(means, 1)
    return Figures(
        _mean(divergence.clamp(min=0)),  # Rounding can leave it a little below.
        _exp(_mean(loss)),
        _exp(_mean(original_loss)),
        _exp(_mean(loss - original_loss)),
        _mean(agreement),
    )


def batches(model: Any, tokens: torch.Tensor, progress: Progress | None) -> Iterator[torch.Tensor]:
    most = min(_MOST_TOKENS, _MOST_LOGITS // model.config.get_text_config().vocab_size)
    size = max(1, most // tokens.shape[1])
    for start in range(0, len(tokens), size):
        if progress:
            progress(start, len(tokens))
        yield tokens[start : start + size]
    if progress:
        progress(len(tokens), len(tokens))


def predictions(model: Any, batch: torch.Tensor) -> torch.Tensor:
    """The log-probabilities of each token that follows another."""
    batch = batch.to(model.device)
    output = model(input_ids=batch, attention_mask=torch.ones_like(batch), use_cache=False)
    return output.logits[:, :-1].log_softmax(-1, dtype=torch.float32)


def kl(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """At each token. Some models rule tokens out with a logit of minus infinity."""
    chances = expected.exp()
    return (chances * (expected - actual).masked_fill(chances == 0, 0)).sum(-1)


def _mean(values: torch.Tensor) -> Estimate:
    error = float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else None
    return Estimate(float(values.mean()), error)


def _exp(estimate: Estimate) -> Estimate:
    value = math.inf if estimate.value > 700 else math.exp(estimate.value)
    return Estimate(value, None if estimate.error is None else value * estimate.error)

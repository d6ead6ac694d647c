"""An evaluation in words, and as a page that shows where the cost arises."""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ferrule.checkpoint import html
from ferrule.checkpoint.findings import byte_size, starred
from ferrule.models.divergence import Estimate
from ferrule.models.evaluation import Evaluation, WeightCost

HEADER = ("Measure", "Value", "Standard error")

# A cell's colour goes by how many times the average cell it costs. They darken in grey too.
_BOUNDS = (1 / 4, 1 / 2, 1, 2, 4, 8)
_COLOURS = (
    "background: #f4f8fb",
    "background: #fdf6d3",
    "background: #fde59a",
    "background: #fbbf68",
    "background: #f48c4a",
    "background: #cf3f27; color: #fff",
    "background: #7d1128; color: #fff",
)
_COSTLIEST = 10


def figure_rows(found: Evaluation) -> list[list[str]]:
    figures = found.figures
    digits = 4 if figures.kl.value >= 0.01 else 6
    return [
        _row("KL divergence", figures.kl, f".{digits}f"),
        _row("Top-1 agreement", figures.top1, ".1%"),
        _row("Perplexity", figures.perplexity, ",.2f"),
        _row("Original's perplexity", figures.original_perplexity, ",.2f"),
        _row("Ratio of the two", figures.perplexity_ratio, ".4f"),
    ]


def _row(title: str, estimate: Estimate, form: str) -> list[str]:
    return [title, *("unknown" if number is None else format(number, form) for number in estimate)]


def conditions(found: Evaluation) -> list[str]:
    activations = "quantized as declared" if found.quantized_activations else "not quantized"
    cache = "FP8" if found.quantized_kv_cache else "not quantized"
    return [
        f"{found.source} ({byte_size(found.bytes)}) against {found.against} "
        f"({byte_size(found.original_bytes)}).",
        f"Judged on {found.sequences:,} x {found.length:,} tokens "
        f"{f'of {found.text}' if found.text else 'that the original wrote'}.",
        f"Activations are {activations}, and the KV cache is {cache}.",
    ]


def render(found: Evaluation) -> str:
    parts = [
        "<h1>What quantizing cost</h1>",
        html.paragraph(" ".join(conditions(found))),
        _numbers(HEADER, figure_rows(found)),
    ]
    weights = found.weights or ()
    measured = [weight for weight in weights if weight.kl is not None]
    if _cost(measured) > 0:
        parts += _breakdown(measured, found.figures.kl.value)
    else:
        parts.append(html.paragraph("No quantized weight adds to the divergence."))
    if others := [(weight.name, weight) for weight in weights if weight.kl is None]:
        groups = _by_projection(html.by_layer(others))
        rows = ([_name(group), _formats(group), _size(group)] for group in groups)
        parts += [
            "<h2>Not measured</h2>",
            html.paragraph("The text does not reach these weights, or not through their layers."),
            _numbers(["Weights", "Format", "Size"], rows),
        ]
    return html.page(f"Evaluation of {found.source}", parts)


def _breakdown(weights: Sequence[WeightCost], kl: float) -> list[str]:
    layers = html.by_layer((weight.name, weight) for weight in weights)
    groups = [group for layer in layers.values() for group in layer.values()]
    total = _cost(weights)
    worst_layer = max(sum(map(_cost, layer.values())) for layer in layers.values())
    bounds = [bound / len(groups) for bound in _BOUNDS]
    labels = [f"under {_percent(bounds[0])}", *(f"from {_percent(bound)}" for bound in bounds)]

    def cell(group: list[WeightCost]) -> str:
        share = _cost(group) / total
        title = html.text(f"{_name(group)}: KL {_cost(group):.3g}")
        return (
            f'<td style="{_COLOURS[bisect.bisect(bounds, share)]}" title="{title}">{share:.2%}'
            f"<small>{html.text(_formats(group))}, {_size(group)}</small></td>"
        )

    def whole_layer(group: list[WeightCost]) -> str:
        width = 8 * max(_cost(group), 0) / worst_layer
        return (
            f'<td style="text-align: left"><span class="bar" style="width: {width:.2f}em"></span>'
            f"{_cost(group) / total:.1%}<small>{_size(group)}</small></td>"
        )

    ranking = functools.partial(_ranking, total)
    return [
        "<h2>Share of the KL divergence, by layer and projection</h2>",
        html.paragraph(
            "Each cell has what its weights cost at the model's output, their format and their "
            f"size. The average cell has {_percent(1 / len(groups))}. The costs are estimated from "
            f"the gradient, and add up to {total:.3g} where the measured divergence is {kl:.3g}. A "
            "negative one is noise, or an error that undoes others."
        ),
        html.legend(dict(zip(labels, _COLOURS, strict=True))),
        html.heat_map(layers, cell, whole_layer),
        "<h2>By projection</h2>",
        ranking(_by_projection(layers)),
        "<h2>The costliest weights</h2>",
        ranking([[w] for w in sorted(weights, key=lambda w: -_cost([w]))[:_COSTLIEST]]),
    ]


def _by_projection(layers: dict[str, dict[str, list[WeightCost]]]) -> list[list[WeightCost]]:
    groups: dict[tuple[str, str], list[WeightCost]] = defaultdict(list)
    for layer, projections in layers.items():
        for projection, weights in projections.items():
            groups[layer.rpartition(".")[0], projection] += weights
    return [*groups.values()]


def _ranking(total: float, groups: Iterable[list[WeightCost]]) -> str:
    rows = (
        [_name(g), _formats(g), _size(g), f"{_cost(g):.2e}", f"{_cost(g) / total:.1%}"]
        for g in sorted(groups, key=_cost, reverse=True)
    )
    return _numbers(["Weights", "Format", "Size", "KL divergence", "Share"], rows)


def _numbers(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return f'<div class="numbers">{html.table(header, (html.cells(*row) for row in rows))}</div>'


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def _cost(weights: Iterable[WeightCost]) -> float:
    return sum(weight.kl or 0 for weight in weights)


def _name(weights: Iterable[WeightCost]) -> str:
    return starred([weight.name for weight in weights]).removesuffix(".weight")


def _formats(weights: Iterable[WeightCost]) -> str:
    return " and ".join(sorted({weight.format for weight in weights}))


def _size(weights: Iterable[WeightCost]) -> str:
    return byte_size(sum(weight.bytes for weight in weights))

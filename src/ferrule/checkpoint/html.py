"""Reports as single HTML pages, with no script and nothing to fetch: their parts, and a check's."""

from __future__ import annotations

import html
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from ferrule.checkpoint.findings import CheckedTensor, Finding, decibels, printable

T = TypeVar("T")

_LAYER = re.compile(r"((?:.*?\.)??\d+)\.(.+)", re.DOTALL)
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# Signal-to-noise and hue: red for a broken weight, through yellow for FP4, to green for FP8.
_WORST_DB, _BEST_DB, _BEST_HUE = 10, 32, 130
_LEGEND = {_WORST_DB: "10 dB or less", 20: "20 dB, as in FP4", _BEST_DB: "32 dB, as in FP8"}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem; color: #1b1b1b; background: #fff }
p { max-width: 60rem }
table { border-collapse: collapse; margin-bottom: 1.5rem; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: left; border: 1px solid #ddd; overflow-wrap: anywhere }
th { background: #f4f4f4; font-weight: 600 }
small { display: block; font-size: 11px; line-height: 1.2 }
.map { overflow-x: auto }
.map th, .map td { overflow-wrap: normal; white-space: nowrap }
.map td, .numbers td + td { text-align: right }
.legend span { display: inline-block; padding: .2rem .6rem }
.bar { display: inline-block; height: .7em; margin-right: .5em; background: #555 }
.failed { color: #b00020 }
"""


def render(
    source: str,
    original: str | None,
    dialect: str | None,
    ok: bool,
    findings: Sequence[Finding],
    tensors: Sequence[CheckedTensor],
) -> str:
    verdict = "passed" if ok else "failed"
    against = f", against {original}" if original else ""
    parts = [
        f'<h1 class="{verdict}">The check {verdict}</h1>',
        paragraph(f"{source} ({dialect or 'unquantized'}){against}"),
    ]
    if findings:
        rows = (cells(f.severity, f.tensor, f.message) for f in findings)
        parts += ["<h2>Findings</h2>", table(["Severity", "Tensor", "Fault"], rows)]
    compared = [t for t in tensors if t.snr_db is not None]
    if compared:
        shown = [t for t in compared if t.quantized or t.snr_db != math.inf] or compared
        parts += [
            "<h2>Signal-to-noise by layer and projection, in dB</h2>",
            paragraph(
                "Sound weights of one format have nearly one colour, so this map shows only "
                "broken ones. ferrule eval --report draws what each costs at the model's output."
            ),
            legend({label: _colour(snr_db) for snr_db, label in _LEGEND.items()}),
            heat_map(by_layer((tensor.name, tensor) for tensor in shown), _heat),
        ]
    else:
        parts.append("<p>The heat map needs the original: check with --against.</p>")
    rows = (cells(t.name, str(list(t.shape)), t.format, decibels(t.snr_db)) for t in tensors)
    parts += ["<h2>Tensors</h2>", table(["Tensor", "Shape", "Format", "Signal-to-noise"], rows)]
    return page(f"Check of {source}", parts)


def _heat(tensors: Sequence[CheckedTensor]) -> str:
    """`tensors` come worst first, so a cell that stands for many experts shows their worst."""
    worst = tensors[0]
    assert worst.snr_db is not None
    value = decibels(worst.snr_db).removesuffix(" dB")
    return f'<td style="{_colour(worst.snr_db)}" title="{text(worst.name)}">{value}</td>'


def _colour(snr_db: float) -> str:
    share = min(max((snr_db - _WORST_DB) / (_BEST_DB - _WORST_DB), 0), 1)
    return f"background: hsl({share * _BEST_HUE:.0f} 75% 76%)"


def page(title: str, parts: Iterable[str]) -> str:
    head = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>{text(title)}</title><style>{_STYLE}</style></head><body>",
    ]
    return "\n".join([*head, *parts, "</body></html>\n"])


def by_layer(weights: Iterable[tuple[str, T]]) -> dict[str, dict[str, list[T]]]:
    """Groups named things by layer and projection. The experts of a layer fall together."""
    layers: dict[str, dict[str, list[T]]] = defaultdict(lambda: defaultdict(list))
    for name, weight in weights:
        module = name.removesuffix(".weight")
        found = _LAYER.fullmatch(module)
        layer, projection = (found[1], _NUMBER.sub("*", found[2])) if found else ("other", module)
        layers[layer][projection].append(weight)
    return {layer: dict(sorted(layers[layer].items())) for layer in sorted(layers, key=_by_number)}


def heat_map(
    layers: Mapping[str, Mapping[str, list[T]]],
    cell: Callable[[list[T]], str],
    total: Callable[[list[T]], str] | None = None,
) -> str:
    """`cell` draws a projection, and `total` a last cell for the whole layer."""
    # Only layers with the same projections share a table, as empty cells would grow quadratically.
    tables: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for layer, groups in layers.items():
        last = total([one for group in groups.values() for one in group]) if total else ""
        row = f"<th>{text(layer)}</th>{''.join(map(cell, groups.values()))}{last}"
        tables[tuple(groups)].append(row)
    end = ["Whole layer"] if total else []
    parts = (table(["Layer", *projections, *end], rows) for projections, rows in tables.items())
    return f'<div class="map">{"".join(parts)}</div>'


def _by_number(layer: str) -> tuple[str, int, str]:
    stack, _, number = layer.rpartition(".")
    return stack, len(number), number


def legend(styles: Mapping[str, str]) -> str:
    swatches = (f'<span style="{style}">{text(label)}</span>' for label, style in styles.items())
    return f'<p class="legend">{"".join(swatches)}</p>'


def table(header: Sequence[str], rows: Iterable[str]) -> str:
    lines = ("".join(f"<th>{text(title)}</th>" for title in header), *rows)
    return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


def cells(*texts: str) -> str:
    return "".join(f"<td>{text(one)}</td>" for one in texts)


def paragraph(content: str) -> str:
    return f"<p>{text(content)}</p>"


def text(content: str) -> str:
    return html.escape(printable(content))

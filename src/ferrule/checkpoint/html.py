"""A check's report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ferrule.checkpoint.findings import CheckedTensor, Finding, decibels, printable

_LAYER = re.compile(r"((?:.*?\.)??\d+)\.(.+)", re.DOTALL)
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# Signal-to-noise and hue: red for a broken weight, through yellow for FP4, to green for FP8.
_WORST_DB, _BEST_DB, _BEST_HUE = 10, 32, 130
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem; color: #1b1b1b; background: #fff }
table { border-collapse: collapse; margin-bottom: 1.5rem; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: left; border: 1px solid #ddd; overflow-wrap: anywhere }
th { background: #f4f4f4; font-weight: 600 }
.map td { text-align: right }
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
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>Check of {_text(source)}</title><style>{_STYLE}</style></head><body>",
        f'<h1 class="{verdict}">The check {verdict}</h1>',
        f"<p>{_text(source)} ({dialect or 'unquantized'}){_text(against)}</p>",
    ]
    if findings:
        rows = (_cells(f.severity, f.tensor, f.message) for f in findings)
        parts += ["<h2>Findings</h2>", _table(["Severity", "Tensor", "Fault"], rows)]
    compared = [t for t in tensors if t.snr_db is not None]
    if compared:
        shown = [t for t in compared if t.quantized or t.snr_db != math.inf] or compared
        parts += ["<h2>Signal-to-noise by layer and projection, in dB</h2>", _heat_map(shown)]
    else:
        parts.append("<p>The heat map needs the original: check with --against.</p>")
    rows = (_cells(t.name, str(list(t.shape)), t.format, decibels(t.snr_db)) for t in tensors)
    parts += ["<h2>Tensors</h2>", _table(["Tensor", "Shape", "Format", "Signal-to-noise"], rows)]
    return "\n".join([*parts, "</body></html>\n"])


def _heat_map(tensors: Sequence[CheckedTensor]) -> str:
    """`tensors` come worst first, so a cell that stands for many experts shows their worst."""
    layers: dict[str, dict[str, CheckedTensor]] = defaultdict(dict)
    for tensor in tensors:
        module = tensor.name.removesuffix(".weight")
        found = _LAYER.fullmatch(module)
        layer, projection = (found[1], _NUMBER.sub("*", found[2])) if found else ("other", module)
        layers[layer].setdefault(projection, tensor)
    # Only layers with the same projections share a table, as empty cells would grow quadratically.
    tables: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for layer in sorted(layers, key=_by_number):
        cells = dict(sorted(layers[layer].items()))
        tables[tuple(cells)].append(f"<th>{_text(layer)}</th>{''.join(map(_heat, cells.values()))}")
    parts = (_table(["Layer", *projections], rows) for projections, rows in tables.items())
    return f'<div class="map">{"".join(parts)}</div>'


def _heat(tensor: CheckedTensor) -> str:
    assert tensor.snr_db is not None
    share = min(max((tensor.snr_db - _WORST_DB) / (_BEST_DB - _WORST_DB), 0), 1)
    colour = f"background: hsl({share * _BEST_HUE:.0f} 75% 76%)"
    value = decibels(tensor.snr_db).removesuffix(" dB")
    return f'<td style="{colour}" title="{_text(tensor.name)}">{value}</td>'


def _by_number(layer: str) -> tuple[str, int, str]:
    stack, _, number = layer.rpartition(".")
    return stack, len(number), number


def _table(header: Sequence[str], rows: Iterable[str]) -> str:
    lines = ("".join(f"<th>{_text(title)}</th>" for title in header), *rows)
    return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


def _cells(*texts: str) -> str:
    return "".join(f"<td>{_text(text)}</td>" for text in texts)


def _text(text: str) -> str:
    return html.escape(printable(text))

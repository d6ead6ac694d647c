"""What the checkpoint jobs return."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

Action = Literal["quantized", "converted", "dequantized", "copied"]
Severity = Literal["error", "warning"]

#: FP4 keeps about 18 dB and FP8 about 31. Swapped nibbles give -3.
LEAST_SNR_DB = 10.0
#: How many patterns of one kind are spelled out.
_MAX_PATTERNS = 20
_DIGITS = re.compile(r"\d+")
_FIGURE = re.compile(r"-?\b\d[\d,.]*(e[+-]\d+)?|\d+")


class Tally(NamedTuple):
    """Sums over the elements of a tensor, and of another that stands in for it."""

    signal: float = 0.0
    noise: float = 0.0
    not_finite: int = 0
    changed: int = 0

    def plus(self, other: Tally) -> Tally:
        return Tally._make(mine + theirs for mine, theirs in zip(self, other, strict=True))

    @property
    def snr_db(self) -> float:
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf


@dataclass(frozen=True)
class TensorReport:
    """What became of one weight."""

    name: str
    shape: tuple[int, ...]
    action: Action
    #: Each is a recipe's name or a dtype's.
    format_before: str
    format_after: str
    bytes_before: int
    bytes_after: int
    #: Infinite where no value changed; None where nothing was compared.
    snr_db: float | None = None
    #: How many values differ from the source's. Only `convert` counts them.
    changed: int | None = None
    #: Why it is not in the format that was asked for.
    reason: str = ""


@dataclass(frozen=True)
class Report:
    """What `quantize`, `dequantize` or `convert` did, or in a dry run would do."""

    command: str
    source: str
    destination: str
    dialect: str | None
    recipe: str | None
    rule: str | None
    dry_run: bool
    bytes_before: int
    bytes_after: int
    #: Over all quantized or converted weights together.
    snr_db: float | None
    #: Shards that an interrupted run had already finished.
    resumed_shards: int
    #: Tensors of the source that the result has no use for.
    dropped: tuple[str, ...]
    warnings: tuple[str, ...]
    tensors: tuple[TensorReport, ...]

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`. Infinities become None."""
        return _plain(self)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Finding:
    """A fault. Only errors fail a check."""

    severity: Severity
    #: "scale", "values", "fused", "config", "index", "loader" or "original".
    kind: str
    tensor: str
    #: What follows the tensor's name in a sentence.
    message: str

    def __str__(self) -> str:
        return f"{self.tensor} {self.message}".lstrip()


@dataclass(frozen=True)
class CheckedTensor:
    name: str
    shape: tuple[int, ...]
    format: str
    quantized: bool
    #: Against the original: infinite where they are equal; None where nothing was compared.
    snr_db: float | None = None


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. Compared tensors come worst first."""

    source: str
    against: str | None
    dialect: str | None
    findings: tuple[Finding, ...]
    tensors: tuple[CheckedTensor, ...]

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`. Infinities become None."""
        return {"ok": self.ok, **_plain(self)}

    def to_html(self) -> str:
        """One page that needs no other file."""
        from ferrule.checkpoint.page import render

        return render(self)


def grouped(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for all that differ only in their numbers, and only a few of each kind."""
    kinds: dict[tuple[str, str], dict[str, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for finding in findings:
        kinds[finding.severity, finding.kind][_FIGURE.sub("#", str(finding))].append(finding)
    shown = []
    for patterns in kinds.values():
        groups = [*patterns.values()]
        for group in groups[:_MAX_PATTERNS]:
            names = starred([finding.tensor for finding in group])
            more = f" (and {len(group) - 1:,} more like it: {names})" if group[1:] else ""
            shown.append(dataclasses.replace(group[0], message=group[0].message + more))
        if rest := groups[_MAX_PATTERNS:]:
            first, count = rest[0][0], sum(map(len, rest)) - 1
            more = f" (and {count:,} more of this kind)" if count else ""
            shown.append(dataclasses.replace(first, message=first.message + more))
    return shown


def pattern(text: str) -> str:
    """Equal for the texts that differ only in their numbers, such as a layer's or an expert's."""
    return _DIGITS.sub("*", text)


def starred(texts: Sequence[str]) -> str:
    """The first of `texts`, with a star for each number that another has differently."""
    columns = zip(*map(_DIGITS.findall, texts), strict=False)
    numbers = (column[0] if len({*column}) == 1 else "*" for column in columns)
    return _DIGITS.sub(lambda _: next(numbers, "*"), texts[0])


def listed(names: Iterable[str | Path]) -> str:
    """File names for a message, with one entry for each pattern."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in sorted({*map(str, names)}):
        groups[pattern(name)].append(name)
    return ", ".join(map(starred, groups.values()))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: _plain(part) for name, part in vars(value).items()}
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def printable(text: str) -> str:
    """Spells out whatever a terminal or a browser would act on or hide."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def decibels(snr_db: float | None) -> str:
    if snr_db is None:
        return ""
    return {math.inf: "exact", -math.inf: "broken"}.get(snr_db) or f"{snr_db:.1f} dB"


def spelled(number: float) -> str:
    return "NaN" if math.isnan(number) else f"{number:g}"

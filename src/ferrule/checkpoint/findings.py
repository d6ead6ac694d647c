"""What a check finds, and how faults and names are spelled for a reader."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Severity = Literal["error", "warning"]

#: FP4 keeps about 18 dB and FP8 about 31. Swapped nibbles give -3.
LEAST_SNR_DB = 10.0
#: Calibration moves weights on purpose, in the directions that their inputs hardly have.
LEAST_CALIBRATED_SNR_DB = 3.0
#: How many patterns of one kind are spelled out.
_MAX_PATTERNS = 20
_DIGITS = re.compile(r"\d+")
_FIGURE = re.compile(r"-?\b\d[\d,.]*(e[+-]\d+)?|\d+")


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


class UnreadableError(Exception):
    """A weight's values cannot be known. Its arguments are a finding's kind and message."""


@dataclass(frozen=True)
class CheckedTensor:
    name: str
    shape: tuple[int, ...]
    format: str
    quantized: bool
    #: Against the original: infinite where they are equal; None where nothing was compared.
    snr_db: float | None = None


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


def printable(text: str) -> str:
    """Spells out whatever a terminal or a browser would act on or hide."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def decibels(snr_db: float | None) -> str:
    if snr_db is None:
        return ""
    return {math.inf: "exact", -math.inf: "broken"}.get(snr_db) or f"{snr_db:.1f} dB"


def byte_size(count: int) -> str:
    power = min(int(math.log10(max(count, 1)) // 3), 4)
    return f"{count / 1000**power:.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def spelled(number: float) -> str:
    return "NaN" if math.isnan(number) else f"{number:g}"


def one_line(error: BaseException) -> str:
    """Another library's error, to quote in one of ours."""
    return " ".join(str(error).split()) or type(error).__name__

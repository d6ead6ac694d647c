"""Lists of module names and patterns, matched as each loader matches them."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable

from ferrule.checkpoint.dialects.base import malformed

Matcher = Callable[[str], bool]


def exact_or_regex(entries: Iterable[str]) -> Matcher:
    """compressed-tensors: whole names, and expressions after `re:`."""
    names = set(entries)
    expressions = []
    for entry in names:
        if entry.startswith("re:"):
            try:
                expressions.append(re.compile(entry[3:]))
            except (re.error, RecursionError, OverflowError):
                raise malformed("a pattern", entry, "a regular expression") from None
    return lambda module: module in names or any(e.match(module) for e in expressions)


def parts_or_glob(entries: Iterable[str]) -> Matcher:
    """The others: a module, a parent of it, the end of its name, or a wildcard for these."""
    names = set(entries)
    globs = [re.compile(fnmatch.translate(entry)) for entry in names if {*entry} & {*"*["}]

    def matches(module: str) -> bool:
        parts = module.split(".")
        parents = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
        ends = (".".join(parts[start:]) for start in range(len(parts)))
        return not names.isdisjoint([*parents, *ends]) or any(
            glob.match(parent) for glob in globs for parent in parents
        )

    return matches

"""Lists of module names and patterns, matched as each loader matches them.

They come from configs that nobody vouches for, so no pattern may take long to compile or to match.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from ferrule.core.errors import CheckpointError

Matcher = Callable[[str], bool]

_MAX_GLOB = 1024
#: The characters of a list's expressions, with their counted repeats written out.
_MAX_UNROLLED = 500_000
_LEAST_COUNT = re.compile(r"\{([\d\s]+)")
# Flags, named groups and references to groups would mean something else beside other expressions.
_STANDS_ALONE = re.compile(r"\(\?[^:=!<]|\\\d")


class TimeBudget:
    """The processor time that a config's patterns may take. It grows with the checkpoint."""

    _AT_FIRST = 2.0
    _PER_MODULE = 0.002

    def __init__(self) -> None:
        self.seconds = self._AT_FIRST
        self._modules: set[str] = set()

    def allow_for(self, module: str) -> None:
        if module not in self._modules:
            self._modules.add(module)
            self.seconds += self._PER_MODULE

    @contextlib.contextmanager
    def spending(self, entries: Sequence[str]) -> Iterator[None]:
        start = time.thread_time()
        try:
            yield
            self.seconds -= time.thread_time() - start
        except TimeoutError:
            self.seconds = 0
        if self.seconds <= 0:
            raise _unfit(entries, "quicker to match")


def exact_or_regex(entries: Iterable[str], budget: TimeBudget | None = None) -> Matcher:
    """compressed-tensors: whole names, and expressions after `re:`."""
    names, budget = set(entries), budget or TimeBudget()
    expressions = sorted(entry for entry in names if entry.startswith("re:"))
    _require_valid(expressions, budget)
    # A match with a timeout makes system calls, so as many expressions as can share one.
    groups = [[entry] for entry in expressions if _STANDS_ALONE.search(entry)]
    groups.append([entry for entry in expressions if not _STANDS_ALONE.search(entry)])
    tests = [_any_of(group, budget) for group in groups if group]

    @functools.cache
    def matches(module: str) -> bool:
        budget.allow_for(module)
        return module in names or any(test(module) for test in tests)

    return matches


def parts_or_glob(entries: Iterable[str]) -> Matcher:
    """The others: a module, a parent of it, the end of its name, or a wildcard for these."""
    names, budget = set(entries), TimeBudget()
    globs = sorted(entry for entry in names if "*" in entry or "[" in entry)
    expressions = [_glob(entry, budget) for entry in globs]

    @functools.cache
    def fits_glob(name: str) -> bool:
        budget.allow_for(name)
        with budget.spending(globs):
            return any(expression.match(name) for expression in expressions)

    def matches(module: str) -> bool:
        parts = module.split(".")
        parents = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
        ends = (".".join(parts[start:]) for start in range(len(parts)))
        if not names.isdisjoint([*parents, *ends]):
            return True
        return bool(globs) and any(map(fits_glob, parents))

    return matches


def _unfit(entries: Sequence[str], expected: str) -> CheckpointError:
    others = f" or one of the {len(entries) - 1:,} others in its list" if entries[1:] else ""
    return CheckpointError(f"the pattern {max(entries, key=len)!r:.80}{others} must be {expected}")


def _glob(entry: str, budget: TimeBudget) -> re.Pattern[str]:
    if len(entry) > _MAX_GLOB:
        raise _unfit([entry], f"at most {_MAX_GLOB:,} characters long")
    with budget.spending([entry]):
        return re.compile(fnmatch.translate(entry))  # Which never backtracks exponentially.


def _require_valid(entries: Sequence[str], budget: TimeBudget) -> None:
    if sum(map(_unrolled_size, entries)) > _MAX_UNROLLED:
        raise _unfit(entries, "shorter, or have smaller repeat counts")
    for entry in entries:
        try:
            with budget.spending([entry]):
                re.compile(entry[3:])  # Loaders use `re`, so its syntax decides.
        except (re.error, RecursionError, OverflowError, ValueError):
            raise _unfit([entry], "a regular expression") from None


def _unrolled_size(entry: str) -> int:
    """An upper bound: `regex` writes out counted repeats as it compiles, and they may be nested."""
    size = len(entry)
    for count in _LEAST_COUNT.findall(entry):
        digits = "".join(count.split()).lstrip("0")[:9]
        size = min(size * int(digits or 1), _MAX_UNROLLED + 1)
    return size


def _any_of(entries: Sequence[str], budget: TimeBudget) -> Matcher:
    import regex  # Unlike `re`, it can give up on a match.

    try:
        with budget.spending(entries):
            expression = regex.compile("|".join(entry[3:] for entry in entries))
    except (regex.error, RecursionError):
        raise _unfit(entries, "a regular expression") from None

    def matches(module: str) -> bool:
        with budget.spending(entries):
            return bool(expression.match(module, timeout=budget.seconds))

    return matches

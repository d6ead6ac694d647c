"""Lists of module names and patterns, matched as each loader matches them.

They come from configs that nobody vouches for, so no pattern may take long to compile or to match.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator

from ferrule.core.errors import CheckpointError

Matcher = Callable[[str], bool]

_MAX_GLOB = 1024
_MAX_EXPRESSION = 100_000
_MAX_UNROLLED = 10_000_000
_LEAST_COUNT = re.compile(r"\{([\d\s]+)")


class Budget:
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
    def spending(self, entry: str) -> Iterator[None]:
        start = time.thread_time()
        try:
            yield
            self.seconds -= time.thread_time() - start
        except TimeoutError:
            self.seconds = 0
        if self.seconds <= 0:
            raise _unfit(entry, "quicker to match")


def exact_or_regex(entries: Iterable[str], budget: Budget | None = None) -> Matcher:
    """compressed-tensors: whole names, and expressions after `re:`."""
    names, budget = set(entries), budget or Budget()
    tests = [_expression(entry, budget) for entry in sorted(names) if entry.startswith("re:")]

    @functools.cache
    def matches(module: str) -> bool:
        budget.allow_for(module)
        return module in names or any(test(module) for test in tests)

    return matches


def parts_or_glob(entries: Iterable[str]) -> Matcher:
    """The others: a module, a parent of it, the end of its name, or a wildcard for these."""
    names, budget = set(entries), Budget()
    globs = sorted(entry for entry in names if "*" in entry or "[" in entry)
    expressions = [_glob(entry, budget) for entry in globs]

    @functools.cache
    def fits_glob(name: str) -> bool:
        budget.allow_for(name)
        with budget.spending(globs[0]):
            return any(expression.match(name) for expression in expressions)

    def matches(module: str) -> bool:
        parts = module.split(".")
        parents = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
        ends = (".".join(parts[start:]) for start in range(len(parts)))
        if not names.isdisjoint([*parents, *ends]):
            return True
        return bool(globs) and any(map(fits_glob, parents))

    return matches


def _unfit(entry: str, expected: str) -> CheckpointError:
    return CheckpointError(f"the pattern {entry!r:.80} must be {expected}")


def _glob(entry: str, budget: Budget) -> re.Pattern[str]:
    if len(entry) > _MAX_GLOB:
        raise _unfit(entry, f"at most {_MAX_GLOB:,} characters long")
    with budget.spending(entry):
        return re.compile(fnmatch.translate(entry))  # Which never backtracks exponentially.


def _expression(entry: str, budget: Budget) -> Matcher:
    import regex  # Unlike `re`, it can give up on a match.

    if len(entry) > _MAX_EXPRESSION:
        raise _unfit(entry, f"at most {_MAX_EXPRESSION:,} characters long")
    try:
        with budget.spending(entry):
            re.compile(entry[3:])  # Loaders use `re`, so its syntax decides.
            # `regex` unrolls counted repeats as it compiles, and they may be nested.
            counts = (int("".join(n.split()) or 1) or 1 for n in _LEAST_COUNT.findall(entry))
            if math.prod(counts) * len(entry) > _MAX_UNROLLED:
                raise _unfit(entry, "free of huge repeat counts")
            expression = regex.compile(entry[3:])
    except (re.error, regex.error, RecursionError, OverflowError, ValueError):
        raise _unfit(entry, "a regular expression") from None

    def matches(module: str) -> bool:
        with budget.spending(entry):
            return bool(expression.match(module, timeout=budget.seconds))

    return matches

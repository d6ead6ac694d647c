"""Checks the options of a call, also where torch.compile traces the caller."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn, ParamSpec, TypeGuard, TypeVar

import numpy as np

from ferrule.core import frameworks
from ferrule.core.dtypes import DType
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import DTypeError, Error, either
from ferrule.core.tracing import traced_as_constant

_P = ParamSpec("_P")
_T = TypeVar("_T")


def cache_by_options(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """`functools.cache` for a function that must also see, and refuse, unhashable options."""
    cached: Callable[..., _T] = functools.lru_cache(maxsize=None, typed=True)(function)

    def lookup(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return cached(*args, **kwargs)
        except TypeError:
            return function(*args, **kwargs)

    return lookup


def trace_constant(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Makes a tracer run a function of plain values for real, and pass on its errors."""

    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        except Error as error:
            raise frameworks.error_for_tracers(error) from None

    return traced_as_constant(run)


@trace_constant
def raise_in_trace(kind: type[Error], message: str) -> NoReturn:
    """`raise` for code that torch.compile traces, where the class and message would be lost."""
    raise kind(message)


def choose(what: str, value: object, choices: Sequence[_T]) -> _T:
    """The choice that equals `value`."""
    for choice in choices:
        if isinstance(value, type(choice)) and value == choice:
            return choice
    raise Error(f"{what} is expected to be {either(map(repr, choices))}, but got {value!r}")


def choose_dtype(what: str, value: Hashable, choices: Sequence[DType]) -> DType:
    """The type that `value` means, which must be among `choices`."""
    try:
        found = find_dtype(value)
    except DTypeError:
        raise DTypeError(f"{what} is expected to be {either(choices)}, but got {value!r}") from None
    if found not in choices:
        raise DTypeError(f"{what} is expected to be {either(choices)}, but got {found}")
    return found


def choose_integer(what: str, value: object, least: int, most: int) -> int:
    if not is_integer(value) or not least <= value <= most:
        raise Error(
            f"{what} is expected to be an integer from {least} to {most}, but got {value!r}"
        )
    return int(value)


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)

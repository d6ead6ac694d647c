"""Options are settled once, outside any tracer, and then travel as strings and tuples."""

from __future__ import annotations

import enum
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import numpy as np

from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import DTypeError, Error, either
from ferrule.core.tracing import traced_as_constant

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")


def static(function: _F) -> _F:
    """Remembers the results of a function of constants, and keeps Dynamo out of it."""
    remembered = functools.lru_cache(maxsize=4096, typed=True)(function)

    def lookup(*args: Any) -> Any:
        try:
            return remembered(*args)
        except Error as error:
            raise _past_dynamo(error) from None
        except TypeError:  # An option that cannot be hashed, which `function` will name.
            return function(*args)

    return cast(_F, traced_as_constant(lookup))


@traced_as_constant
def refuse(kind: type[Error], message: str) -> NoReturn:
    """`raise` for code that Dynamo traces, where the message would be lost."""
    raise _past_dynamo(kind(message))


def _past_dynamo(error: Error) -> Error:
    guards = sys.modules.get("torch._guards")
    if guards is None or guards.CompileContext.try_get() is None:
        return error
    from ferrule.frameworks.torch.dynamo import traceable

    return (
        error
        if isinstance(error, sys.modules["torch._dynamo.exc"].Unsupported)
        else traceable(error)
    )


def constant(value: Any) -> Any:
    """The plain value of an option or a shape, whose numbers Dynamo may have made symbolic."""
    if isinstance(value, (str, bool, enum.Enum)):
        return value
    if isinstance(value, int):
        return operator.index(value)
    if isinstance(value, float):
        return float.fromhex(value.hex())
    if isinstance(value, (tuple, list)):
        return tuple([constant(item) for item in value])
    return value


def choose(what: str, value: Any, choices: Sequence[_T]) -> _T:
    """The choice that equals `value`."""
    for choice in choices:
        if isinstance(value, type(choice)) and value == choice:
            return choice
    raise Error(f"{what} is expected to be {either(map(repr, choices))}, but got {value!r}")


def choose_dtype(what: str, value: Any, names: Sequence[str]) -> str:
    """The name of the type that `value` means, which must be among `names`."""
    try:
        found = find_dtype(value).name
    except DTypeError:
        found = repr(value)
    if found not in names:
        raise DTypeError(f"{what} is expected to be {either(names)}, but got {found}")
    return found


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)

"""What framework-neutral code needs where the tracers of PyTorch and Paddle read it.

The two marks are set without importing a framework, since a trace may be Ferrule's first use.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
_SYMBOLS: Final = {"SymInt": int, "SymFloat": float, "SymBool": bool}


class _NoRewriting:
    """Has the interface of the transform options that Paddle attaches to a function."""

    def need_transform(self, mode: enum.Enum) -> bool:
        return mode.name != "AST"

    def need_capture_control_flow(self) -> bool:
        return False


def never_rewritten(function: _F) -> _F:
    """`paddle.jit.not_to_static`, for what may run before Paddle's adapter is loaded."""
    setattr(function, "___jit_transform_options___", _NoRewriting())  # noqa: B010
    return function


def traced_as_constant(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`: Dynamo runs it for real, and keeps the result.

    The arguments must be constants, and the result must depend on them alone. Dynamo cannot call
    into such a result, or ask for its type, so return plain data, or a name from `keep`.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return never_rewritten(function)


def traceable_namespace() -> ModuleType:
    """Holds objects as attributes, which a trace sees even if they were added since it began.

    Dynamo works on its own copy of a dict, but reads a module as it is.
    """
    return ModuleType("namespace")


_KEPT: Final = traceable_namespace()


@traced_as_constant
def keep(value: object) -> str:
    """Holds `value` for good, under a name that a graph can store and `kept` can look up."""
    name = f"object_{id(value)}"
    setattr(_KEPT, name, value)
    return name


@never_rewritten
def kept(name: str) -> Any:
    return getattr(_KEPT, name)


def constant(value: _T) -> _T:
    """The plain value of an option or a shape, whose numbers Dynamo may have made symbolic."""
    plain: Any = value
    if isinstance(value, (str, bool, enum.Enum)):
        pass
    elif isinstance(value, int):
        plain = operator.index(value)
    elif isinstance(value, float):
        plain = float.fromhex(value.hex())
    elif isinstance(value, (tuple, list)):
        plain = tuple([constant(item) for item in value])
    return plain  # type: ignore[no-any-return]


def number_kind(value: object) -> type | None:
    """bool, int or float for a Python number, or for the symbol that stands for one in a trace."""
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind
    return _SYMBOLS.get(type(value).__name__)

"""What framework-neutral code needs in order to run under PyTorch's bytecode tracer."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])


def traced_as_constant(function: _F) -> _F:
    """Makes Dynamo run `function` for real while it traces, and keep the result.

    This is `torch.compiler.assume_constant_result` without importing torch. The arguments must
    be constants, and the result must depend on them alone. Dynamo cannot call into such a result,
    so return plain data, or a name in a `traceable_namespace`.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def traceable_namespace() -> ModuleType:
    """Holds objects as attributes, which a trace sees even if they were added since it began.

    Dynamo works on its own copy of a dict, but reads a module as it is.
    """
    return ModuleType("namespace")

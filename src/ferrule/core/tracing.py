"""What framework-neutral code needs in order to run under PyTorch's bytecode tracer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])


def traced_as_constant(function: _F) -> _F:
    """Makes Dynamo run `function` for real while it traces, and keep the result.

    This is `torch.compiler.assume_constant_result` without importing torch. The arguments must
    be constants, and the result must depend on them alone.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function

"""The adapter for Paddle."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Final, cast

import paddle

from ferrule.core.adapters import Adapter
from ferrule.core.operation import Operation
from ferrule.frameworks.paddle import eager, static
from ferrule.frameworks.paddle.arrays import (
    bitcast,
    describe,
    from_numpy,
    reshape,
    stop_gradient,
    to_numpy,
    transpose,
)

__all__ = [
    "bitcast",
    "call",
    "describe",
    "from_numpy",
    "name",
    "register",
    "reshape",
    "stop_gradient",
    "straight_through",
    "to_numpy",
    "transpose",
]

name = "paddle"
_SELF: Final = cast(Adapter, sys.modules[__name__])


def call(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    mode = eager if paddle.in_dynamic_mode() else static
    return mode.call(_SELF, operation, args, kwargs)  # type: ignore[no-any-return]


def register(operation: Operation) -> None:
    """Paddle learns of a kernel when it traces a call, and cannot store one in a program."""


def straight_through(x: Any, function: Callable[[Any], Any]) -> Any:
    """`function(x)`, with the gradient of the identity."""
    result = function(stop_gradient(x))
    if x.stop_gradient or not paddle.is_grad_enabled():
        return result
    return (eager if paddle.in_dynamic_mode() else static).graft(x, stop_gradient(result))

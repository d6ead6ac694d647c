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


@paddle.jit.marker.force_dynamic  # type: ignore[untyped-decorator]
def call(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    mode = eager if paddle.in_dynamic_mode() else static
    return _unsimulated(mode.call, _SELF, operation, args, kwargs)


def register(operation: Operation) -> None:
    """Paddle learns of a kernel when it traces a call, and cannot store one in a program."""


@paddle.jit.marker.force_dynamic  # type: ignore[untyped-decorator]
def straight_through(x: Any, function: Callable[[Any], Any]) -> Any:
    """`function(x)`, with the gradient of the identity."""
    result = _unsimulated(function, stop_gradient(x))
    if x.stop_gradient or not paddle.is_grad_enabled():
        return result
    return (eager if paddle.in_dynamic_mode() else static).graft(x, stop_gradient(result))


def _unsimulated(function: Callable[..., Any], *args: Any) -> Any:
    """Without full_graph, to_static would simulate each Python frame below this one."""
    simulator = paddle.base.core.set_eval_frame(None)
    try:
        return function(*args)
    finally:
        paddle.base.core.set_eval_frame(simulator)

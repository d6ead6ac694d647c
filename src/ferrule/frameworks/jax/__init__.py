"""JAX. Every call, eager or traced, is an XLA custom call into the native handler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from ferrule.core.errors import Code, DeviceError, Error
from ferrule.core.operation import Operation
from ferrule.frameworks.jax.arrays import (
    ADAPTER,
    bitcast,
    describe,
    from_numpy,
    reshape,
    to_numpy,
    transpose,
)
from ferrule.frameworks.jax.custom_call import Call
from ferrule.frameworks.jax.manual import vary_alike
from ferrule.frameworks.jax.programs import run
from ferrule.frameworks.jax.sharding import is_sharded, run_split, sharded_like

__all__ = [
    "bitcast",
    "describe",
    "from_numpy",
    "is_sharded",
    "reshape",
    "run_split",
    "to_numpy",
    "transpose",
]

name = "jax"


def call(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values, out = operation.arrange(ADAPTER, args, kwargs)
    if out is not None:
        raise Error(
            f"{operation.label}: JAX arrays cannot be written, so out= is not supported",
            code=Code.UNIMPLEMENTED,
        )
    operands = [values[i] for i in operation.array_positions if values[i] is not None]
    try:
        return run(Call.of(operation, values), operands)
    except ValueError as error:
        if "incompatible devices" not in str(error):
            raise
        raise DeviceError(
            f"{operation.label}: the arrays are on different devices. {error}"
        ) from None


def register(operation: Operation) -> None:
    """Importing this module has registered the one handler, which finds kernels by name."""


stop_gradient = jax.lax.stop_gradient


def straight_through(array: Any, function: Callable[[Any], Any]) -> Any:
    return _pass_gradient(*vary_alike([array, sharded_like(function(stop_gradient(array)), array)]))


@jax.custom_jvp  # type: ignore[untyped-decorator]
def _pass_gradient(source: Any, values: Any) -> Any:
    return values


_pass_gradient.defjvp(lambda primals, tangents: (_pass_gradient(*primals), tangents[0]))

"""Finds the communicator for a collective's arguments."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Final, ParamSpec, TypeVar

from ferrule.core import frameworks
from ferrule.core.errors import DeviceError, Error
from ferrule.frameworks.collectives import Communicator
from ferrule.kernels.adapter import Tensor, adapter_for

_P = ParamSpec("_P")
_T = TypeVar("_T")

TIMEOUT: Final = 300.0


def uncompiled(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Keeps a tracer out of a function that talks to other ranks: its graph breaks there."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        hidden = function
        for adapter in frameworks.tracing_adapters():
            hidden = adapter.uncompiled(hidden)
        return hidden(*args, **kwargs)

    return call


def connect(caller: str, array: Tensor, group: object, timeout: object) -> Communicator:
    framework = adapter_for(array, f"{caller}: the tensor").name
    if framework not in frameworks.having("collectives"):
        raise DeviceError(f"{caller}: it takes PyTorch and JAX arrays, but got a {framework} array")
    seconds = checked_timeout(caller, timeout)
    module = frameworks.load(framework, "collectives")
    return module.connect(caller, array, group, seconds)  # type: ignore[no-any-return]


def checked_timeout(caller: str, timeout: object) -> float:
    if not isinstance(timeout, numbers.Real) or not 0.001 <= float(timeout) <= 10**6:
        raise Error(
            f"{caller}: timeout is expected to be 0.001 to 1e6 seconds, but got {timeout!r}"
        )
    return float(timeout)

"""PyTorch. A plain eager call goes straight to native code; any other goes through `torch.ops`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _increment_version,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from ferrule.core.operation import Operation
from ferrule.frameworks.torch.operators import OPEN_SLOTS, dispatch, has_added_kernel, operator_for
from ferrule.frameworks.torch.straight_through import pass_gradient
from ferrule.frameworks.torch.tensors import (
    ADAPTER,
    ELEMENTS,
    HOST,
    bitcast,
    check_storage,
    describe,
    from_numpy,
    is_sharded,
    reshape,
    to_numpy,
    transpose,
)

__all__ = [
    "bitcast",
    "check_storage",
    "describe",
    "from_numpy",
    "is_sharded",
    "reshape",
    "to_numpy",
    "transpose",
]

name = "torch"
_REAL = frozenset(held for held in ELEMENTS if not held.is_complex)


def _are_plain(values: Iterable[Any]) -> bool:
    """Whether each tensor means what its memory holds, and no more."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            if (value.requires_grad and is_grad_enabled()) or value.is_neg():
                return False
            # DLPack would pass off int4 and its kin as bytes.
            if value.dtype not in _REAL and (value.dtype not in ELEMENTS or value.is_conj()):
                return False
        elif kind is tuple:
            if not _are_plain(value):
                return False
        elif kind is not float and isinstance(value, Tensor):
            return False
    return True


def call(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_dynamo_compiling():
        from ferrule.frameworks.torch import dynamo

        return dynamo.call(operation.name, args, kwargs)
    observed = (
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
        or (operation.name in OPEN_SLOTS and has_added_kernel(operation.name))
    )
    if not observed and _are_plain(args) and (not kwargs or _are_plain(kwargs.values())):
        try:
            result = operation.plan.call(HOST, args, kwargs)
        except BaseException:
            # A kernel that fails may have written already.
            values, out = operation.arrange(ADAPTER, args, kwargs)
            _increment_version([*(values[i] for i in operation.mut_positions), *(out or ())])
            raise
        if result is not NotImplemented:
            if kwargs and kwargs.get("out") is not None:
                _increment_version(operation.results(result))
            elif operation.mut_positions:
                _increment_version(operation.results(result)[: len(operation.mut_positions)])
            return result
    return dispatch(operation, args, kwargs)


def register(operation: Operation) -> None:
    operator_for(operation)


def run_split(*args: Any) -> Any:
    from ferrule.frameworks.torch import sharding

    return sharding.run_split(*args)


def stop_gradient(array: torch.Tensor) -> torch.Tensor:
    return array.detach()


def straight_through(array: torch.Tensor, function: Callable[[Any], Any]) -> Any:
    result = function(array.detach())
    if is_sharded(array):
        from ferrule.frameworks.torch.sharding import sharded_like

        result = sharded_like(result, array)
    if is_dynamo_compiling():
        from ferrule.frameworks.torch import dynamo

        return dynamo.straight_through(array, result)
    return pass_gradient(array, result)

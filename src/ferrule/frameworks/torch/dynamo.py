"""What `torch.compile` puts in its graph whole. Only a trace imports this, as Dynamo loads slowly.

AOTAutograd traces through these functions, down to the operators. It also keeps no graph that
holds them in its disk cache, which would go on serving the gradient of an edited vjp.

A node of a graph takes and returns only tensors, numbers and plain constants. So Ferrule's objects
cross as a list of leaves and a skeleton: nested tuples that say how to put them together again.
"""

from __future__ import annotations

import contextlib
import enum
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Final, TypeAlias

import numpy as np
import torch

from ferrule.core.errors import Error
from ferrule.core.tracing import constant, keep, kept, traced_as_constant
from ferrule.frameworks.pytrees import Node
from ferrule.frameworks.torch import compat
from ferrule.frameworks.torch.tensors import from_numpy
from ferrule.kernels.adapter import adapter_named
from ferrule.kernels.registry import lookup_operator

_Skeleton: TypeAlias = tuple[Any, ...]
_NUMBERS: Final = (int, float, torch.SymInt, torch.SymFloat)
_LAST_RESULT: Final = threading.local()


def traceable(error: Error) -> Error:
    """The same error, in a class that leaves a trace as it is."""
    kind: type = type(error)
    traced: Error = compat.unwrapped_by_dynamo(kind)(str(error))
    traced.code = error.code
    return traced


@traced_as_constant
def _is_forward_mode() -> bool:
    return compat.forward_mode_is_active()


def _run_node(is_forward_mode: bool, function: Callable[..., Any], *args: Any) -> Any:
    try:
        with compat.showing_forward_mode() if is_forward_mode else contextlib.nullcontext():
            return function(*args)
    except Error as error:
        if not compat.is_tracing_a_node():
            raise
        raise traceable(error) from None


def call(operator_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A kernel's call as one node of the graph. Dynamo traces this function."""
    return _call(operator_name, args, kwargs, _is_forward_mode())


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(
    operator_name: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_forward_mode: bool
) -> Any:
    kernel = lookup_operator(operator_name)
    if kernel.signature.mut_positions and torch.is_grad_enabled() and compat.is_tracing_a_node():
        compat.keep_saved_tensors()
    return _run_node(
        is_forward_mode, adapter_named("torch").call, kernel, tuple(args), dict(kwargs)
    )


def untraced(
    function: Callable[..., Any], options: tuple[Any, ...], operands: tuple[Any, ...]
) -> Any:
    """`function(*options, *operands)` as one node of the graph. Dynamo traces this function."""
    leaves: list[Any] = []
    # Dynamo sees a NumPy integer as an array.
    options = tuple([int(o) if isinstance(o, np.ndarray) else o for o in options])
    skeleton = (_take_apart(options, leaves, False), _take_apart(operands, leaves, True))
    leaves = [from_numpy(v, operands[0]) if isinstance(v, np.ndarray) else v for v in leaves]
    results = _node(function.__module__, function.__name__, skeleton, _is_forward_mode(), *leaves)
    # Dynamo has just run the node on fake tensors, and has guarded all that its skeleton rests on.
    return _put_together(_last_skeleton(), iter(results))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _node(
    module: str, name: str, skeleton: _Skeleton, is_forward_mode: bool, *leaves: Any
) -> tuple[Any, ...]:
    function, remaining = getattr(importlib.import_module(module), name), iter(leaves)
    options, operands = (_put_together(part, remaining) for part in skeleton)
    results: list[Any] = []
    returned = _run_node(is_forward_mode, function, *options, *operands)
    _LAST_RESULT.skeleton = _take_apart(returned, results, False)
    return tuple(results)


@traced_as_constant
def _last_skeleton() -> _Skeleton:
    return _LAST_RESULT.skeleton  # type: ignore[no-any-return]


def _take_apart(value: Any, leaves: list[Any], numbers_vary: bool) -> _Skeleton:
    is_number = isinstance(value, _NUMBERS) and not isinstance(value, (bool, enum.Enum))
    if isinstance(value, (torch.Tensor, np.ndarray)) or (is_number and numbers_vary):
        leaves.append(value)
        return ("leaf",)
    if value is None or is_number or type(value) in (str, bool, torch.dtype):
        return ("constant", constant(value))
    if type(value) in (tuple, list):
        return ("tuple", tuple([_take_apart(item, leaves, numbers_vary) for item in value]))
    if isinstance(value, Node):
        arrays, context = value._flatten()
        parts = _take_apart((context, tuple(arrays.values())), leaves, False)
        return ("node", keep(type(value)), parts)
    # By its fields, so that a recipe may be made in the trace, and an equal one needs no new graph.
    by_fields = torch.compiler.is_dynamo_compiling() and not isinstance(value, enum.Enum)
    if by_fields and hasattr(type(value), "__match_args__"):
        cls = value._record_class() if hasattr(value, "_record_class") else type(value)
        fields = tuple([getattr(value, name) for name in cls.__match_args__])
        return ("record", keep(cls), _take_apart(fields, leaves, False))
    return ("object", keep(value))


def _put_together(skeleton: _Skeleton, leaves: Iterator[Any]) -> Any:
    kind = skeleton[0]
    if kind == "leaf":
        return next(leaves)
    if kind == "constant":
        return skeleton[1]
    if kind == "tuple":
        return tuple([_put_together(part, leaves) for part in skeleton[1]])
    found = kept(skeleton[1])
    if kind == "object":
        return found
    parts = _put_together(skeleton[2], leaves)
    return found._unflatten(*parts) if kind == "node" else found(*parts)

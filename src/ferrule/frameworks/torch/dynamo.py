"""What `torch.compile` puts in its graph whole. Only a trace imports this, as Dynamo loads slowly.

AOTAutograd traces through these functions, down to the operators. It also keeps no graph that
holds them in its disk cache, which would go on serving the gradient of an edited vjp.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch._dynamo.callback import callback_handler
from torch._dynamo.exc import Unsupported
from torch._dynamo.utils import get_current_node
from torch._functorch import config as aot_config

from ferrule.core.errors import Error
from ferrule.core.operation import OPERATIONS
from ferrule.frameworks.torch.straight_through import pass_gradient
from ferrule.frameworks.torch.tensors import ADAPTER


@functools.cache
def _traceable(kind: Any) -> Any:
    """Dynamo wraps every exception but its own, so this one is both its and ours."""
    return type(kind.__name__, (Unsupported, kind), {"__module__": kind.__module__})


def traceable(error: Error) -> Error:
    """The same error, in a class that leaves a trace as it is."""
    kind: Any = type(error)
    traced: Error = _traceable(kind)(str(error))
    traced.code = error.code
    return traced


def _keep_saved_tensors() -> None:
    """Stops this graph's backward pass from reusing the memory of the tensors that it saved.

    Inductor writes a `mut` argument in place, yet takes it for a temporary when the backward pass
    needs it, and would overwrite the caller's tensor with a gradient.
    """
    if aot_config.donated_buffer:
        aot_config.donated_buffer = False
        callback_handler.register_end_callback(_donate_again)


def _donate_again(_: Any) -> None:
    aot_config.donated_buffer = True
    # A new list, because the old one is being walked.
    others = [c for c in callback_handler.end_callbacks if c is not _donate_again]
    callback_handler.end_callbacks = others


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operation, tracing = OPERATIONS[name], get_current_node() is not None
    if tracing and operation.mut_positions and torch.is_grad_enabled():
        _keep_saved_tensors()
    try:
        return ADAPTER.call(operation, tuple(args), dict(kwargs))
    except Error as error:
        if not tracing:
            raise
        raise traceable(error) from None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def straight_through(source: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return pass_gradient(source, values)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def untraced(module: str, name: str, *args: Any) -> Any:
    """Calls a function of tensors and plain values, which a graph can hold only by its name."""
    return getattr(importlib.import_module(module), name)(*args)

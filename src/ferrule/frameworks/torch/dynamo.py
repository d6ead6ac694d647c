"""What `torch.compile` puts in its graph whole. Only a trace imports this, as Dynamo loads slowly.

AOTAutograd traces through these functions, down to the operators. It also keeps no graph that
holds them in its disk cache, which would go on serving the gradient of an edited vjp.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.utils import get_current_node

from ferrule.core.errors import Error
from ferrule.core.operation import OPERATIONS
from ferrule.frameworks.torch.straight_through import pass_gradient
from ferrule.frameworks.torch.tensors import ADAPTER


@functools.cache
def _traceable(kind: type[Error]) -> Any:
    """Dynamo wraps every exception but its own, so this one is both its and ours."""
    return type(kind.__name__, (Unsupported, kind), {"__module__": kind.__module__})


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return ADAPTER.call(OPERATIONS[name], tuple(args), dict(kwargs))
    except Error as error:
        if get_current_node() is None:
            raise
        traced = _traceable(type(error))(str(error))
        traced.code = error.code
        raise traced from None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def straight_through(source: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return pass_gradient(source, values)

"""Every private name of Paddle that Ferrule uses. Paddle has no public way to do these things."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import paddle
from paddle.base import core
from paddle.base.dygraph.base import _convert_into_variable
from paddle.jit.dy2static.py_layer import StaticPyLayerContext
from paddle.utils import layers_utils

from ferrule.frameworks.pytrees import Node

__all__ = ["StaticPyLayerContext"]

#: Unlike `paddle.empty` and `paddle.full`, these take a place and every type.
empty: Callable[..., Any] = paddle._C_ops.empty
full: Callable[..., Any] = paddle._C_ops.full
share_data: Callable[..., Any] = paddle._C_ops.share_data
to_traced_value: Callable[..., Any] = _convert_into_variable
dynamic_mode: Callable[[], contextlib.AbstractContextManager[None]] = paddle.base.dygraph.guard
kernel_name: Callable[[str], str] = core._get_phi_kernel_name
operator_names: Callable[[], list[str]] = core.get_all_op_names


def bump_version(tensor: paddle.Tensor) -> None:
    tensor._bump_inplace_version()


def has_memory(tensor: paddle.Tensor) -> bool:
    return bool(tensor._is_initialized())


def place_of_capsule(capsule: object) -> Any:
    return core.from_dlpack(capsule)._place()


@paddle.jit.marker.force_dynamic  # type: ignore[untyped-decorator]
def unsimulated(function: Callable[..., Any], *args: Any) -> Any:
    """Without full_graph, to_static would simulate each Python frame below this one."""
    simulator = core.set_eval_frame(None)
    try:
        return function(*args)
    finally:
        core.set_eval_frame(simulator)


def keep_tracers_out_of_ferrule() -> None:
    """to_static rewrites or simulates every function that it meets, and breaks some of ours."""
    folder = __file__.rsplit(os.sep, 3)[0] + os.sep
    core.eval_frame_skip_file_prefix((folder,))
    # Given the real module, Paddle would import all that it offers lazily.
    package = ModuleType("ferrule")
    package.__file__ = f"{folder}__init__.py"
    paddle.jit.ignore_module([package])


def walk_into_nodes() -> None:
    """Paddle has no registry of pytrees, so the three steps of its walk over values are extended.

    Without this, to_static would hand back the placeholders of its trace, whose use is a crash.
    """
    ours: dict[str, Callable[..., Any]] = {
        "is_sequence": lambda node: True,
        "_yield_value": lambda node: iter(node._flatten()[0].values()),
        "_sequence_like": lambda node, leaves: node._unflatten(node._flatten()[1], leaves),
    }

    def extended(theirs: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(theirs)
        def step(*args: Any, **kwargs: Any) -> Any:
            return (own if args and isinstance(args[0], Node) else theirs)(*args, **kwargs)

        return step

    steps = {name: extended(getattr(layers_utils, name), own) for name, own in ours.items()}
    vars(layers_utils).update(steps)

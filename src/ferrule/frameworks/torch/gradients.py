"""Gradients for functions other than kernels: the straight-through one, and a function's own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ferrule.frameworks.torch import compat
from ferrule.kernels.adapter import Differentiable


class _StraightThrough(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        """The gradient needs nothing."""

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return cotangent, None

    @staticmethod
    def jvp(context: Any, tangent: Tensor, _: Tensor) -> Tensor:
        return tangent.clone()


# An exported program keeps operators alone, and an operator may not return its argument.
_LIBRARY = torch.library.Library("ferrule", "FRAGMENT")
_NAME = _LIBRARY.define("straight_through(Tensor source, Tensor values) -> Tensor")
_LIBRARY.impl(_NAME, lambda source, values: values.clone(), "CompositeExplicitAutograd")
torch.library.register_autograd(f"ferrule::{_NAME}", _StraightThrough.backward, lib=_LIBRARY)


def straight_through(source: Tensor, values: Tensor) -> Tensor:
    """`values`, whose gradient goes to `source`."""
    if torch.compiler.is_exporting():
        return torch.ops.ferrule.straight_through(source, values)
    if (
        (source.requires_grad and torch.is_grad_enabled())
        or compat.functorch_is_active()
        or compat.forward_mode_is_active()
    ):
        return _StraightThrough.apply(source, values)
    return values


class _CustomGradient(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(function: Differentiable, *inputs: Tensor | None) -> Tensor:
        return function.forward(*inputs)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.function, *tensors = inputs
        # Under torch.func, only the backward pass learns which need a gradient.
        kept = zip(tensors, context.function.saves([True] * len(tensors)), strict=True)
        context.save_for_backward(*[tensor if is_kept else None for tensor, is_kept in kept])

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        needed = context.needs_input_grad[1:]
        return None, *context.function.backward(context.saved_tensors, cotangent, needed)


def custom_gradient(function: Differentiable, *inputs: Tensor | None) -> Tensor:
    if torch.compiler.is_exporting():
        # A strict export would keep the forward pass under no_grad, and lose gradients silently.
        return function.forward(*inputs)
    return _CustomGradient.apply(function, *inputs)

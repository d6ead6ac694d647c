"""Gradients for functions other than kernels: the straight-through one, and a function's own."""

from __future__ import annotations

from collections.abc import Sequence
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


class _Call:
    #: Which residuals are not None.
    present: list[bool]

    def __init__(self, function: Differentiable, inputs: Sequence[Tensor | None]) -> None:
        self.function = function
        # Under torch.func, only the backward pass learns which need a gradient.
        is_unknown, is_enabled = compat.functorch_is_active(), torch.is_grad_enabled()
        self.needed = [
            tensor is not None and (is_unknown or (is_enabled and tensor.requires_grad))
            for tensor in inputs
        ]


class _CustomGradient(torch.autograd.Function):  # type: ignore[misc]
    """Only inputs and outputs can be saved, so the residuals are outputs too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        result, residuals = call.function.forward_and_residuals(inputs, call.needed)
        call.present = [residual is not None for residual in residuals]
        return result, *[residual for residual in residuals if residual is not None]

    @staticmethod
    def setup_context(context: Any, inputs: Any, outputs: Any) -> None:
        context.call, *tensors = inputs
        call, residuals = context.call, iter(outputs[1:])
        kept = zip(tensors, call.function.saves(call.needed), strict=True)
        context.save_for_backward(
            *[tensor if is_kept else None for tensor, is_kept in kept],
            *[next(residuals) if is_present else None for is_present in call.present],
        )
        context.mark_non_differentiable(*outputs[1:])
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, cotangent: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        needed = context.needs_input_grad[1:]
        if cotangent is None:
            return (None,) * (1 + len(needed))
        return None, *context.call.function.backward(context.saved_tensors, cotangent, needed)


def custom_gradient(function: Differentiable, *inputs: Tensor | None) -> Tensor:
    if torch.compiler.is_exporting():
        # A strict export would keep the forward pass under no_grad, and lose gradients silently.
        return function.forward(*inputs)
    return _CustomGradient.apply(_Call(function, inputs), *inputs)[0]

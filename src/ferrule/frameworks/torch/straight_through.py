"""The values of one tensor with the gradient of another."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad


class _PassGradient(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(source: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        """The gradient needs nothing."""

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> tuple[Any, ...]:
        return cotangent, None

    @staticmethod
    def jvp(context: Any, tangent: torch.Tensor, _: Any) -> torch.Tensor:
        return tangent.clone()


# An exported program keeps operators alone, and an operator may not return its argument.
_LIBRARY = torch.library.Library("ferrule", "FRAGMENT")
_NAME = _LIBRARY.define("straight_through(Tensor source, Tensor values) -> Tensor")
_LIBRARY.impl(_NAME, lambda source, values: values.clone(), "CompositeExplicitAutograd")
torch.library.register_autograd(f"ferrule::{_NAME}", _PassGradient.backward, lib=_LIBRARY)


def pass_gradient(source: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_exporting():
        return torch.ops.ferrule.straight_through(source, values)
    if (
        (source.requires_grad and torch.is_grad_enabled())
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    ):
        return _PassGradient.apply(source, values)
    return values

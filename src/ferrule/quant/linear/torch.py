"""The products under PyTorch's autograd."""

from __future__ import annotations

from typing import Any

import torch

from ferrule.frameworks.torch.tensors import is_exporting
from ferrule.quant.linear import products


class _Product(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    # The options come one by one: functorch would take a tuple for a tree of arguments.
    @staticmethod
    def forward(
        x: Any, w: Any, seed: Any, recipe: str, grad_recipe: str, x_dtype: str, w_dtype: str
    ) -> Any:
        return products.forward(x, w, (recipe, grad_recipe, x_dtype, w_dtype))

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.save_for_backward(*inputs[:3])
        context.options = inputs[3:]

    @staticmethod
    def backward(context: Any, dy: Any) -> tuple[Any, ...]:
        x, w, seed = context.saved_tensors
        x = x if context.needs_input_grad[1] else None
        w = w if context.needs_input_grad[0] else None
        return *products.backward(x, w, dy, seed, context.options), *[None] * 5


def product(x: Any, w: Any, seed: Any, options: products.Options) -> Any:
    if is_exporting():
        # A strict export would keep the forward pass under no_grad, and lose gradients silently.
        return products.forward(x, w, options)
    return _Product.apply(x, w, seed, *options)

"""Tells what a module computes, so that another class can compute it in its place."""

from __future__ import annotations

import torch
from torch import nn

from ferrule.nn import experts
from ferrule.nn.converted import plain_class

#: Subclasses whose own `forward` is the plain product.
_PLAIN_LINEARS = ("FalconLinear",)


class Conv1D(nn.Module):
    """Stands for transformers' class of this name: a linear layer whose weight is `[in, out]`."""


def form_of(module: nn.Module) -> type[nn.Module] | None:
    """`nn.Linear`, `nn.Embedding`, `Conv1D`, or a class of `experts`."""
    cls = plain_class(module)
    for plain in (nn.Linear, nn.Embedding):
        if isinstance(module, plain):
            is_known = cls.forward is plain.forward or cls.__name__ in _PLAIN_LINEARS
            return plain if is_known or extends_forward(module) else None
    if cls.__name__ == "Conv1D" and hasattr(module, "nf"):
        return Conv1D
    return experts.form_of(module)


def extends_forward(module: nn.Module) -> bool:
    """Whether it is a subclass that leaves the product or the look-up to `super()`."""
    is_layer = isinstance(module, (nn.Linear, nn.Embedding))
    return is_layer and "super" in plain_class(module).forward.__code__.co_names


def weight_names(module: nn.Module) -> list[str]:
    if experts.form_of(module) is None:
        return ["weight"]
    return [name for name in experts.STACKS if name in module._parameters]


def is_transposed(module: nn.Module) -> bool:
    """Whether its weights have the inputs before the outputs."""
    return experts.is_transposed(module) if experts.form_of(module) else form_of(module) is Conv1D


def oriented(module: nn.Module, name: str) -> torch.Tensor:
    """A weight as `[out, in]`, or as a stack of such matrices."""
    weight = getattr(module, name)
    return weight.mT if is_transposed(module) else weight

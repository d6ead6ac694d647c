"""Gradients of an operator, from its kernel's vjp.

`torch.library.register_autograd` fails under `torch.func.grad` and gives zeros in forward mode.
Like torch's own operators, these record one level of differentiation and dispatch again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ferrule.core.errors import Code, Error
from ferrule.frameworks.torch import compat
from ferrule.frameworks.torch.tensors import DISPATCH, arranged, check_arguments, zeros_like
from ferrule.kernels.dispatch import as_tuple
from ferrule.kernels.kernel import Kernel
from ferrule.kernels.registry import lookup_operator


def _raise_no_gradient(name: str, cotangent: torch.Tensor, primal: Any, dtype: Any) -> Any:
    raise lookup_operator(name)._no_gradient()


# A compiler traces the backward pass before anyone asks for it, so the refusal is an operator.
_LIBRARY = torch.library.Library("ferrule", "FRAGMENT")
_NAME = _LIBRARY.define(
    "no_gradient(str name, Tensor cotangent, SymInt[] shape, ScalarType dtype) -> Tensor"
)
_LIBRARY.impl(_NAME, _raise_no_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    f"ferrule::{_NAME}",
    lambda name, cotangent, shape, dtype: cotangent.new_empty(shape, dtype=dtype),
    lib=_LIBRARY,
)


def _needs_gradient(values: Sequence[Any]) -> bool:
    if torch.is_grad_enabled() and compat.any_requires_grad(*values):
        return True
    return compat.forward_mode_is_active() and any(
        isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None
        for value in values
    )


def refuse_gradient(kernel: Kernel, values: Sequence[Any], reason: str) -> None:
    """A written tensor's history would miss the write, so this cannot wait for `backward`."""
    if _needs_gradient(values):
        raise Error(
            f"{kernel.signature.short_name}: a call with {reason} has no gradient, but a tensor "
            "requires one; detach it, or call under torch.no_grad()",
            code=Code.UNIMPLEMENTED,
        )


def _remember(context: Any, kernel: Kernel, args: Sequence[Any], outputs: Any) -> None:
    context.set_materialize_grads(False)
    context.has_vjp = kernel._vjp is not None
    if context.has_vjp:
        context.scalars = [None if isinstance(a, torch.Tensor) else a for a in args]
        context.save_for_backward(
            *(a if isinstance(a, torch.Tensor) else None for a in args), *outputs
        )
    else:
        context.specs = [(a.shape, a.dtype) if isinstance(a, torch.Tensor) else None for a in args]


def _gradients(context: Any, kernel: Kernel, cotangents: Sequence[Any]) -> list[Any]:
    needed = context.needs_input_grad[1:]
    given = next((cotangent for cotangent in cotangents if cotangent is not None), None)
    if given is None:
        return [None] * len(needed)
    if not context.has_vjp:
        return [
            torch.ops.ferrule.no_gradient(kernel._operator_name, given, *spec) if wanted else None
            for wanted, spec in zip(needed, context.specs, strict=True)
        ]
    saved = context.saved_tensors
    args = [s if t is None else t for s, t in zip(context.scalars, saved, strict=False)]
    outputs = saved[len(args) :]
    filled = [
        zeros_like(output) if cotangent is None and _is_inexact(output) else cotangent
        for output, cotangent in zip(outputs, cotangents, strict=True)
    ]
    check_arguments(kernel, args)
    return DISPATCH.gradients(kernel, arranged(kernel, args), outputs, filled)[: len(args)]


def _is_inexact(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def kernel_for(kernel: Kernel, operator: Any) -> Callable[..., Any]:
    """The operator's kernel for the Autograd dispatch key."""

    def forward(context: Any, run: Callable[..., Any], *args: Any) -> Any:
        returned = run(*args)
        _remember(context, kernel, args, as_tuple(returned))
        return returned

    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *_gradients(context, kernel, cotangents)

    def jvp(context: Any, *tangents: Any) -> Any:
        raise Error(
            f"{kernel.signature.short_name}: forward-mode differentiation is not supported; "
            "use reverse mode",
            code=Code.UNIMPLEMENTED,
        )

    rules: list[Callable[..., Any]] = [forward, backward, jvp]
    methods = {rule.__name__: staticmethod(rule) for rule in rules}
    function: Any = type(kernel.signature.short_name, (compat.OperatorFunction,), methods)

    def autograd_kernel(keys: Any, *args: Any) -> Any:
        def below_autograd(*args: Any) -> Any:
            return compat.redispatch_below_autograd(operator, keys, *args)

        if kernel.signature.mut_positions:
            refuse_gradient(kernel, args, "mut arguments")
        if not _needs_gradient(args):
            return below_autograd(*args)
        if not (compat.HAS_SINGLE_LEVEL and compat.functorch_is_active()):
            return function.apply(below_autograd, *args)
        with compat.single_level(below_autograd) as below_this_level:
            return function.apply(below_this_level, *args)

    return autograd_kernel

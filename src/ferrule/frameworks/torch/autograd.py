"""Gradients of an operator, from its kernel's vjp.

`torch.library.register_autograd` fails under `torch.func.grad` and gives zeros in forward mode.
Like torch's own operators, these record one level of differentiation and dispatch again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from ferrule.core.errors import Code, Error
from ferrule.core.operation import OPERATIONS, Operation
from ferrule.frameworks.torch.tensors import ADAPTER, arranged, check_arguments, zeros_like


def _raise_no_gradient(name: str, cotangent: torch.Tensor, primal: Any, dtype: Any) -> Any:
    raise OPERATIONS[name].no_gradient()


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
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*values):
        return True
    return forward_ad._current_level >= 0 and any(
        isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None
        for value in values
    )


def refuse_gradient(operation: Operation, values: Sequence[Any], reason: str) -> None:
    """A written tensor's history would miss the write, so this cannot wait for `backward`."""
    if _needs_gradient(values):
        raise Error(
            f"{operation.label}: a call with {reason} has no gradient, but a tensor requires one; "
            "detach it, or call under torch.no_grad()",
            code=Code.UNIMPLEMENTED,
        )


def _remember(context: Any, operation: Operation, args: Sequence[Any], outputs: Any) -> None:
    context.set_materialize_grads(False)
    context.has_vjp = operation.vjp is not None
    if context.has_vjp:
        context.scalars = [None if isinstance(a, torch.Tensor) else a for a in args]
        context.save_for_backward(
            *(a if isinstance(a, torch.Tensor) else None for a in args), *outputs
        )
    else:
        context.specs = [(a.shape, a.dtype) if isinstance(a, torch.Tensor) else None for a in args]


def _gradients(context: Any, operation: Operation, cotangents: Sequence[Any]) -> list[Any]:
    needed = context.needs_input_grad[1:]
    given = next((cotangent for cotangent in cotangents if cotangent is not None), None)
    if given is None:
        return [None] * len(needed)
    if not context.has_vjp:
        return [
            torch.ops.ferrule.no_gradient(operation.name, given, *spec) if wanted else None
            for wanted, spec in zip(needed, context.specs, strict=True)
        ]
    saved = context.saved_tensors
    args = [s if t is None else t for s, t in zip(context.scalars, saved, strict=False)]
    outputs = saved[len(args) :]
    filled = [
        zeros_like(output) if cotangent is None and _is_inexact(output) else cotangent
        for output, cotangent in zip(outputs, cotangents, strict=True)
    ]
    check_arguments(operation, args)
    return operation.gradients(ADAPTER, arranged(operation, args), outputs, filled)[: len(args)]


def _is_inexact(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def kernel_for(operation: Operation, operator: Any) -> Callable[..., Any]:
    """The operator's kernel for the Autograd dispatch key."""

    def forward(context: Any, run: Callable[..., Any], *args: Any) -> Any:
        returned = run(*args)
        _remember(context, operation, args, operation.results(returned))
        return returned

    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *_gradients(context, operation, cotangents)

    def jvp(context: Any, *tangents: Any) -> Any:
        raise Error(
            f"{operation.label}: forward-mode differentiation is not supported; use reverse mode",
            code=Code.UNIMPLEMENTED,
        )

    rules: list[Callable[..., Any]] = [forward, backward, jvp]
    methods = {rule.__name__: staticmethod(rule) for rule in rules}
    function: Any = type(operation.label, (_SingleLevelFunction,), methods)

    def kernel(keys: Any, *args: Any) -> Any:
        def below_autograd(*args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return operator.redispatch(keys & torch._C._after_autograd_keyset, *args)

        if operation.mut_positions:
            refuse_gradient(operation, args, "mut arguments")
        if not _needs_gradient(args):
            return below_autograd(*args)
        if not torch._C._are_functorch_transforms_active():
            return function.apply(below_autograd, *args)
        reverse, forward_mode = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()

        # `apply` turns differentiation off, but the transforms around this one still need it.
        def below_this_level(*args: Any) -> Any:
            with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward_mode):
                return below_autograd(*args)

        with enable_single_level_autograd_function():
            return function.apply(below_this_level, *args)

    return kernel

"""Derivatives of an operator, from its kernel's vjp and jvp.

`torch.library.register_autograd` fails under `torch.func.grad` and gives zeros in forward mode.
Like torch's own operators, these record one level of differentiation and dispatch again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ferrule.core.errors import Code, Error
from ferrule.frameworks.torch import compat, schema
from ferrule.frameworks.torch.refusals import AuxTangent
from ferrule.frameworks.torch.tensors import (
    DISPATCH,
    check_storage,
    tensors_in,
    without_autocast,
    zeros,
)
from ferrule.kernels.derivatives import Derivatives
from ferrule.kernels.kernel import Kernel


def _needs_gradient(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled() and compat.any_requires_grad(*tensors):
        return True
    return compat.forward_mode_is_active() and any(
        forward_ad.unpack_dual(tensor, level=0).tangent is not None for tensor in tensors
    )


def refuse_gradient(kernel: Kernel, values: Sequence[Any], reason: str) -> None:
    """A written tensor's history would miss the write, so this cannot wait for `backward`."""
    if _needs_gradient(tensors_in(values)):
        raise Error(
            f"{kernel.signature.short_name}: a call with {reason} has no gradient, but a tensor "
            "requires one; detach it, or call under torch.no_grad()",
            code=Code.UNIMPLEMENTED,
        )


def _remember(context: Any, call: Derivatives, tensors: Sequence[Tensor]) -> None:
    def needed_by(rule: Any) -> list[Tensor | None]:
        return [t if kept else None for t, kept in zip(tensors, call.needed_by(rule), strict=True)]

    context.set_materialize_grads(False)
    context.call, context.vjp = call, call.kernel._vjp
    context.types, context.device = [tensor.dtype for tensor in tensors], tensors[0].device
    context.save_for_backward(*needed_by(call.kernel._vjp))
    if compat.forward_mode_is_active():
        context.save_for_forward(*needed_by(call.kernel._jvp))


def _filled(context: Any, given: Sequence[Tensor | None], start: int) -> list[Any]:
    """With zeros for the floats that have no cotangent or tangent. They count from `start`."""
    rows = zip(given, context.call.shapes[start:], context.types[start:], strict=False)
    return [
        zeros(shape, dtype, context.device) if t is None and _is_inexact(dtype) else t
        for t, shape, dtype in rows
    ]


def _scope(context: Any) -> contextlib.AbstractContextManager[None]:
    """A compiler would run a rule under the forward pass's autocast, and eager mode would not."""
    casts = context.call.kernel._autocast is not None
    return without_autocast(context.device) if casts else contextlib.nullcontext()


def _gradients(context: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    call: Derivatives = context.call
    needed = context.needs_input_grad[1:]
    kernel, label = call.kernel, call.kernel.signature.short_name
    given = next((cotangent for cotangent in cotangents if cotangent is not None), None)
    if given is None:
        return [None] * len(needed)
    if context.vjp is None:
        return [
            torch.ops.ferrule.no_gradient(kernel._operator_name, given, *spec) if wanted else None
            for wanted, *spec in zip(needed, call.shapes, context.types, strict=False)
        ]
    checks = [
        torch.ops.ferrule.aux_gradient(label, name, cotangent.detach())
        for index, name in call.aux.items()
        if (cotangent := cotangents[index]) is not None
    ]
    saved = context.saved_tensors
    for position, tensor in zip(call.inputs.positions, saved, strict=False):
        if tensor is not None:
            check_storage(tensor, f"{label}: {kernel.signature.inputs[position].name}")
    with _scope(context):
        found = call.pull_back(context.vjp, saved, _filled(context, cotangents, len(needed)))
    for zero in checks:  # Or else a compiler would drop the check.
        found = [None if gradient is None else gradient + zero for gradient in found]
    return found


def _tangents(context: Any, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    call, count = context.call, len(tangents)
    # torch turns forward mode off here, which would give zeros for a second derivative.
    with compat.outer_forward_mode(), _scope(context):
        saved = [
            t if t is None else forward_ad.unpack_dual(t, level=0).primal
            for t in context.saved_tensors
        ]
        found = call.push_forward(call.kernel._jvp, saved, _filled(context, tangents, 0))
        rows = zip(_filled(context, found, count), context.types[count:], strict=True)
        # A tangent that is also an argument's would be changed with the output.
        found = [t.to(dtype, copy=True) if _is_inexact(dtype) else None for t, dtype in rows]
    for index, name in call.aux.items():
        if found[index] is not None:
            found[index] = AuxTangent(found[index], call.kernel.signature.short_name, name)
    return found


def _is_inexact(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def kernel_for(kernel: Kernel, operator: Any) -> Callable[..., Any]:
    """The operator's kernel for the Autograd dispatch key."""

    def forward(context: Any, run: Callable[[], Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        call, outputs = run()
        _remember(context, call, (*inputs, *outputs))
        return tuple(outputs)

    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *_gradients(context, cotangents)

    def jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        return tuple(_tangents(context, tangents))

    rules: list[Callable[..., Any]] = [forward, backward, jvp]
    methods = {rule.__name__: staticmethod(rule) for rule in rules}
    function: Any = type(kernel.signature.short_name, (compat.OperatorFunction,), methods)

    def autograd_kernel(keys: Any, *args: Any) -> Any:
        inputs, calls = tensors_in(args), []
        if kernel.signature.mut_positions:
            refuse_gradient(kernel, inputs, "mut arguments")
        if not _needs_gradient(inputs):
            return compat.redispatch_below_autograd(operator, keys, *args)

        def run() -> tuple[Derivatives, list[Tensor]]:
            result = compat.redispatch_below_autograd(operator, keys, *args)
            values = schema.from_arguments(kernel, args)
            outputs = schema.from_result(kernel, values, result)
            calls.append(Derivatives.of(DISPATCH, kernel, values, outputs))
            return calls[0], calls[0].outputs.flatten(outputs)

        if compat.HAS_SINGLE_LEVEL and compat.functorch_is_active():
            with compat.single_level(run) as below_this_level:
                outputs = function.apply(below_this_level, *inputs)
        else:
            outputs = function.apply(run, *inputs)
        return schema.to_result(kernel, args, calls[0].outputs.nest(outputs))

    return autograd_kernel

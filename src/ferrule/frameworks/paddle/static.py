"""Calls while Paddle traces: an operator makes the eager call, and a PyLayer adds the gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.jit.dy2static.py_layer import StaticPyLayerContext

from ferrule.core import devices
from ferrule.core.adapters import Adapter
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.dtypes import lanes
from ferrule.core.errors import Code, DTypeError
from ferrule.core.operation import Operation, bare
from ferrule.frameworks.paddle import eager
from ferrule.frameworks.paddle.arrays import copy, stored_type
from ferrule.frameworks.paddle.graph import meta, operator, traced


def call(
    adapter: Adapter, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    values, out = operation.arrange(adapter, args, kwargs)
    values = [traced(value) for value in values]
    out = out and tuple(map(traced, out))
    binding = operation.bind(adapter, values, out)
    operation.choose(devices.device(paddle.device.get_device(), "paddle"), binding.types)
    arguments = eager.Arguments(adapter, operation, values, binding)
    arrays = [values[index] for index in arguments.positions]
    mutated = [values[index] for index in operation.mut_positions]
    metas = [meta(array) for array in mutated if array is not None]
    for parameter, spec in zip(operation.signature.outputs, binding.outputs, strict=True):
        shape = [-1 if size is None else size for size in spec.shape]
        if shape and shape[-1] > 0:
            shape[-1] //= lanes(spec.dtype)
        if not parameter.scratch:
            metas.append((stored_type(spec.dtype), shape))

    def forward(*tensors: Any) -> Sequence[Any]:
        # A graph sees only what an operator returns, so the kernel writes to copies.
        given = arguments.with_arrays(tensors)
        for index in set(operation.mut_positions).intersection(arguments.positions):
            given[index] = copy(given[index])
        return [r for r in operation.results(eager.run(adapter, operation, given)) if r is not None]

    if not metas:
        return bare(mutated)
    recorded = paddle.is_grad_enabled() and not all(
        a.stop_gradient for a in (*arrays, *(out or ()))
    )
    if recorded:
        eager.check_recordable(operation, values, out)
    made = iter(operator(operation.name, forward, arrays, metas))
    written = [None if a is None else _write(next(made), a) for a in (*mutated, *(out or ()))]
    results = [*written, *made]
    return bare(_with_vjp(arguments, arrays, results) if recorded else results)


def graft(x: Any, result: Any) -> Any:
    """`result`, whose gradient goes to `x`."""
    return _layer([traced(x)], [result], lambda dy: [paddle.cast(dy, x.dtype)])[0]


def _write(result: Any, target: Any) -> Any:
    paddle.assign(result, target)
    return target


def _layer(
    inputs: Sequence[Any],
    results: Sequence[Any],
    backward: Callable[..., Sequence[Any]],
    save: Callable[[Sequence[Any]], None] = lambda _: None,
) -> list[Any]:
    """`results` again, with `backward` from their cotangents to gradients of the first `inputs`."""

    # Paddle counts a value that is given twice as one operand, with one gradient.
    operands: list[Any] = []
    for value in (*inputs, *results):
        if not any(value.is_same(known) for known in operands):
            operands.append(value)

    def forward(*_: Any) -> list[Any]:
        # A view of a `mut` array would let later operators overwrite that array.
        outputs = [
            paddle.assign(r) if any(map(r.is_same, inputs)) else paddle._C_ops.share_data(r)
            for r in results
        ]
        for output in outputs:
            output.stop_gradient = False
        save(outputs)
        return outputs

    def summed_backward(*cotangents: Any) -> list[Any]:
        found = list(zip(inputs, backward(*cotangents), strict=False))
        parts = ([g for value, g in found if value.is_same(operand)] for operand in operands)
        return [sum(part[1:], part[0]) if part else None for part in parts]

    outputs = paddle.static.nn.static_pylayer(forward, operands, summed_backward)
    outputs = [outputs] if len(results) == 1 else outputs
    for output in outputs:
        output.stop_gradient = False
    return outputs  # type: ignore[no-any-return]


def _has_static_gradient(operation: Operation, result: Any) -> bool:
    element = find_dtype(result.dtype)
    is_fp8 = element.name.startswith("float8")
    if is_fp8 and operation.vjp is not None:
        raise DTypeError(
            f"{operation.label}: a static graph of Paddle has no gradients of {element}",
            code=Code.UNIMPLEMENTED,
        )
    return not is_fp8


def _with_vjp(arguments: eager.Arguments, arrays: list[Any], results: list[Any]) -> list[Any]:
    """Paddle builds the backward graph whether or not it will run, so the vjp is an operator too.

    Only running it can then fail for want of a vjp, and the vjp sees real sizes.
    """
    operation, context = arguments.operation, StaticPyLayerContext()
    followed = [index for index, follows in enumerate(arguments.followed(results)) if follows]
    live = [index for index in followed if _has_static_gradient(operation, results[index])]
    if not live:
        return results
    wanted = [index for index, wants in enumerate(arguments.wanted) if wants]
    others = [result for i, result in enumerate(results) if i not in live and result is not None]

    def merged(outputs: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
        first, second = iter(outputs), iter(rest)
        return [
            None if r is None else next(first if i in live else second)
            for i, r in enumerate(results)
        ]

    def vjp(*tensors: Any) -> list[Any]:
        stream = iter(tensors)
        inputs, rest, outputs, cotangents = (
            [next(stream) for _ in group] for group in (arrays, others, live, live)
        )
        # The backward graph runs whole, with zeros for the outputs that nobody asked about.
        if operation.vjp is None and not any(c.astype("bool").any() for c in cotangents):
            return [paddle.zeros_like(inputs[index]) for index in wanted]
        found = eager.gradients(
            arguments,
            inputs,
            merged(outputs, rest),
            merged(cotangents, [None] * len(rest)),
        )
        # The graph may overwrite a result, so none may be a view of an operand.
        return [
            paddle.zeros_like(inputs[i]) if found[i] is None else copy(found[i]) for i in wanted
        ]

    def backward(*cotangents: Any) -> list[Any]:
        operands, metas = [*context.saved_tensor(), *cotangents], [meta(arrays[i]) for i in wanted]
        return operator(f"{operation.name}_vjp", vjp, operands, metas)

    inputs = [*(arrays[index] for index in wanted), *arrays, *others]
    outputs = _layer(
        inputs,
        [results[index] for index in live],
        backward,
        lambda made: context.save_for_backward(*arrays, *others, *made),
    )
    return merged(outputs, others)

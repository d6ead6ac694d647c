"""Calls while Paddle traces: an operator makes the eager call, and a PyLayer adds the gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import paddle

from ferrule.core import devices
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.dtypes import lanes
from ferrule.core.errors import Code, DTypeError
from ferrule.frameworks.paddle import compat, eager
from ferrule.frameworks.paddle.arrays import DISPATCH, copy, is_differentiable, stored_type
from ferrule.frameworks.paddle.graph import meta, operator, traced
from ferrule.kernels.dispatch import as_tuple, unwrap_single
from ferrule.kernels.kernel import Kernel

#: The operators that should have had a gradient. Each has a name of its own.
_WITHOUT_VJP: Final[set[str]] = set()


def call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values, out = DISPATCH.arrange(kernel, args, kwargs)
    values = [traced(value) for value in values]
    out = out and tuple(map(traced, out))
    binding = DISPATCH.bind(kernel, values, out)
    kernel._choose(devices.device(paddle.device.get_device(), "paddle"), binding.types)
    arguments = eager.Arguments(kernel, values, binding)
    arrays = [values[index] for index in arguments.positions]
    mutated = [values[index] for index in kernel.signature.mut_positions]
    metas = [meta(array) for array in mutated if array is not None]
    for parameter, spec in zip(kernel.signature.outputs, binding.outputs, strict=True):
        shape = [-1 if size is None else size for size in spec.shape]
        if shape and shape[-1] > 0:
            shape[-1] //= lanes(spec.dtype)
        if not parameter.scratch:
            metas.append((stored_type(spec.dtype), shape))

    def forward(*tensors: Any) -> Sequence[Any]:
        # A graph sees only what an operator returns, so the kernel writes to copies.
        given = arguments.with_arrays(tensors)
        for index in set(kernel.signature.mut_positions).intersection(arguments.positions):
            given[index] = copy(given[index])
        return [r for r in as_tuple(eager.run(kernel, given)) if r is not None]

    if not metas:
        return unwrap_single(mutated)
    recorded = paddle.is_grad_enabled() and not all(
        array.stop_gradient for array in (*arrays, *(out or ()))
    )
    if recorded:
        eager.check_recordable(kernel, values, out)
    fresh = operator(kernel._operator_name, forward, arrays, metas)
    made = iter(fresh)
    written = [None if a is None else _write(next(made), a) for a in (*mutated, *(out or ()))]
    results = [*written, *made]
    if kernel._vjp is not None:
        return unwrap_single(_with_vjp(arguments, arrays, results) if recorded else results)
    if paddle.is_grad_enabled() and (sources := _sources(arrays)):
        _WITHOUT_VJP.add(fresh[0].get_defining_op().name())
        # Later operators may overwrite what they get, which must not be a view of a `mut` array.
        results[: len(written)] = [paddle.assign(a) if _has_gradient(a) else a for a in written]
        results = _without_vjp(kernel, sources, results)
    return unwrap_single(results)


def straight_through(x: Any, result: Any) -> Any:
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
        outputs = [compat.share_data(result) for result in results]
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
    return outputs


def _has_gradient(value: Any) -> bool:
    """A static graph can neither fill nor add gradients of a byte."""
    return value is not None and is_differentiable(value) and find_dtype(value.dtype).bits > 8


def _replaced(results: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    """`results`, with `new` in the places of those that have gradients."""
    remaining = iter(new)
    return [next(remaining) if _has_gradient(result) else result for result in results]


def _sources(values: Sequence[Any]) -> list[Any]:
    """The values that want a gradient: among these, or behind the codes that kernels made."""
    found = []
    for value in values:
        if not value.stop_gradient:
            found.append(value)
        elif value.is_dense_tensor_type() and find_dtype(value.dtype).bits == 8:
            maker = value.get_defining_op()
            if maker is not None and maker.name() in ("pd_op.reshape", "pd_op.transpose"):
                found += _sources(maker.operands_source()[:1])
            elif maker is not None and maker.name() in _WITHOUT_VJP:
                found += _sources(maker.operands_source())
    return found


def _without_vjp(kernel: Kernel, sources: list[Any], results: list[Any]) -> list[Any]:
    """Paddle builds the backward graph whether or not it will run, so only running it fails."""
    live, context = list(filter(_has_gradient, results)), compat.StaticPyLayerContext()
    if not live:
        return results

    def refuse(*tensors: Any) -> list[Any]:
        # The backward graph runs whole, with zeros for the outputs that nobody asked about.
        if any(cotangent.astype("bool").any() for cotangent in tensors[len(sources) :]):
            raise kernel._no_gradient()
        return [paddle.zeros_like(source) for source in tensors[: len(sources)]]

    def backward(*cotangents: Any) -> list[Any]:
        operands, metas = [*context.saved_tensor(), *cotangents], list(map(meta, sources))
        return operator(f"{kernel._operator_name}_has_no_vjp", refuse, operands, metas)

    outputs = _layer(sources, live, backward, lambda _: context.save_for_backward(*sources))
    return _replaced(results, outputs)


def _with_vjp(arguments: eager.Arguments, arrays: list[Any], results: list[Any]) -> list[Any]:
    """The vjp is an operator too, so that it sees real sizes and may use any Python."""
    kernel, context = arguments.kernel, compat.StaticPyLayerContext()
    for result in results:
        if is_differentiable(result) and not _has_gradient(result):
            raise DTypeError(
                f"{kernel.signature.short_name}: a static graph of Paddle has no gradients of "
                f"{find_dtype(result.dtype)}",
                code=Code.UNIMPLEMENTED,
            )
    live = list(filter(_has_gradient, results))
    if not live:
        return results
    others = [result for result in results if not _has_gradient(result)]
    wanted = [index for index, wants in enumerate(arguments.wanted) if wants]
    is_live = list(map(_has_gradient, results))

    def vjp(*tensors: Any) -> list[Any]:
        stream = iter(tensors)
        inputs, outputs = ([next(stream) for _ in group] for group in (arrays, results))
        cotangents = [next(stream) if flag else None for flag in is_live]
        found = eager.gradients(arguments, inputs, outputs, cotangents)
        # The graph may overwrite a result, so none may be a view of an operand.
        return [
            paddle.zeros_like(inputs[i]) if found[i] is None else copy(found[i]) for i in wanted
        ]

    def save(outputs: Sequence[Any]) -> None:
        context.save_for_backward(*arrays, *_replaced(results, outputs))

    def backward(*cotangents: Any) -> list[Any]:
        operands, metas = [*context.saved_tensor(), *cotangents], [meta(arrays[i]) for i in wanted]
        return operator(f"{kernel._operator_name}_vjp", vjp, operands, metas)

    inputs = [*(arrays[index] for index in wanted), *arrays, *others]
    return _replaced(results, _layer(inputs, live, backward, save))

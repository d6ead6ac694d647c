"""Calls while Paddle traces: an operator makes the eager call, and a PyLayer adds the gradient."""

from __future__ import annotations

import itertools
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
from ferrule.kernels.dispatch import unwrap_single
from ferrule.kernels.kernel import Kernel
from ferrule.signature.nesting import arrays_in, map_arrays

#: The operators that should have had a gradient. Each has a name of its own.
_WITHOUT_VJP: Final[set[str]] = set()


def call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values, out = DISPATCH.arrange(kernel, args, kwargs)
    signature = kernel.signature
    values, targets = map_arrays(traced, values), map_arrays(traced, out or ())
    out = out and tuple(targets)
    binding = DISPATCH.bind(kernel, values, out)
    kernel._choose(devices.device(paddle.device.get_device(), "paddle"), binding.types)
    arguments = eager.Arguments(kernel, values, binding)
    arrays = arguments.inputs.flatten(values)
    is_written = [position in signature.mut_positions for position in arguments.inputs.positions]
    mutated, targets = [*itertools.compress(arrays, is_written)], arrays_in(targets)
    metas = [*map(meta, mutated)]
    for spec in arrays_in(binding.returned(signature)):
        shape = [-1 if size is None else size for size in spec.shape]
        if shape and shape[-1] > 0:
            shape[-1] //= lanes(spec.dtype)
        metas.append((stored_type(spec.dtype), shape))

    def forward(*tensors: Any) -> Sequence[Any]:
        # A graph sees only what an operator returns, so the kernel writes to copies.
        return arguments.run(
            [copy(t) if w else t for t, w in zip(tensors, is_written, strict=True)]
        )

    def returned(results: Sequence[Any]) -> Any:
        return unwrap_single(arguments.results.nest(results))

    if not metas:
        return returned([])
    recorded = paddle.is_grad_enabled() and not all(
        array.stop_gradient for array in (*arrays, *targets)
    )
    if recorded:
        eager.check_recordable(kernel, values, out)
    fresh = operator(kernel._operator_name, forward, arrays, metas)
    made = iter(fresh)
    written = [_write(next(made), array) for array in (*mutated, *targets)]
    results = [*written, *made]
    if kernel._vjp is not None:
        return returned(_with_vjp(arguments, arrays, results) if recorded else results)
    if paddle.is_grad_enabled() and (sources := _sources(arrays)):
        _WITHOUT_VJP.add(fresh[0].get_defining_op().name())
        # Later operators may overwrite what they get, which must not be a view of a `mut` array.
        results[: len(written)] = [paddle.assign(a) if _has_gradient(a) else a for a in written]
        results = _without_vjp(kernel, sources, results)
    return returned(results)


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
    return is_differentiable(value.dtype) and find_dtype(value.dtype).bits > 8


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
        if is_differentiable(result.dtype) and not _has_gradient(result):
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
        every = [*inputs, *outputs]
        found = eager.gradients(arguments, [*map(meta, every)], every, cotangents)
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

"""Calls while Paddle traces: a Python operator that makes the eager call, inside a PyLayer."""

from __future__ import annotations

import itertools
import os
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, Final

import paddle
from paddle.base.dygraph.base import _convert_into_variable
from paddle.jit.dy2static.py_layer import StaticPyLayerContext

from ferrule.core import devices
from ferrule.core.adapters import Adapter
from ferrule.core.dtypes import lanes
from ferrule.core.operation import Operation, bare
from ferrule.frameworks.paddle import eager
from ferrule.frameworks.paddle.arrays import copy, is_differentiable, stored_type

#: A type and a shape, where -1 is a size that is not known yet.
_Meta = tuple[Any, list[int]]
_SERIALS: Final = itertools.count()


def _keep_source_as_it_is() -> None:
    """to_static rewrites every function that it meets, unless its file lies in an ignored module.

    It would also import all that the real module offers lazily, so an empty one stands in.
    """
    package = types.ModuleType("ferrule")
    package.__file__ = __file__.rsplit(os.sep, 3)[0] + os.sep + "__init__.py"
    paddle.jit.ignore_module([package])


_keep_source_as_it_is()


def call(
    adapter: Adapter, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    values, out = operation.arrange(adapter, args, kwargs)
    values = [_traced(value) for value in values]
    out = out and tuple(map(_traced, out))
    binding = operation.bind(adapter, values, out)
    operation.resolve(devices.device(paddle.device.get_device(), "paddle"), binding.types)
    arguments = eager.Arguments(adapter, operation, values)
    arrays = [values[index] for index in arguments.positions]
    mutated = [values[index] for index in operation.mut_positions]
    metas = [_meta(array) for array in mutated if array is not None]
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
    if paddle.is_grad_enabled() and not all(a.stop_gradient for a in (*arrays, *(out or ()))):
        eager.check_recordable(operation, values, out)
        results = _differentiable(arguments, forward, arrays, metas)
    else:
        results = _operator(operation.name, forward, arrays, metas)
    remaining = iter(results)
    written = [None if a is None else _write(next(remaining), a) for a in (*mutated, *(out or ()))]
    return bare([*written, *remaining])


def graft(x: Any, result: Any) -> Any:
    """`result`, whose gradient goes to `x`."""
    x = _traced(x)
    grafted = paddle.static.nn.static_pylayer(
        lambda _, value: paddle.assign(value),
        [x, result],
        lambda cotangent: (paddle.cast(cotangent, x.dtype), None),
    )
    grafted.stop_gradient = False
    return grafted


def _traced(value: Any) -> Any:
    """A tensor that the traced function did not get as an argument enters the graph here."""
    return _convert_into_variable(value) if isinstance(value, paddle.Tensor) else value


def _meta(array: Any) -> _Meta:
    return array.dtype, list(array.shape)


def _write(result: Any, target: Any) -> Any:
    paddle.assign(result, target)
    return target if result.stop_gradient else result


def _operator(
    name: str, function: Callable[..., Sequence[Any]], inputs: Sequence[Any], metas: Sequence[_Meta]
) -> list[Any]:
    """Adds an operator that calls `function` with tensors each time that the graph runs."""

    def run(*tensors: Any) -> Any:
        with paddle.no_grad():
            return bare(function(*tensors))

    def infer(*_: Any) -> Any:
        return bare([paddle.static.MetaTensor(dtype=kind, shape=shape) for kind, shape in metas])

    names = [f"input{index}" for index in range(len(inputs))]
    # Paddle binds operands by the names in a function's code, and takes no *args.
    named = eval(f"lambda f: lambda {', '.join(names)}: f({', '.join(names)})")
    operator = paddle.static.register_op(
        named(run),
        # Paddle keeps the first function for each name.
        name=f"ferrule_{re.sub('::', '_', name)}_{next(_SERIALS)}",
        infer_meta=named(infer),
        input_names=names,
        output_names=[f"output{index}" for index in range(len(metas))],
    )
    results = operator(*inputs)
    results = [results] if len(metas) == 1 else list(results)
    for result in results:
        result.stop_gradient = True
    return results


def _differentiable(
    arguments: eager.Arguments,
    forward: Callable[..., Sequence[Any]],
    arrays: Sequence[Any],
    metas: Sequence[_Meta],
) -> list[Any]:
    """Paddle builds the backward graph whether or not it will run, so the vjp is an operator too.

    Only running it can then fail for want of a vjp, and the vjp sees real sizes.
    """
    operation, count = arguments.operation, len(arrays)
    context = StaticPyLayerContext()
    wanted = [p for p, w in zip(arguments.positions, arguments.wanted, strict=True) if w]

    def traced_forward(*inputs: Any) -> list[Any]:
        results = _operator(operation.name, forward, inputs, metas)
        context.save_for_backward(*inputs, *results)
        for result in results:
            result.stop_gradient = not is_differentiable(result)
        return results

    def vjp(*tensors: Any) -> list[Any]:
        values, outputs = arguments.with_arrays(tensors[:count]), tensors[count:][: len(metas)]
        cotangents = tensors[count + len(metas) :]
        found = eager.gradients(arguments.adapter, operation, values, outputs, cotangents)
        # The graph may overwrite a result, so none may be a view of an operand.
        return [
            paddle.zeros_like(values[p]) if found[p] is None else copy(found[p]) for p in wanted
        ]

    def traced_backward(*cotangents: Any) -> list[Any]:
        inputs = [_meta(a) for a, w in zip(arrays, arguments.wanted, strict=True) if w]
        operands = [*context.saved_tensor(), *cotangents]
        found = iter(_operator(f"{operation.name}_vjp", vjp, operands, inputs))
        return [next(found) if w else None for w in arguments.wanted]

    results = paddle.static.nn.static_pylayer(traced_forward, list(arrays), traced_backward)
    results = [results] if len(metas) == 1 else results
    for result in results:
        result.stop_gradient = not is_differentiable(result)
    return results  # type: ignore[no-any-return]

"""Python functions as operators of a static graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Final

import paddle

from ferrule.frameworks.paddle import compat
from ferrule.kernels.dispatch import unwrap_single

#: A type and a shape, where -1 is a size that is not known yet.
Meta = tuple[Any, list[int]]
_SERIALS: Final = itertools.count()


def traced(value: Any) -> Any:
    """A tensor that the traced function did not get as an argument enters the graph here."""
    return compat.to_traced_value(value) if isinstance(value, paddle.Tensor) else value


def meta(array: Any) -> Meta:
    return array.dtype, list(array.shape)


def operator(
    name: str, function: Callable[..., Sequence[Any]], inputs: Sequence[Any], metas: Sequence[Meta]
) -> list[Any]:
    """Adds an operator that calls `function` with tensors each time that the graph runs.

    If it raises, Paddle prints that exception, and raises a SystemError that names the operator.
    """

    def run(*tensors: Any) -> Any:
        with paddle.no_grad():
            return unwrap_single(function(*tensors))

    def infer(*_: Any) -> Any:
        return unwrap_single(
            [paddle.static.MetaTensor(dtype=kind, shape=shape) for kind, shape in metas]
        )

    names = [f"input{index}" for index in range(len(inputs))]
    # Paddle binds operands by the names in a function's code, and takes no *args.
    named = eval(f"lambda f: lambda {', '.join(names)}: f({', '.join(names)})")
    add = paddle.static.register_op(
        named(run),
        # Paddle keeps the first function for each name.
        name=f"ferrule_{name.replace('::', '_')}_{next(_SERIALS)}",
        infer_meta=named(infer),
        input_names=names,
        output_names=[f"output{index}" for index in range(len(metas))],
    )
    results = add(*map(traced, inputs))
    results = [results] if len(metas) == 1 else list(results)
    for result in results:
        result.stop_gradient = True
    return results

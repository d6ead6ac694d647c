"""Calls in Paddle's dynamic mode, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import paddle
from paddle.autograd import PyLayer

from ferrule.core.adapters import Adapter
from ferrule.core.errors import Code, Error
from ferrule.core.operation import Operation, bare
from ferrule.frameworks.paddle.arrays import HOST, is_differentiable

_Tensor: Final = paddle.Tensor


def call(
    adapter: Adapter, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not operation.mut_positions and "out" not in kwargs and _plain((*args, *kwargs.values())):
        result = operation.plan.call(HOST, args, kwargs)
        if result is not NotImplemented:
            return result
    values, out = operation.arrange(adapter, args, kwargs)
    arrays = [values[index] for index in operation.array_positions if values[index] is not None]
    if not _plain((*arrays, *(out or ()))):
        operation.bind(adapter, values, out)
        if paddle.is_grad_enabled():
            check_recordable(operation, values, out)
            return bare(_listed(_Call.apply(Arguments(adapter, operation, values), *arrays)))
    return run(adapter, operation, values, out)


def run(
    adapter: Adapter, operation: Operation, values: Sequence[Any], out: Sequence[Any] | None = None
) -> Any:
    """The call with no record for autograd, except that what it writes counts as changed."""
    written = [*(values[index] for index in operation.mut_positions), *(out or ())]
    if written:
        operation.bind(adapter, values, out)
    # First, because a kernel that fails may have written already.
    for array in written:
        if array is not None:
            array._bump_inplace_version()
    return operation.run(adapter, HOST, values, out)


def check_recordable(
    operation: Operation, values: Sequence[Any], out: Sequence[Any] | None
) -> None:
    """Refuses the writes that a gradient cannot follow, in a call where some tensor wants one."""
    if out is not None:
        raise Error(
            f"{operation.label}: out= cannot be used where a gradient is required; "
            "call it under paddle.no_grad()",
            code=Code.FAILED_PRECONDITION,
        )
    for index in operation.mut_positions:
        if values[index] is not None and not values[index].stop_gradient:
            raise Error(
                f"{operation.label}: {operation.signature.inputs[index].name} is written and "
                "requires a gradient, but a kernel with mut arguments has no vjp; "
                "call it under paddle.no_grad()",
                code=Code.FAILED_PRECONDITION,
            )


def gradients(
    adapter: Adapter,
    operation: Operation,
    values: Sequence[Any],
    outputs: Sequence[Any],
    cotangents: Sequence[Any],
) -> list[Any]:
    """The vjp's gradients, one for each argument and in its type."""
    found = operation.gradients(adapter, values, outputs, cotangents)
    return [
        g.astype(value.dtype) if g is not None and g.dtype != value.dtype else g
        for g, value in zip(found, values, strict=True)
    ]


def graft(x: Any, result: Any) -> Any:
    """`result`, whose gradient goes to `x`."""
    return _Graft.apply(x, result)


def _plain(values: Sequence[Any]) -> bool:
    """Whether the native call may have them as they are."""
    for value in values:
        if isinstance(value, _Tensor) and (not value.stop_gradient or not _reachable(value)):
            return False
    return True


def _reachable(tensor: Any) -> bool:
    # DLPack would show one shard of a distributed tensor, and Paddle's xpu as Intel's.
    return not (tensor.is_dist() or tensor.place.is_xpu_place())


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else (results,)


class Arguments:
    """A call without its tensors, which a context may hold only as saved ones."""

    def __init__(self, adapter: Adapter, operation: Operation, values: Sequence[Any]) -> None:
        self.adapter, self.operation = adapter, operation
        self.positions = [i for i in operation.array_positions if values[i] is not None]
        self.wanted = [not values[i].stop_gradient for i in self.positions]
        self._scalars = [None if i in self.positions else v for i, v in enumerate(values)]

    def with_arrays(self, arrays: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.positions, arrays, strict=True))
        return [given.get(index, scalar) for index, scalar in enumerate(self._scalars)]


class _Call(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Arguments, *arrays: Any) -> Any:
        results = call.operation.results(
            run(call.adapter, call.operation, call.with_arrays(arrays))
        )
        ctx.call = call
        ctx.mark_non_differentiable(
            *(r for r in results if r is not None and not is_differentiable(r))
        )
        saved = () if call.operation.mut_positions else (*arrays, *results)
        ctx.save_for_backward(*saved)
        # A PyLayer does not check for itself that what it saved is unchanged.
        ctx.versions = [array.inplace_version for array in saved]
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        call: Arguments = ctx.call
        operation = call.operation
        if operation.vjp is None:
            raise operation.no_gradient()
        saved = ctx.saved_tensor()
        if [array.inplace_version for array in saved] != ctx.versions:
            raise Error(
                f"{operation.label}: a tensor that its gradient needs was changed in place",
                code=Code.FAILED_PRECONDITION,
            )
        count = len(call.positions)
        values, outputs = call.with_arrays(saved[:count]), saved[count:]
        found = gradients(call.adapter, operation, values, outputs, cotangents)
        return tuple(
            found[index] if wanted else None
            for index, wanted in zip(call.positions, call.wanted, strict=True)
        )


class _Graft(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, result: Any) -> Any:
        ctx.dtype = x.dtype
        return result.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return cotangent.astype(ctx.dtype), None

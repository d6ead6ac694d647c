"""Calls in Paddle's dynamic mode, and their gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Final

import paddle
from paddle.autograd import PyLayer

from ferrule.core.adapters import Adapter
from ferrule.core.binding import Binding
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
        binding = operation.bind(adapter, values, out)
        if paddle.is_grad_enabled():
            check_recordable(operation, values, out)
            return bare(_record(Arguments(adapter, operation, values, binding), arrays))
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
        array = values[index]
        if array is None or array.stop_gradient:
            continue
        if not paddle.in_dynamic_mode() or array.is_leaf:
            raise Error(
                f"{operation.label}: {operation.signature.inputs[index].name} is written and "
                "requires a gradient, but a kernel with mut arguments has no vjp; "
                "call it under paddle.no_grad()",
                code=Code.FAILED_PRECONDITION,
            )


def gradients(
    call: Arguments, arrays: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]
) -> list[Any]:
    """The vjp's gradient for each of `arrays` that wants one, in that array's type."""
    operation = call.operation
    if operation.vjp is None:
        raise operation.no_gradient()
    filled = [_cotangent(*pair) for pair in zip(outputs, cotangents, strict=True)]
    found = operation.gradients(call.adapter, call.with_arrays(arrays), outputs, filled)
    return [
        found[index].astype(array.dtype) if wanted and found[index] is not None else None
        for index, array, wanted in zip(call.positions, arrays, call.wanted, strict=True)
    ]


def _cotangent(output: Any, given: Any) -> Any:
    if not is_differentiable(output):
        return None
    if given is not None:
        return given
    # Paddle cannot fill FP8, so it is not left to make these zeros.
    kind = paddle.uint8 if output.element_size() == 1 else output.dtype
    zeros = paddle._C_ops.full(list(output.shape), 0, kind, output.place)
    return zeros if kind == output.dtype else zeros.view(output.dtype)


def graft(x: Any, result: Any) -> Any:
    """`result`, whose gradient goes to `x`."""
    return _Graft.apply(x, result.detach)


def _plain(values: Sequence[Any]) -> bool:
    """Whether the native call may have them as they are."""
    for value in values:
        if isinstance(value, _Tensor) and (not value.stop_gradient or not _reachable(value)):
            return False
    return True


def _reachable(tensor: Any) -> bool:
    # DLPack would show one shard of a distributed tensor, and Paddle's xpu as Intel's.
    return not (tensor.is_dist() or tensor.place.is_xpu_place())


def _record(call: Arguments, arrays: Sequence[Any]) -> Sequence[Any]:
    # A PyLayer refuses to return a leaf that it was given, so it gets only the tracked ones.
    results = _Call.apply(call, lambda: arrays, *itertools.compress(arrays, call.wanted))
    return results if isinstance(results, tuple | list) else (results,)


class Arguments:
    """A call without its tensors, which a context may hold only as saved ones."""

    def __init__(
        self, adapter: Adapter, operation: Operation, values: Sequence[Any], binding: Binding
    ) -> None:
        self.adapter, self.operation, self._types = adapter, operation, binding.types
        self.positions = [i for i in operation.array_positions if values[i] is not None]
        self.wanted = [not values[i].stop_gradient for i in self.positions]
        self._scalars = [None if i in self.positions else v for i, v in enumerate(values)]

    def followed(self, results: Sequence[Any]) -> list[bool]:
        """Which results autograd follows.

        With no vjp, so are the bytes that carry a float: a gradient through them must fail.
        """
        signature = self.operation.signature
        followed = []
        for result, parameter in zip(
            results, (*signature.mutated, *signature.returned), strict=True
        ):
            kind = parameter.dtype
            declared = self._types.get(kind) if isinstance(kind, str) else kind
            carried = self.operation.vjp is None and declared is not None and declared.max > 0
            followed.append(result is not None and (carried or is_differentiable(result)))
        return followed

    def with_arrays(self, arrays: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.positions, arrays, strict=True))
        return [given.get(index, scalar) for index, scalar in enumerate(self._scalars)]


class _Call(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Arguments, fetch: Callable[[], list[Any]], *_: Any) -> Any:
        arrays = fetch()
        results = call.operation.results(
            run(call.adapter, call.operation, call.with_arrays(arrays))
        )
        ctx.call = call
        ctx.set_materialize_grads(False)
        followed = call.followed(results)
        ctx.mark_non_differentiable(
            *(r for r, live in zip(results, followed, strict=True) if r is not None and not live)
        )
        # A saved result that is not detached holds its own graph, which is then never freed.
        saved = () if call.operation.mut_positions else (*arrays, *(r.detach() for r in results))
        ctx.save_for_backward(*saved)
        # A PyLayer does not check for itself that what it saved is unchanged.
        ctx.versions = [array.inplace_version for array in saved]
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        call: Arguments = ctx.call
        operation = call.operation
        saved = ctx.saved_tensor() if ctx.versions else ()
        if [array.inplace_version for array in saved] != ctx.versions:
            raise Error(
                f"{operation.label}: a tensor that its gradient needs was changed in place",
                code=Code.FAILED_PRECONDITION,
            )
        count = len(call.positions)
        arrays, outputs = saved[:count], saved[count:]
        if paddle.is_grad_enabled() and operation.vjp is not None:
            # A second derivative may pass through the outputs, so they are made again.
            outputs = _record(call, arrays)
        found = gradients(call, arrays, outputs, cotangents)
        return tuple(itertools.compress(found, call.wanted))


class _Graft(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, fetch: Callable[[], Any]) -> Any:
        ctx.dtype = x.dtype
        return fetch()

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return cotangent.astype(ctx.dtype)

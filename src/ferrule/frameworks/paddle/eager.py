"""Calls in Paddle's dynamic mode, and their gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Final

import paddle
from paddle.autograd import PyLayer

from ferrule.core.errors import Code, Error
from ferrule.frameworks.paddle import compat
from ferrule.frameworks.paddle.arrays import BRIDGE, DISPATCH, is_differentiable
from ferrule.kernels.dispatch import as_tuple, unwrap_single
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import Binding

_Tensor: Final = paddle.Tensor


def call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (
        not kernel.signature.mut_positions
        and "out" not in kwargs
        and _plain((*args, *kwargs.values()))
    ):
        result = kernel._plan.call(BRIDGE, args, kwargs)
        if result is not NotImplemented:
            return result
    values, out = DISPATCH.arrange(kernel, args, kwargs)
    arrays = [
        values[index] for index in kernel.signature.array_positions if values[index] is not None
    ]
    if not _plain((*arrays, *(out or ()))):
        binding = DISPATCH.bind(kernel, values, out)
        if paddle.is_grad_enabled():
            check_recordable(kernel, values, out)
            return unwrap_single(_record(Arguments(kernel, values, binding), arrays))
    return run(kernel, values, out)


def run(kernel: Kernel, values: Sequence[Any], out: Sequence[Any] | None = None) -> Any:
    """The call with no record for autograd, except that what it writes counts as changed."""
    written = [*(values[index] for index in kernel.signature.mut_positions), *(out or ())]
    if written:
        DISPATCH.bind(kernel, values, out)
    # First, because a kernel that fails may have written already.
    for array in written:
        if array is not None:
            compat.bump_version(array)
    return DISPATCH.run(kernel, values, out)


def check_recordable(kernel: Kernel, values: Sequence[Any], out: Sequence[Any] | None) -> None:
    """Refuses the writes that a gradient cannot follow, in a call where some tensor wants one."""
    if out is not None:
        raise Error(
            f"{kernel.signature.short_name}: out= cannot be used where a gradient is required; "
            "call it under paddle.no_grad()",
            code=Code.FAILED_PRECONDITION,
        )
    for index in kernel.signature.mut_positions:
        array = values[index]
        if array is None or array.stop_gradient:
            continue
        if not paddle.in_dynamic_mode() or array.is_leaf:
            raise Error(
                f"{kernel.signature.short_name}: {kernel.signature.inputs[index].name} is "
                "written and requires a gradient, but a kernel with mut arguments has no vjp; "
                "call it under paddle.no_grad()",
                code=Code.FAILED_PRECONDITION,
            )


def gradients(
    call: Arguments, arrays: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]
) -> list[Any]:
    """The vjp's gradient for each of `arrays` that wants one, in that array's type."""
    kernel = call.kernel
    if kernel._vjp is None:
        raise kernel._no_gradient()
    filled = [_cotangent(*pair) for pair in zip(outputs, cotangents, strict=True)]
    found = DISPATCH.gradients(kernel, call.with_arrays(arrays), outputs, filled)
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
    zeros = compat.full(list(output.shape), 0, kind, output.place)
    return zeros if kind == output.dtype else zeros.view(output.dtype)


def straight_through(x: Any, result: Any) -> Any:
    """`result`, whose gradient goes to `x`."""
    return _StraightThrough.apply(x, result.detach)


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

    def __init__(self, kernel: Kernel, values: Sequence[Any], binding: Binding) -> None:
        self.kernel, self._types = kernel, binding.types
        self.positions = [i for i in kernel.signature.array_positions if values[i] is not None]
        self.wanted = [not values[i].stop_gradient for i in self.positions]
        self._scalars = [None if i in self.positions else v for i, v in enumerate(values)]

    def followed(self, results: Sequence[Any]) -> list[bool]:
        """Which results autograd follows.

        With no vjp, so are the bytes that carry a float: a gradient through them must fail.
        """
        signature = self.kernel.signature
        followed = []
        for result, parameter in zip(
            results, (*signature.mutated, *signature.returned), strict=True
        ):
            kind = parameter.dtype
            declared = self._types.get(kind) if isinstance(kind, str) else kind
            carried = self.kernel._vjp is None and declared is not None and declared.max > 0
            followed.append(result is not None and (carried or is_differentiable(result)))
        return followed

    def with_arrays(self, arrays: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.positions, arrays, strict=True))
        return [given.get(index, scalar) for index, scalar in enumerate(self._scalars)]


class _Call(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Arguments, fetch: Callable[[], list[Any]], *_: Any) -> Any:
        arrays = fetch()
        results = as_tuple(run(call.kernel, call.with_arrays(arrays)))
        ctx.call = call
        ctx.set_materialize_grads(False)
        followed = call.followed(results)
        ctx.mark_non_differentiable(
            *(r for r, live in zip(results, followed, strict=True) if r is not None and not live)
        )
        # A saved result that is not detached holds its own graph, which is then never freed.
        saved = (
            () if call.kernel.signature.mut_positions else (*arrays, *(r.detach() for r in results))
        )
        ctx.save_for_backward(*saved)
        # A PyLayer does not check for itself that what it saved is unchanged.
        ctx.versions = [array.inplace_version for array in saved]
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        call: Arguments = ctx.call
        kernel = call.kernel
        saved = ctx.saved_tensor() if ctx.versions else ()
        if [array.inplace_version for array in saved] != ctx.versions:
            raise Error(
                f"{kernel.signature.short_name}: a tensor that its gradient needs was "
                "changed in place",
                code=Code.FAILED_PRECONDITION,
            )
        count = len(call.positions)
        arrays, outputs = saved[:count], saved[count:]
        if paddle.is_grad_enabled() and kernel._vjp is not None:
            # A second derivative may pass through the outputs, so they are made again.
            outputs = _record(call, arrays)
        found = gradients(call, arrays, outputs, cotangents)
        return tuple(itertools.compress(found, call.wanted))


class _StraightThrough(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, fetch: Callable[[], Any]) -> Any:
        ctx.dtype = x.dtype
        return fetch()

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return cotangent.astype(ctx.dtype)

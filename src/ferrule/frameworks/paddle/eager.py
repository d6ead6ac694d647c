"""Calls in Paddle's dynamic mode, and their gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Final

import paddle
from paddle.autograd import PyLayer

from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import Code, Error
from ferrule.frameworks.paddle import compat
from ferrule.frameworks.paddle.arrays import BRIDGE, DISPATCH, is_differentiable
from ferrule.frameworks.paddle.graph import Meta, meta
from ferrule.kernels.derivatives import Derivatives, through_aux
from ferrule.kernels.dispatch import unpack, unwrap_single
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import Binding
from ferrule.signature.nesting import Nesting, arrays_in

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
    if not _plain((*values, out)):
        binding = DISPATCH.bind(kernel, values, out)
        if paddle.is_grad_enabled():
            check_recordable(kernel, values, out)
            arguments = Arguments(kernel, values, binding)
            results = _record(arguments, arguments.inputs.flatten(values))
            return unwrap_single(arguments.results.nest(results))
    return run(kernel, values, out)


def run(kernel: Kernel, values: Sequence[Any], out: Sequence[Any] | None = None) -> Any:
    """The call with no record for autograd, except that what it writes counts as changed."""
    written = arrays_in([*(values[i] for i in kernel.signature.mut_positions), *(out or ())])
    if written:
        DISPATCH.bind(kernel, values, out)
    # First, because a kernel that fails may have written already.
    for array in written:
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
        for array in arrays_in([values[index]]):
            if not array.stop_gradient and (not paddle.in_dynamic_mode() or array.is_leaf):
                raise Error(
                    f"{kernel.signature.short_name}: {kernel.signature.inputs[index].name} is "
                    "written and requires a gradient, but a kernel with mut arguments has no vjp; "
                    "call it under paddle.no_grad()",
                    code=Code.FAILED_PRECONDITION,
                )


def gradients(
    call: Arguments, like: Sequence[Meta], arrays: Sequence[Any], cotangents: Sequence[Any]
) -> list[Any]:
    """The vjp's gradient for each input that wants one, in that input's type.

    `like` and `arrays` have the inputs and then the outputs. What is not saved may be None.
    """
    kernel = call.kernel
    if call.vjp is None:
        raise kernel._no_gradient()
    shapes = [shape for _, shape in like]
    derivatives = Derivatives(DISPATCH, kernel, call.scalars, call.inputs, call.results, shapes)
    for index, name in derivatives.aux.items():
        # A graph's backward pass gets zeros for the outputs that nothing used.
        if cotangents[index] is not None and cotangents[index].astype("bool").any():
            raise through_aux(kernel.signature.short_name, name)
    place = next(cotangent.place for cotangent in cotangents if cotangent is not None)
    outputs = zip(like[len(call.wanted) :], cotangents, strict=True)
    filled = [_cotangent(*spec, place, given) for spec, given in outputs]
    found = derivatives.pull_back(call.vjp, arrays, filled)
    return [
        gradient.astype(kind) if wanted and gradient is not None else None
        for gradient, (kind, _), wanted in zip(found, like, call.wanted, strict=False)
    ]


def _cotangent(kind: Any, shape: list[int], place: Any, given: Any) -> Any:
    if not is_differentiable(kind):
        return None
    if given is not None:
        return given
    # Paddle cannot fill FP8, so it is not left to make these zeros.
    filled = paddle.uint8 if find_dtype(kind).itemsize == 1 else kind
    zeros = compat.full(shape, 0, filled, place)
    return zeros if filled == kind else zeros.view(kind)


def straight_through(x: Any, result: Any) -> Any:
    """`result`, whose gradient goes to `x`."""
    return _StraightThrough.apply(x, result.detach)


def _plain(values: Sequence[Any]) -> bool:
    """Whether the native call may have them as they are."""
    for value in values:
        if isinstance(value, _Tensor):
            if not value.stop_gradient or not _reachable(value):
                return False
        elif isinstance(value, (list, tuple)) and not _plain(value):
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
        signature = kernel.signature
        self.kernel, self.vjp, self._types = kernel, kernel._vjp, binding.types
        self.inputs = Nesting.of(signature.inputs, values)
        mutated = [values[index] for index in signature.mut_positions]
        self.results = Nesting.of(signature.results, [*mutated, *binding.returned(signature)])
        self.wanted = [not array.stop_gradient for array in self.inputs.flatten(values)]
        self.scalars = [None if i in signature.array_positions else v for i, v in enumerate(values)]

    def followed(self, results: Sequence[Any]) -> list[bool]:
        """Which results autograd follows.

        With no vjp, so are the bytes that carry a float: a gradient through them must fail.
        """
        followed = []
        for result, position in zip(results, self.results.positions, strict=True):
            kind = self.kernel.signature.results[position].dtype
            declared = self._types.get(kind) if isinstance(kind, str) else kind
            carried = self.vjp is None and declared is not None and declared.max > 0
            followed.append(carried or is_differentiable(result.dtype))
        return followed

    def saved(self) -> list[bool]:
        """For each input and then each result, whether the vjp gets it."""
        signature, saves = self.kernel.signature, self.vjp.saves if self.vjp else ()
        inputs = [signature.inputs[position] for position in self.inputs.positions]
        results = [signature.results[position] for position in self.results.positions]
        return [parameter.name in saves for parameter in (*inputs, *results)]

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        returned = run(self.kernel, self.inputs.nest(arrays, self.scalars))
        return self.results.flatten(unpack(returned, len(self.results.lengths)))


class _Call(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Arguments, fetch: Callable[[], list[Any]], *_: Any) -> Any:
        arrays = fetch()
        results = call.run(arrays)
        ctx.call, ctx.like = call, [*map(meta, (*arrays, *results))]
        ctx.set_materialize_grads(False)
        followed = call.followed(results)
        ctx.mark_non_differentiable(
            *(r for r, live in zip(results, followed, strict=True) if not live)
        )
        # A saved result that is not detached holds its own graph, which is then never freed.
        saved = [*itertools.compress((*arrays, *(r.detach() for r in results)), call.saved())]
        ctx.save_for_backward(*saved)
        # A PyLayer does not check for itself that what it saved is unchanged.
        ctx.versions = [array.inplace_version for array in saved]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        call: Arguments = ctx.call
        label, count, kept = call.kernel.signature.short_name, len(call.wanted), call.saved()
        saved = ctx.saved_tensor() if ctx.versions else ()
        if [array.inplace_version for array in saved] != ctx.versions:
            raise Error(
                f"{label}: a tensor that its gradient needs was changed in place",
                code=Code.FAILED_PRECONDITION,
            )
        remaining = iter(saved)
        arrays = [next(remaining) if is_kept else None for is_kept in kept]
        if paddle.is_grad_enabled() and any(kept[count:]):
            # A second derivative may pass through the outputs, so they are made again.
            if not all(kept[:count]):
                raise Error(
                    f"{label}: in Paddle, a second derivative through a saved output needs every "
                    "array argument in saves= too",
                    code=Code.UNIMPLEMENTED,
                )
            arrays[count:] = _record(call, arrays[:count])
        found = gradients(call, ctx.like, arrays, cotangents)
        return tuple(itertools.compress(found, call.wanted))


class _StraightThrough(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, fetch: Callable[[], Any]) -> Any:
        ctx.dtype = x.dtype
        return fetch()

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return cotangent.astype(ctx.dtype)

"""How each framework compiles, maps and differentiates a function of arrays."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

from ferrule.core.adapters import adapter_named
from ferrule.core.dtypes import DType, byte_carried
from ferrule.core.extras import require
from ferrule.kernels.kernel import Kernel
from ferrule.testing.arrays import Values, encode, lay_out
from ferrule.testing.cases import Case

#: Takes a call's arrays, and returns its results.
Function = Callable[..., tuple[Any, ...]]


class Ask(NamedTuple):
    """Which arrays need a gradient, and the cotangents by the position of their result."""

    inputs: Sequence[int]
    cotangents: dict[int, Any]


def as_function(kernel: Kernel, case: Case) -> Function:
    """The case's call, with its scalars held fixed."""
    positions = [index for index, _, _ in case.arrays()]
    template = [None if index in positions else value for index, value in enumerate(case.values)]
    kept = [index for index, parameter in enumerate(case.results) if case.has(parameter)]
    bare = len(case.results) == 1

    def call(*arrays: Any) -> tuple[Any, ...]:
        values = list(template)
        for index, array in zip(positions, arrays, strict=True):
            values[index] = array
        returned = kernel(*values)
        return tuple([returned if bare else returned[index] for index in kept])

    return call


class Driver:
    """NumPy's, and what the others share."""

    name = "numpy"
    #: What the framework calls its compiler, or None.
    compiler: str | None = None
    maps = False

    def __init__(self) -> None:
        self.module = require(self.name, extra=self.name)
        self.adapter = adapter_named(self.name)

    def holds(self, element: DType) -> bool:
        return byte_carried(element) or element.to(self.name, default=None) is not None

    def has_cpu(self) -> bool:
        return True

    def scope(self, case: Case) -> contextlib.AbstractContextManager[Any]:
        """The settings under which the case can run."""
        return contextlib.nullcontext()

    def array(self, values: Values, element: DType, layout: str = "contiguous") -> Any:
        """A new array, with the layout's strides if the framework has such."""
        array = self.adapter.from_numpy(lay_out(encode(values, element), layout))
        return self.adapter.bitcast(array, element) if byte_carried(element) else array

    def compile(self, function: Function) -> Function:
        raise NotImplementedError

    def map(self, function: Function, axes: tuple[int | None, ...]) -> Function:
        return self.module.vmap(function, axes)  # type: ignore[no-any-return]

    def pull_back(self, function: Function, arrays: list[Any], ask: Ask) -> Sequence[Any]:
        """One gradient, or None, for each array that is asked for."""
        raise NotImplementedError


class _Torch(Driver):
    name, compiler, maps = "torch", "torch.compile", True

    def scope(self, case: Case) -> contextlib.AbstractContextManager[Any]:
        return self.module.enable_grad()  # type: ignore[no-any-return]

    def compile(self, function: Function) -> Function:
        # Dynamo limits how often it compiles one code object, so each use gets a copy of its own.
        code = function.__code__.replace()
        copy = types.FunctionType(code, function.__globals__, closure=function.__closure__)
        # All that is a kernel's happens while tracing; Inductor would only add seconds.
        return self.module.compile(copy, fullgraph=True, dynamic=False, backend="aot_eager")  # type: ignore[no-any-return]

    def pull_back(self, function: Function, arrays: list[Any], ask: Ask) -> Sequence[Any]:
        inputs = [arrays[index].requires_grad_() for index in ask.inputs]
        results = function(*arrays)
        outputs = [results[index] for index in ask.cotangents]
        return self.module.autograd.grad(  # type: ignore[no-any-return]
            outputs, inputs, list(ask.cotangents.values()), allow_unused=True
        )


class _Jax(Driver):
    name, compiler, maps = "jax", "jax.jit", True

    def has_cpu(self) -> bool:
        try:
            return bool(self.module.devices("cpu"))
        except RuntimeError:  # JAX_PLATFORMS leaves it out.
            return False

    def scope(self, case: Case) -> contextlib.AbstractContextManager[Any]:
        wide = {"float64", "int64", "uint64", "complex128"}
        needed = any(spec.dtype.name in wide for spec in case.specs.values())
        scope = contextlib.ExitStack()
        scope.enter_context(self.module.default_device(self.module.devices("cpu")[0]))
        scope.enter_context(self.module.enable_x64(needed or self.module.config.jax_enable_x64))
        return scope

    def compile(self, function: Function) -> Function:
        return self.module.jit(function)  # type: ignore[no-any-return]

    def pull_back(self, function: Function, arrays: list[Any], ask: Ask) -> Sequence[Any]:
        def partial(*inputs: Any) -> list[Any]:
            given = dict(zip(ask.inputs, inputs, strict=True))
            results = function(*(given.get(index, array) for index, array in enumerate(arrays)))
            return [results[index] for index in ask.cotangents]

        _, backward = self.module.vjp(partial, *(arrays[index] for index in ask.inputs))
        return backward(list(ask.cotangents.values()))  # type: ignore[no-any-return]


class _Paddle(Driver):
    name, compiler = "paddle", "paddle.jit.to_static"

    def scope(self, case: Case) -> contextlib.AbstractContextManager[Any]:
        return self.module.enable_grad()  # type: ignore[no-any-return]

    def compile(self, function: Function) -> Function:
        def call(arrays: list[Any]) -> tuple[Any, ...]:  # to_static cannot count *arguments.
            return function(*arrays)

        static = self.module.jit.to_static(call, full_graph=True)
        return lambda *arrays: static(list(arrays))

    def pull_back(self, function: Function, arrays: list[Any], ask: Ask) -> Sequence[Any]:
        for index in ask.inputs:
            arrays[index].stop_gradient = False
        results = function(*arrays)
        self.module.autograd.backward(
            [results[index] for index in ask.cotangents], list(ask.cotangents.values())
        )
        return [arrays[index].grad for index in ask.inputs]


DRIVERS: Final = {driver.name: driver for driver in (Driver, _Torch, _Jax, _Paddle)}

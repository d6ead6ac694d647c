"""JAX in `testing.check`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from ferrule.core.dtypes import DType
from ferrule.frameworks.driver import Driver, Function, restricted

_NEEDS_X64 = ("float64", "int64", "uint64", "complex128")


class JaxDriver(Driver):
    name, compiler = "jax", "jax.jit"
    has_vmap = has_autograd = has_forward_mode = True

    def has_cpu(self) -> bool:
        try:
            return bool(jax.devices("cpu"))
        except RuntimeError:  # JAX_PLATFORMS leaves it out.
            return False

    def scope(self, types: Iterable[DType]) -> contextlib.AbstractContextManager[Any]:
        needed = any(element.name in _NEEDS_X64 for element in types)
        scope = contextlib.ExitStack()
        scope.enter_context(jax.default_device(jax.devices("cpu")[0]))
        scope.enter_context(jax.enable_x64(needed or jax.config.jax_enable_x64))
        return scope

    def compile(self, function: Function) -> Function:
        return jax.jit(function)  # type: ignore[no-any-return]

    def vmap(self, function: Function, axes: tuple[int | None, ...]) -> Function:
        return jax.vmap(function, axes)  # type: ignore[no-any-return]

    def pull_back(
        self,
        function: Function,
        arrays: list[jax.Array],
        wanted: Sequence[int],
        cotangents: Mapping[int, jax.Array],
    ) -> Sequence[jax.Array | None]:
        partial = restricted(function, arrays, wanted, cotangents)
        _, backward = jax.vjp(partial, *(arrays[index] for index in wanted))
        return backward((*cotangents.values(),))  # type: ignore[no-any-return]

    def push_forward(
        self,
        function: Function,
        arrays: list[jax.Array],
        tangents: Mapping[int, jax.Array],
        wanted: Sequence[int],
    ) -> Sequence[jax.Array | None]:
        partial = restricted(function, arrays, tangents, wanted)
        return jax.jvp(partial, [arrays[i] for i in tangents], [*tangents.values()])[1]  # type: ignore[no-any-return]


DRIVER = JaxDriver()

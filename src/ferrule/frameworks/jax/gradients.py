"""Gradients for functions other than kernels: straight through, a function's own, and none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ferrule.core.errors import Code, Error
from ferrule.frameworks.jax.arrays import Function, sharded_as
from ferrule.frameworks.jax.shard_map import vary_alike
from ferrule.kernels.adapter import Differentiable


@jax.custom_jvp  # type: ignore[untyped-decorator]
def straight_through(source: jax.Array, values: jax.Array) -> jax.Array:
    """`values`, whose gradient goes to `source`."""
    return values


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


def custom_gradient(function: Differentiable, *inputs: jax.Array | None) -> jax.Array:
    alike = iter(vary_alike([array for array in inputs if array is not None]))
    inputs = tuple(None if array is None else next(alike) for array in inputs)
    types: list[Any] = [None if array is None else jax.typeof(array) for array in inputs]

    def forward(*primals: Any) -> tuple[jax.Array, Any]:
        values = [primal and primal.value for primal in primals]
        needed = [primal is not None and primal.perturbed for primal in primals]
        saved = [
            v if kept else None for v, kept in zip(values, function.saves(needed), strict=True)
        ]
        result, residuals = function.forward_and_residuals(values, needed)
        # Residuals are arrays, so the flags travel in their structure.
        return result, ([*saved, *residuals], [() if flag else None for flag in needed])

    def backward(residuals: Any, cotangent: Any) -> tuple[jax.Array | None, ...]:
        if isinstance(cotangent, SymbolicZero):
            return (None,) * len(inputs)
        # Constants come back as NumPy arrays.
        (saved, flags), cotangent = jax.tree.map(jnp.asarray, (residuals, cotangent))
        found = function.backward(saved, cotangent, [flag is not None for flag in flags])
        return tuple(
            None if g is None else sharded_as(g.astype(t.dtype), t)
            for g, t in zip(found, types, strict=True)
        )

    wrapper = jax.custom_vjp(lambda *arrays: function.forward(*arrays))
    wrapper.defvjp(forward, backward, symbolic_zeros=True)
    return wrapper(*inputs)


def without_gradient(message: str, function: Function) -> Function:
    """`function`, with an error for whoever asks for its gradient, where JAX would give zeros."""

    def forward(*primals: Any) -> tuple[Any, None]:
        return wrapper(*(primal.value for primal in primals)), None

    def call(*operands: jax.Array) -> tuple[jax.Array, ...]:
        def backward(_: None, cotangents: Sequence[Any]) -> tuple[None, ...]:
            for given in cotangents:
                if not isinstance(given, SymbolicZero) and jnp.issubdtype(given.dtype, jnp.inexact):
                    raise Error(message, code=Code.UNIMPLEMENTED)
            return (None,) * len(operands)

        wrapper.defvjp(forward, backward, symbolic_zeros=True)
        return tuple(wrapper(*operands))

    wrapper: Any = jax.custom_vjp(lambda *operands: function(*operands))
    return call


def refuse_tangent(array: jax.Array, message: str) -> jax.Array:
    """`array`, or an error at once if it is being differentiated."""

    def refuse(*_: object) -> NoReturn:
        raise Error(message)

    same = jax.custom_jvp(lambda values: values)
    same.defjvp(refuse)
    return same(array)

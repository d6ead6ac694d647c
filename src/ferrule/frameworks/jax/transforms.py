"""A call's rules for `vmap`, `grad` and sharding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ferrule.core.dtypes import DType
from ferrule.frameworks.jax.arrays import DISPATCH, bitcast, describe
from ferrule.frameworks.jax.custom_call import Call, emit
from ferrule.frameworks.jax.shard_map import vary, vary_alike, varying_axes
from ferrule.frameworks.jax.sharding import may_be_sharded, sharded_like, split
from ferrule.signature.batching import batch_positions, folds_into_batch
from ferrule.signature.sharding import batch_rule

Function = Callable[..., tuple[Any, ...]]


def mappable(call: Call) -> Function:
    """The call, with a rule for `vmap`: one call where the signature allows it, else a loop."""
    function: Any = jax.custom_batching.custom_vmap(lambda *operands: emit(call, *operands))

    def rule(size: Any, mapped: Sequence[bool], *operands: Any) -> tuple[Any, Any]:
        signature = call.kernel.signature
        rows = list(zip(call.positions, mapped, operands, strict=True))
        if folds_into_batch(signature, {i: array.ndim - 1 for i, has, array in rows if has}):
            batched = batch_positions(signature)
            results = function(
                *(
                    jax.lax.broadcast(array, (size,)) if i in batched and not has else array
                    for i, has, array in rows
                )
            )
        else:
            results = _loop(function, mapped, operands)
        return results, (True,) * len(results)

    function.def_vmap(rule)
    return function  # type: ignore[no-any-return]


def _loop(function: Function, mapped: Sequence[bool], operands: Sequence[Any]) -> tuple[Any, ...]:
    # XLA slices narrow floats by way of wider ones, which changes some codes. Integers are safe.
    def to_bits(array: Any) -> Any:
        narrow = array.dtype.itemsize <= 2 and jnp.issubdtype(array.dtype, jnp.floating)
        return bitcast(array, DType[f"uint{8 * array.dtype.itemsize}"]) if narrow else array

    result_types: list[DType] = []

    def step(slices: Sequence[Any]) -> list[Any]:
        results = function(
            *(
                array if part is None else bitcast(part, describe(array).dtype)
                for array, part in zip(operands, slices, strict=True)
            )
        )
        result_types[:] = [describe(result).dtype for result in results]
        return [to_bits(result) for result in results]

    stacked = jax.lax.map(
        step, [to_bits(array) if has else None for array, has in zip(operands, mapped, strict=True)]
    )
    return tuple(map(bitcast, stacked, result_types))


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def differentiable(call: Call, function: Function) -> Function:
    """`function`, with the kernel's vjp, or with an error for whoever asks for a gradient."""
    kernel = call.kernel

    def forward(*primals: Any) -> tuple[Any, Any]:
        operands = [primal.value for primal in primals]
        # Through the wrapper, so that a second derivative finds the vjp again.
        results = wrapper(*operands)
        return results, (operands, results) if kernel._vjp else None

    def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        if all(isinstance(c, SymbolicZero) or not _is_inexact(c) for c in cotangents):
            return (None,) * len(call.positions)
        if saved is None:
            raise kernel._no_gradient()
        # Constants come back as NumPy arrays.
        operands, outputs = jax.tree.map(jnp.asarray, saved)
        filled = [
            (jnp.zeros_like(output) if isinstance(given, SymbolicZero) else jnp.asarray(given))
            if _is_inexact(output)
            else None
            for output, given in zip(outputs, cotangents, strict=True)
        ]
        gradients = DISPATCH.gradients(kernel, call.values(operands), outputs, filled)
        return tuple(
            vary(sharded_like(gradients[i].astype(array.dtype), array), varying_axes([array]))
            if gradients[i] is not None and _is_inexact(array)
            else None
            for i, array in zip(call.positions, operands, strict=True)
        )

    wrapper: Any = jax.custom_vjp(lambda *operands: function(*operands))
    wrapper.defvjp(forward, backward, symbolic_zeros=True)
    return wrapper  # type: ignore[no-any-return]


def trace(call: Call, operands: Sequence[Any]) -> tuple[Any, ...]:
    """The call, with all of its rules."""
    if not operands or not may_be_sharded(operands):
        return differentiable(call, mappable(call))(*vary_alike(operands))
    rule = batch_rule(call.kernel.signature, call.positions, call.bind(operands))
    results = list(split(rule, mappable(call), functools.partial(differentiable, call), operands))
    for index, position in enumerate(call.kernel.signature.mut_positions):
        results[index] = sharded_like(results[index], operands[call.positions.index(position)])
    return tuple(results)

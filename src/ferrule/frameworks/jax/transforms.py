"""A call's rules for `vmap` and sharding, and the order of all its rules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ferrule.core.dtypes import DType
from ferrule.frameworks.jax.arrays import Function, bitcast, describe, sharded_like
from ferrule.frameworks.jax.autodiff import differentiable
from ferrule.frameworks.jax.custom_call import Call, emit
from ferrule.frameworks.jax.shard_map import vary_alike
from ferrule.frameworks.jax.sharding import may_be_sharded, split
from ferrule.signature.batching import batch_positions, folds_into_batch
from ferrule.signature.sharding import batch_rule


def with_vmap_rule(call: Call) -> Function:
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


def trace(call: Call, operands: Sequence[Any]) -> tuple[Any, ...]:
    """The call, with all of its rules."""
    if not operands or not may_be_sharded(operands):
        return differentiable(call, with_vmap_rule(call))(*vary_alike(operands))
    rule = batch_rule(call.kernel.signature, call.positions, call.bind(operands))
    results = list(
        split(rule, with_vmap_rule(call), functools.partial(differentiable, call), operands)
    )
    for index, operand in enumerate(call.written):
        results[index] = sharded_like(results[index], operands[operand])
    return tuple(results)

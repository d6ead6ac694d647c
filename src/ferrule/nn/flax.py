"""`ferrule.linear` in the form in which Flax's layers take their product."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from ferrule.core import saving
from ferrule.core.errors import Error, ShapeError
from ferrule.quant.ops.linear import linear
from ferrule.quant.options import choose_integer
from ferrule.quant.recipes import Recipe
from ferrule.quant.training import Training, resolve_training

_AxisPairs: TypeAlias = tuple[Sequence[int], Sequence[int]]


@saving.saved_in("ferrule.nn")
@dataclass(frozen=True, init=False)
class dot_general:
    """A `jax.lax.dot_general` that trains in low precision. Its right operand is the weight.

    Pass it to `nn.Dense`, `nn.DenseGeneral`, `nnx.Linear` or `nnx.LinearGeneral`. With a `seed`,
    gradients are rounded stochastically. One number serves all layers and steps, as it is mixed
    with the operands.
    """

    recipe: Training
    seed: int | None

    def __init__(self, recipe: Recipe | Training | str, *, seed: int | None = None) -> None:
        training = resolve_training(recipe)
        if training._is_delayed:
            raise Error("dot_general: Delayed needs a state, but it keeps none; use fp8-training")
        if seed is not None:
            seed = choose_integer("dot_general: seed", seed, 0, 2**32 - 1)
        vars(self).update(recipe=training, seed=seed)

    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: tuple[_AxisPairs, _AxisPairs],
        precision: Any = None,
        preferred_element_type: Any = None,
        *,
        out_sharding: Any = None,
    ) -> jax.Array:
        """`precision` is ignored, as the recipe takes its place."""
        lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
        (lhs_inner, rhs_inner), (lhs_batch, rhs_batch) = dimension_numbers
        if [lhs.shape[axis] for axis in lhs_inner] != [rhs.shape[axis] for axis in rhs_inner]:
            raise ShapeError(
                f"dot_general: the axes {lhs_inner} of {lhs.shape} and {rhs_inner} of {rhs.shape} "
                "are contracted, but differ in size"
            )
        wanted = preferred_element_type or jnp.result_type(lhs, rhs)
        x = _inner_last(lhs, lhs_batch, lhs_inner).astype(jnp.promote_types(lhs.dtype, wanted))
        product = functools.partial(self._product, seed=self._seed_for(lhs, rhs))
        for _ in lhs_batch:
            product = jax.vmap(product)
        y = product(x, _inner_last(rhs, rhs_batch, rhs_inner)).astype(wanted)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    def _product(self, x: jax.Array, w: jax.Array, seed: jax.Array | None) -> jax.Array:
        *outputs, inputs = w.shape
        if reason := self.recipe._misfit(math.prod(outputs), inputs):
            raise ShapeError(f"dot_general: the weight cannot train, as {reason}")
        y = linear(x, w.reshape(math.prod(outputs), inputs), self.recipe, seed=seed)
        return y.reshape(*x.shape[:-1], *outputs)

    def _seed_for(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array | None:
        """Flax passes no key, but the operands differ from layer to layer and from step to step."""
        if self.seed is None:
            return None
        sums = [jax.lax.stop_gradient(operand).sum(dtype=jnp.float32) for operand in (lhs, rhs)]
        first, second = (jax.lax.bitcast_convert_type(total, jnp.uint32) for total in sums)
        return (first + second) ^ jnp.uint32(self.seed)


def _inner_last(operand: jax.Array, batch: Sequence[int], inner: Sequence[int]) -> jax.Array:
    """With the batch axes first, and the contracted ones as one last axis."""
    outer = [*batch, *(axis for axis in range(operand.ndim) if axis not in (*batch, *inner))]
    size = math.prod(operand.shape[axis] for axis in inner)
    return operand.transpose(*outer, *inner).reshape(*(operand.shape[a] for a in outer), size)

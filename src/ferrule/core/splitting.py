"""Where a function of arrays may be cut into shards, said once for every framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy import ndarray

from ferrule.core.adapters import adapter_of_class
from ferrule.core.batching import splits_by_batch
from ferrule.core.binding import Binding
from ferrule.core.dtypes import lanes
from ferrule.core.signature import BATCH, Array, Signature


class Factor(NamedTuple):
    """An axis of the work, whose parts are independent."""

    size: int
    #: A cut must fall on a multiple of this.
    multiple: int = 1


class Tie(NamedTuple):
    """An axis of an array that is cut wherever a factor is. Packed elements count as bytes."""

    axis: int
    factor: int
    size: int
    #: Its entries for each `multiple` of the factor.
    step: int = 1


Ties = tuple[Tie, ...]


class Rule(NamedTuple):
    """Every shard sees the whole of an axis that has no tie."""

    factors: tuple[Factor, ...]
    operands: tuple[Ties, ...]
    results: tuple[Ties, ...]
    #: The results that are the largest of all shards'. They are float32, and not negative or NaN.
    maxima: tuple[int, ...] = ()


class ShardingAdapter(Protocol):
    """What the adapter of a framework with sharded arrays adds."""

    def run_split(
        self, rule: Rule, function: Callable[..., Any], options: Any, operands: Sequence[Any]
    ) -> Sequence[Any]:
        """`function(options, *operands)` on each shard. It has no gradient.

        `options` is hashable, and has a `label` and `gradient_advice` for errors.
        """


def is_sharded(array: Any) -> bool:
    """Whether `array` may be spread over devices, as a DTensor or a JAX array can be."""
    if type(array) is ndarray:
        return False
    adapter: Any = adapter_of_class(type(array))
    return adapter is not None and adapter.name in ("torch", "jax") and adapter.is_sharded(array)


def batch_rule(signature: Signature, positions: Sequence[int], binding: Binding) -> Rule:
    """The rule that `...` promises, for a call with array arguments at `positions`."""
    batch = binding.batch_shape if splits_by_batch(signature) else ()
    for array in (*signature.arrays, *signature.outputs):
        element = binding.types.get(array.dtype) if isinstance(array.dtype, str) else array.dtype
        if array.group == BATCH and not array.dims and element is not None and lanes(element) > 1:
            batch = batch[: len(binding.batch_shape) - 1]  # A cut might fall inside a byte.
    ties = tuple(Tie(axis, axis, size) for axis, size in enumerate(batch))

    def ties_of(parameter: Any) -> Ties:
        return ties if isinstance(parameter, Array) and parameter.group == BATCH else ()

    return Rule(
        tuple(map(Factor, batch)),
        tuple(ties_of(signature.inputs[position]) for position in positions),
        tuple(map(ties_of, (*signature.mutated, *signature.returned))),
    )

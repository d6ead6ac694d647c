"""Where a function of arrays may be cut into shards, said once for every framework."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ferrule.core.dtypes import lanes
from ferrule.signature.batching import splits_by_batch
from ferrule.signature.binding import Binding
from ferrule.signature.nesting import arrays_in
from ferrule.signature.syntax import BATCH, Array, Scalar, Signature


class Factor(NamedTuple):
    """An axis of the work, whose parts can be done apart."""

    size: int
    #: A cut must fall on a multiple of this.
    multiple: int = 1


class AxisMapping(NamedTuple):
    """An axis of an array that is cut wherever a factor is. Packed elements count as bytes."""

    axis: int
    factor: int
    size: int
    #: Its entries for each `multiple` of the factor.
    step: int = 1


AxisMappings: TypeAlias = tuple[AxisMapping, ...]


class ShardingRule(NamedTuple):
    """Every shard sees the whole of an axis that has no mapping."""

    factors: tuple[Factor, ...]
    operands: tuple[AxisMappings, ...]
    results: tuple[AxisMappings, ...]
    #: The results that are the largest over the factors that they lack. They are float32, and
    #: neither negative nor NaN.
    maxima: tuple[int, ...] = ()
    #: The results that are the sum over the factors that they lack, as a matmul's is.
    sums: tuple[int, ...] = ()

    def reduced_factors(self, result: int) -> list[int]:
        mapped = [mapping.factor for mapping in self.results[result]]
        return [factor for factor in range(len(self.factors)) if factor not in mapped]


def batch_rule(signature: Signature, positions: Sequence[int], binding: Binding) -> ShardingRule:
    """The rule that `...` promises, for a call with an array for each of the `positions`."""
    batch = binding.batch_shape if splits_by_batch(signature) else ()
    for array in (*signature.arrays, *signature.outputs):
        element = binding.types.get(array.dtype) if isinstance(array.dtype, str) else array.dtype
        if array.group == BATCH and not array.dims and element is not None and lanes(element) > 1:
            batch = batch[: len(binding.batch_shape) - 1]  # A cut might fall inside a byte.
    mappings = tuple(AxisMapping(axis, axis, size) for axis, size in enumerate(batch))

    def mappings_of(parameter: Array | Scalar) -> AxisMappings:
        return mappings if isinstance(parameter, Array) and parameter.group == BATCH else ()

    results = [signature.inputs[i] for i in positions if i in signature.mut_positions]
    for output, specs in zip(signature.returned, binding.returned(signature), strict=True):
        results += [output] * len(arrays_in([specs]))
    return ShardingRule(
        tuple(map(Factor, batch)),
        tuple(mappings_of(signature.inputs[position]) for position in positions),
        tuple(map(mappings_of, results)),
    )

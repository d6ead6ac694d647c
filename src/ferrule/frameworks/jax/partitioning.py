"""Follows a rule on auto axes, where only the compiler learns how the arrays are sharded.

docs/distributed.md lists the limits that `custom_partitioning` brings.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)

from ferrule.frameworks.jax import compat
from ferrule.frameworks.jax.arrays import Function
from ferrule.signature.sharding import AxisMapping, AxisMappings, Factor, ShardingRule

#: `jax.lax.pmax` or `jax.lax.psum`.
Collective = Callable[..., Any]
_EVERY_DEVICE = "ferrule_devices"


def reduce_results(
    rule: ShardingRule, results: Sequence[Any], reduce: Callable[[Collective, Any, list[int]], Any]
) -> tuple[Any, ...]:
    """`reduce(collective, array, factors)` combines the shards that differ in those factors."""
    reduced = list(results)
    for index in rule.maxima:
        # As integers, because XLA flushes subnormals.
        bits = jax.lax.bitcast_convert_type(results[index], jnp.int32)
        bits = reduce(jax.lax.pmax, bits, rule.reduced_factors(index))
        reduced[index] = jax.lax.bitcast_convert_type(bits, jnp.float32)
    for index in rule.sums:
        reduced[index] = reduce(jax.lax.psum, results[index], rule.reduced_factors(index))
    return tuple(reduced)


def cuts_evenly(factor: Factor, count: int) -> bool:
    return count == 1 or factor.size % (factor.multiple * count) == 0


def with_vmap_factor(
    apply: Callable[..., tuple[Any, ...]], rule: ShardingRule, function: Function
) -> Function:
    """`apply(rule, function, *operands)`, for which the axis of a `vmap` is one more factor."""

    def over_axis(size: int, mapped: Sequence[bool], *operands: Any) -> tuple[Any, Any]:
        def behind(mappings: AxisMappings, has_axis: bool = True) -> AxisMappings:
            first = [AxisMapping(0, 0, size)] if has_axis else []
            moved = [m._replace(axis=m.axis + len(first), factor=m.factor + 1) for m in mappings]
            return (*first, *moved)

        wider = rule._replace(
            factors=(Factor(size), *rule.factors),
            operands=tuple(map(behind, rule.operands, mapped)),
            results=tuple(map(behind, rule.results)),
        )
        each = jax.vmap(function, tuple(0 if has_axis else None for has_axis in mapped))
        return with_vmap_factor(apply, wider, each)(*operands), (True,) * len(rule.results)

    wrapper: Any = jax.custom_batching.custom_vmap(lambda *arrays: apply(rule, function, *arrays))
    wrapper.def_vmap(over_axis)
    return wrapper  # type: ignore[no-any-return]


def on_auto_axes(rule: ShardingRule, function: Function, *operands: Any) -> tuple[Any, ...]:
    if not any(_units(factor) > 1 for factor in rule.factors) or not compat.can_partition():
        return function(*operands)
    if not all(isinstance(size, int) and size for array in operands for size in array.shape):
        return function(*operands)
    call: Any = custom_partitioning(lambda *arrays: function(*arrays))
    call.def_partition(
        functools.partial(_partition, rule, function),
        infer_sharding_from_operands=functools.partial(_infer, rule),
        sharding_rule=functools.partial(_shardy_rule, rule),
        decode_shardings=False,
    )
    return tuple(call(*operands))


def _units(factor: Factor) -> int:
    """The most shards that it can have."""
    if not isinstance(factor.size, int) or not factor.size or factor.size % factor.multiple:
        return 1
    return factor.size // factor.multiple


def _shardy_rule(rule: ShardingRule, mesh: Any, operands: Any, results: Any) -> Any:
    """Tells Shardy how shardings spread. It wants a name for every axis, and part of one."""
    in_compounds: dict[str, int] = {}
    alone: set[str] = set()

    def axis_names(name: str, array: Any, mappings: AxisMappings) -> Any:
        names: list[Any] = [f"{name}_{axis}" for axis in range(len(array.shape))]
        for mapping in mappings:
            units, major = _units(rule.factors[mapping.factor]), f"factor{mapping.factor}"
            if units > 1 and array.shape[mapping.axis] == units:
                names[mapping.axis] = major
                alone.add(major)
            elif units > 1:
                in_compounds.update(
                    {major: units, names[mapping.axis]: array.shape[mapping.axis] // units}
                )
                names[mapping.axis] = CompoundFactor(major, names[mapping.axis])
        return ArrayMapping(*names)

    pairs = zip((*operands, *results), (*rule.operands, *rule.results), strict=True)
    mappings = tuple(axis_names(f"array{index}", *pair) for index, pair in enumerate(pairs))
    sizes = {name: size for name, size in in_compounds.items() if name not in alone}
    return SdyShardingRule(mappings[: len(operands)], mappings[len(operands) :], **sizes)


class _Grid(NamedTuple):
    """Devices in XLA's own terms: a reshape can leave a sharding that no mesh axes spell."""

    devices: tuple[Any, ...]
    #: Indices into `devices`, with an axis for each factor and a last one for copies.
    tiles: np.ndarray[Any, Any]

    def sharding(self, rank: int, mappings: AxisMappings) -> Any:
        by_axis = {mapping.axis: mapping.factor for mapping in mappings}
        tiles = _regroup(self.tiles, [by_axis.get(axis) for axis in range(rank)])
        return compat.tiled_sharding(self.devices, tiles, rank)

    def reduce(self, collective: Collective, array: Any, factors: list[int]) -> Any:
        count = math.prod(self.tiles.shape[factor] for factor in factors)
        if count == 1:
            return array
        groups = _regroup(self.tiles, factors).reshape(count, -1).T.tolist()
        return collective(array, _EVERY_DEVICE, axis_index_groups=groups)

    def shardings(self, arrays: Sequence[Any], mappings: Sequence[AxisMappings]) -> tuple[Any, ...]:
        return tuple(map(self.sharding, (len(array.shape) for array in arrays), mappings))


def _regroup(tiles: np.ndarray[Any, Any], axes: Sequence[int | None]) -> np.ndarray[Any, Any]:
    """These axes of `tiles`, with size 1 for None, and then all its others as one."""
    kept = [axis for axis in axes if axis is not None]
    front = np.moveaxis(tiles, kept, range(len(kept)))
    return front.reshape(*(1 if axis is None else tiles.shape[axis] for axis in axes), -1)


def _grid_of(rule: ShardingRule, array: Any, mappings: AxisMappings) -> _Grid:
    """The array's own sharding, less the cuts that the rule forbids."""
    devices, tiles = compat.tiles_of(array.sharding, len(array.shape))
    by_factor = {}
    if tiles is None:
        tiles = np.arange(len(devices))
    else:
        for mapping in mappings:
            if cuts_evenly(rule.factors[mapping.factor], tiles.shape[mapping.axis]):
                by_factor[mapping.factor] = mapping.axis
    return _Grid(devices, _regroup(tiles, [by_factor.get(i) for i in range(len(rule.factors))]))


def _finest_grid(rule: ShardingRule, arrays: Sequence[Any]) -> _Grid:
    pairs = zip(arrays, (*rule.operands, *rule.results), strict=False)
    grids = [
        _grid_of(rule, array, mappings) for array, mappings in pairs if array.sharding is not None
    ]
    return max(grids, key=lambda grid: math.prod(grid.tiles.shape[:-1]))


def _infer(rule: ShardingRule, mesh: Any, operands: Any, results: Any) -> tuple[Any, ...]:
    """For GSPMD, the partitioner before Shardy."""
    return _finest_grid(rule, operands).shardings(results, rule.results)


def _partition(
    rule: ShardingRule, function: Function, mesh: Any, operands: Any, results: Any
) -> Any:
    grid = _finest_grid(rule, (*operands, *results))
    return (
        jax.sharding.Mesh(np.array(grid.devices), (_EVERY_DEVICE,)),
        lambda *shards: reduce_results(rule, function(*shards), grid.reduce),
        grid.shardings(results, rule.results),
        grid.shardings(operands, rule.operands),
    )

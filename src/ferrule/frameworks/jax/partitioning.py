"""Follows a rule on auto axes, where only the compiler learns how the arrays are sharded."""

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
from jax.extend.sharding import GSPMDSharding
from jaxlib.xla_client import HloSharding, OpSharding

from ferrule.core.splitting import Factor, Rule, Tie, Ties

Function = Callable[..., tuple[Any, ...]]
_EVERY_DEVICE = "ferrule_devices"


def share_maxima(
    rule: Rule, results: Sequence[Any], largest: Callable[[Any, list[int]], Any]
) -> tuple[Any, ...]:
    """`largest(array, factors)` is the maximum over the shards that differ in those factors."""
    shared = list(results)
    for index in rule.maxima:
        tied = [tie.factor for tie in rule.results[index]]
        factors = [factor for factor in range(len(rule.factors)) if factor not in tied]
        # As integers, because XLA flushes subnormals.
        bits = largest(jax.lax.bitcast_convert_type(results[index], jnp.int32), factors)
        shared[index] = jax.lax.bitcast_convert_type(bits, jnp.float32)
    return tuple(shared)


def cuts_evenly(factor: Factor, count: int) -> bool:
    return count == 1 or factor.size % (factor.multiple * count) == 0


def mappable(apply: Callable[..., tuple[Any, ...]], rule: Rule, function: Function) -> Function:
    """`apply(rule, function, *operands)`, for which the axis of a `vmap` is one more factor."""

    def over_axis(size: int, mapped: Sequence[bool], *operands: Any) -> tuple[Any, Any]:
        def behind(ties: Ties, has_axis: bool = True) -> Ties:
            moved = [t._replace(axis=t.axis + has_axis, factor=t.factor + 1) for t in ties]
            return (*[Tie(0, 0, size)] * has_axis, *moved)

        operand_ties = tuple(map(behind, rule.operands, mapped))
        wider = Rule(
            (Factor(size), *rule.factors),
            operand_ties,
            tuple(map(behind, rule.results)),
            rule.maxima,
        )
        each = jax.vmap(function, tuple(0 if has_axis else None for has_axis in mapped))
        return mappable(apply, wider, each)(*operands), (True,) * len(rule.results)

    wrapper: Any = jax.custom_batching.custom_vmap(lambda *arrays: apply(rule, function, *arrays))
    wrapper.def_vmap(over_axis)
    return wrapper  # type: ignore[no-any-return]


def on_auto_axes(rule: Rule, function: Function, *operands: Any) -> tuple[Any, ...]:
    if not any(_units(factor) > 1 for factor in rule.factors):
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


def _shardy_rule(rule: Rule, mesh: Any, operands: Any, results: Any) -> Any:
    """Tells Shardy how shardings spread. It wants a name for every axis, and part of one."""
    in_compounds: dict[str, int] = {}
    alone: set[str] = set()

    def mapping(name: str, array: Any, ties: Ties) -> Any:
        names: list[Any] = [f"{name}_{axis}" for axis in range(len(array.shape))]
        for tie in ties:
            units, major = _units(rule.factors[tie.factor]), f"factor{tie.factor}"
            if units > 1 and array.shape[tie.axis] == units:
                names[tie.axis] = major
                alone.add(major)
            elif units > 1:
                in_compounds.update({major: units, names[tie.axis]: array.shape[tie.axis] // units})
                names[tie.axis] = CompoundFactor(major, names[tie.axis])
        return ArrayMapping(*names)

    pairs = zip((*operands, *results), (*rule.operands, *rule.results), strict=True)
    mappings = tuple(mapping(f"array{index}", *pair) for index, pair in enumerate(pairs))
    sizes = {name: size for name, size in in_compounds.items() if name not in alone}
    return SdyShardingRule(mappings[: len(operands)], mappings[len(operands) :], **sizes)


class _Grid(NamedTuple):
    """Devices in XLA's own terms: a reshape can leave a sharding that no mesh axes spell."""

    devices: tuple[Any, ...]
    #: Indices into `devices`, with an axis for each factor and a last one for copies.
    tiles: np.ndarray[Any, Any]

    def sharding(self, rank: int, ties: Ties) -> Any:
        by_axis = {tie.axis: tie.factor for tie in ties}
        tiles = _regroup(self.tiles, [by_axis.get(axis) for axis in range(rank)])
        if tiles.shape[-1] == tiles.size:
            return GSPMDSharding.get_replicated(self.devices)
        proto = OpSharding()
        proto.type = OpSharding.Type.OTHER
        proto.replicate_on_last_tile_dim = tiles.shape[-1] > 1
        proto.tile_assignment_dimensions = tiles.shape[: rank + (tiles.shape[-1] > 1)]
        proto.tile_assignment_devices = np.sort(tiles).ravel().tolist()
        return GSPMDSharding(self.devices, HloSharding.from_proto(proto))

    def largest(self, array: Any, factors: list[int]) -> Any:
        count = math.prod(self.tiles.shape[factor] for factor in factors)
        if count == 1:
            return array
        groups = _regroup(self.tiles, factors).reshape(count, -1).T.tolist()
        return jax.lax.pmax(array, _EVERY_DEVICE, axis_index_groups=groups)

    def shardings(self, arrays: Sequence[Any], ties: Sequence[Ties]) -> tuple[Any, ...]:
        return tuple(map(self.sharding, (len(array.shape) for array in arrays), ties))


def _regroup(tiles: np.ndarray[Any, Any], axes: Sequence[int | None]) -> np.ndarray[Any, Any]:
    """These axes of `tiles`, with size 1 for None, and then all its others as one."""
    kept = [axis for axis in axes if axis is not None]
    front = np.moveaxis(tiles, kept, range(len(kept)))
    return front.reshape(*(1 if axis is None else tiles.shape[axis] for axis in axes), -1)


def _grid_of(rule: Rule, array: Any, ties: Ties) -> _Grid:
    """The array's own sharding, less the cuts that the rule forbids."""
    devices = tuple(array.sharding._device_assignment)
    found = array.sharding._to_xla_hlo_sharding(len(array.shape))
    tiles, by_factor = np.arange(len(devices)), {}
    if found.is_tiled():
        tiles = np.reshape(found.tile_assignment_devices(), found.tile_assignment_dimensions())
        for tie in ties:
            if cuts_evenly(rule.factors[tie.factor], tiles.shape[tie.axis]):
                by_factor[tie.factor] = tie.axis
    return _Grid(devices, _regroup(tiles, [by_factor.get(i) for i in range(len(rule.factors))]))


def _finest_grid(rule: Rule, arrays: Sequence[Any]) -> _Grid:
    pairs = zip(arrays, (*rule.operands, *rule.results), strict=False)
    grids = [_grid_of(rule, array, ties) for array, ties in pairs if array.sharding is not None]
    return max(grids, key=lambda grid: math.prod(grid.tiles.shape[:-1]))


def _infer(rule: Rule, mesh: Any, operands: Any, results: Any) -> tuple[Any, ...]:
    """For GSPMD, the partitioner before Shardy."""
    return _finest_grid(rule, operands).shardings(results, rule.results)


def _partition(rule: Rule, function: Function, mesh: Any, operands: Any, results: Any) -> Any:
    grid = _finest_grid(rule, (*operands, *results))
    return (
        jax.sharding.Mesh(np.array(grid.devices), (_EVERY_DEVICE,)),
        lambda *shards: share_maxima(rule, function(*shards), grid.largest),
        grid.shardings(results, rule.results),
        grid.shardings(operands, rule.operands),
    )

"""Runs a function on each shard of its operands, whatever the types of the mesh's axes."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from ferrule.frameworks.jax import compat
from ferrule.frameworks.jax.arrays import Function
from ferrule.frameworks.jax.gradients import without_gradient
from ferrule.frameworks.jax.partitioning import (
    Collective,
    cuts_evenly,
    on_auto_axes,
    reduce_results,
    with_vmap_factor,
)
from ferrule.frameworks.jax.shard_map import vary_alike
from ferrule.signature.sharding import AxisMappings, ShardingRule


class _Tracing(threading.local):
    #: Whether `run_on_shards` is tracing its function, whose arrays are shards already.
    shards = False


_tracing = _Tracing()


def _mesh_of(arrays: Sequence[Any]) -> Any:
    current = jax.sharding.get_abstract_mesh()
    meshes = (current, *(jax.typeof(array).sharding.mesh for array in arrays))
    return next((mesh for mesh in meshes if not mesh.empty), current)


def _compiler_shards(mesh: Any) -> bool:
    if mesh.empty:  # `jit` may yet shard the arguments, or constrain a value.
        return bool(jax.device_count() > 1)
    # XLA cannot partition a custom call under a `shard_map` that leaves some axes to it.
    return bool(mesh.auto_axes and not mesh.manual_axes and mesh.size > 1)


def may_be_sharded(arrays: Sequence[Any]) -> bool:
    mesh = _mesh_of(arrays)
    return bool(mesh.explicit_axes) or _compiler_shards(mesh)


def is_sharded(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer):
        return not _tracing.shards and may_be_sharded([array])
    if hasattr(jax.sharding, "is_single_device_sharding"):  # JAX 0.12 deprecates the class.
        return not jax.sharding.is_single_device_sharding(array.sharding)
    return not isinstance(array.sharding, jax.sharding.SingleDeviceSharding)


def split(
    rule: ShardingRule,
    function: Function,
    with_gradient: Callable[[Function], Function],
    operands: Sequence[Any],
) -> tuple[Any, ...]:
    """Traces `function` for each shard. `with_gradient` wraps a function in its vjp."""
    mesh = _mesh_of(operands)
    if not rule.results or not (mesh.explicit_axes or _compiler_shards(mesh)):
        return with_gradient(function)(*vary_alike(operands))
    if not mesh.explicit_axes:
        return with_gradient(with_vmap_factor(on_auto_axes, rule, function))(*operands)
    if compat.axes_hidden_by_vmap() or _compiler_shards(mesh):
        return with_gradient(with_vmap_factor(_on_explicit_axes, rule, function))(
            *vary_alike(operands)
        )
    return _on_explicit_axes(rule, function, *operands, with_gradient=with_gradient)


def _on_explicit_axes(
    rule: ShardingRule, function: Function, *operands: Any, with_gradient: Any = None
) -> tuple[Any, ...]:
    mesh = _mesh_of(operands)
    cuts = _explicit_cuts(rule, mesh, operands)
    in_specs = tuple(_spec(cuts, mappings) for mappings in rule.operands)
    out_specs = tuple(_spec(cuts, mappings) for mappings in rule.results)

    def reduce(collective: Collective, array: Any, factors: list[int]) -> Any:
        axes = tuple(axis for factor in factors for axis in cuts[factor])
        return collective(array, axes) if axes else array

    def each(*shards: Any) -> tuple[Any, ...]:
        return reduce_results(rule, function(*shards), reduce)

    with jax.sharding.use_abstract_mesh(mesh):
        arrays = [
            jax.sharding.reshard(array, NamedSharding(mesh, spec))
            for array, spec in zip(operands, in_specs, strict=True)
        ]
        if _compiler_shards(mesh):
            whole = functools.partial(on_auto_axes, rule, function)
            return tuple(jax.sharding.auto_axes(whole, out_sharding=out_specs)(*arrays))
        # The vjp runs on shards too, and the gradient of `vary_alike` adds up their shares.
        body = with_gradient(each) if with_gradient else each
        axes = set(mesh.explicit_axes) - compat.axes_hidden_by_vmap()
        if not axes:
            return body(*arrays)
        specs = {"in_specs": in_specs, "out_specs": out_specs, "axis_names": axes}
        return tuple(jax.shard_map(lambda *shards: body(*vary_alike(shards)), **specs)(*arrays))


def _explicit_cuts(rule: ShardingRule, mesh: Any, operands: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The mesh axes that cut each factor. The first operand to use an axis decides."""
    cuts: list[tuple[Any, ...]] = [()] * len(rule.factors)
    for array, mappings in zip(operands, rule.operands, strict=True):
        spec = jax.typeof(array).sharding.spec
        entries = [*getattr(spec, "partitions", spec), *[None] * array.ndim]
        for mapping in mappings:
            entry = entries[mapping.axis]
            for axis in entry if isinstance(entry, tuple) else (entry,):
                finer = (*cuts[mapping.factor], axis)
                if axis is None or any(axis in axes for axes in cuts):
                    continue
                if cuts_evenly(
                    rule.factors[mapping.factor], math.prod(mesh.shape[a] for a in finer)
                ):
                    cuts[mapping.factor] = finer
    return cuts


def _spec(cuts: Sequence[tuple[Any, ...]], mappings: AxisMappings) -> Any:
    by_axis = {mapping.axis: cuts[mapping.factor] or None for mapping in mappings}
    return PartitionSpec(*(by_axis.get(axis) for axis in range(max(by_axis, default=-1) + 1)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def run_on_shards(
    rule: ShardingRule, function: Callable[..., Any], no_gradient: str, operands: Sequence[Any]
) -> tuple[Any, ...]:
    def on_shards(*shards: Any) -> tuple[Any, ...]:
        before, _tracing.shards = _tracing.shards, True
        try:
            return tuple(function(*shards))
        finally:
            _tracing.shards = before

    return split(rule, on_shards, functools.partial(without_gradient, no_gradient), operands)

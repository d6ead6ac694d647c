"""Runs a function on each shard of its operands, whatever the types of the mesh's axes."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from ferrule.core.errors import Code, Error
from ferrule.core.splitting import Rule, Ties
from ferrule.frameworks.jax.manual import vary_alike
from ferrule.frameworks.jax.partitioning import (
    Function,
    cuts_evenly,
    mappable,
    on_auto_axes,
    share_maxima,
)


class _Tracing(threading.local):
    #: Whether `run_split` is tracing its function, whose arrays are shards already.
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


def sharded_like(array: Any, like: Any) -> Any:
    """`array` with the explicit sharding of `like`, as a gradient's type must have."""
    wanted = jax.typeof(like).sharding
    if not wanted.mesh.explicit_axes or jax.typeof(array).sharding == wanted:
        return array
    return jax.sharding.reshard(array, wanted)


def split(
    rule: Rule,
    function: Function,
    with_gradient: Callable[[Function], Function],
    operands: Sequence[Any],
) -> tuple[Any, ...]:
    """Traces `function` for each shard. `with_gradient` wraps a function in its vjp."""
    mesh = _mesh_of(operands)
    if not rule.results or not (mesh.explicit_axes or _compiler_shards(mesh)):
        return with_gradient(function)(*vary_alike(operands))
    if not mesh.explicit_axes:
        return with_gradient(mappable(on_auto_axes, rule, function))(*operands)
    if _axes_of_vmap() or _compiler_shards(mesh):
        return with_gradient(mappable(_on_explicit_axes, rule, function))(*vary_alike(operands))
    return _on_explicit_axes(rule, function, *operands, with_gradient=with_gradient)


def _axes_of_vmap() -> frozenset[Any]:
    """The explicit axes that an enclosing `vmap` hides, and keeps `shard_map` from using."""
    from jax._src.core import get_axis_env

    return frozenset(get_axis_env().explicit_mesh_axis_names)


def _on_explicit_axes(
    rule: Rule, function: Function, *operands: Any, with_gradient: Any = None
) -> tuple[Any, ...]:
    mesh = _mesh_of(operands)
    cuts = _explicit_cuts(rule, mesh, operands)
    in_specs = tuple(_spec(cuts, ties) for ties in rule.operands)
    out_specs = tuple(_spec(cuts, ties) for ties in rule.results)

    def largest(array: Any, factors: list[int]) -> Any:
        axes = tuple(axis for factor in factors for axis in cuts[factor])
        return jax.lax.pmax(array, axes) if axes else array

    def each(*shards: Any) -> tuple[Any, ...]:
        return share_maxima(rule, function(*shards), largest)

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
        axes = set(mesh.explicit_axes) - _axes_of_vmap()
        if not axes:
            return body(*arrays)
        specs = {"in_specs": in_specs, "out_specs": out_specs, "axis_names": axes}
        return tuple(jax.shard_map(lambda *shards: body(*vary_alike(shards)), **specs)(*arrays))


def _explicit_cuts(rule: Rule, mesh: Any, operands: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The mesh axes that cut each factor. The first operand to use an axis decides."""
    cuts: list[tuple[Any, ...]] = [()] * len(rule.factors)
    for array, ties in zip(operands, rule.operands, strict=True):
        spec = jax.typeof(array).sharding.spec
        entries = [*getattr(spec, "partitions", spec), *[None] * array.ndim]
        for tie in ties:
            entry = entries[tie.axis]
            for axis in entry if isinstance(entry, tuple) else (entry,):
                finer = (*cuts[tie.factor], axis)
                if axis is None or any(axis in axes for axes in cuts):
                    continue
                if cuts_evenly(rule.factors[tie.factor], math.prod(mesh.shape[a] for a in finer)):
                    cuts[tie.factor] = finer
    return cuts


def _spec(cuts: Sequence[tuple[Any, ...]], ties: Ties) -> Any:
    by_axis = {tie.axis: cuts[tie.factor] or None for tie in ties}
    return PartitionSpec(*(by_axis.get(axis) for axis in range(max(by_axis, default=-1) + 1)))


def without_gradient(message: str, function: Function) -> Function:
    """`function`, with an error for whoever asks for its gradient, where JAX would give zeros."""

    def forward(*primals: Any) -> tuple[Any, None]:
        return wrapper(*(primal.value for primal in primals)), None

    def call(*operands: Any) -> tuple[Any, ...]:
        def backward(_: None, cotangents: Sequence[Any]) -> tuple[None, ...]:
            for given in cotangents:
                if not isinstance(given, SymbolicZero) and jnp.issubdtype(given.dtype, jnp.inexact):
                    raise Error(message, code=Code.UNIMPLEMENTED)
            return (None,) * len(operands)

        wrapper.defvjp(forward, backward, symbolic_zeros=True)
        return tuple(wrapper(*operands))

    wrapper: Any = jax.custom_vjp(lambda *operands: function(*operands))
    return call


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def run_split(
    rule: Rule, function: Callable[..., Any], options: Any, operands: Sequence[Any]
) -> tuple[Any, ...]:
    def on_shards(*shards: Any) -> tuple[Any, ...]:
        before, _tracing.shards = _tracing.shards, True
        try:
            return tuple(function(options, *shards))
        finally:
            _tracing.shards = before

    message = f"{options.label}: the kernel has no vjp; {options.gradient_advice}"
    return split(rule, on_shards, functools.partial(without_gradient, message), operands)

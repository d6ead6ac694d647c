"""Every private name of JAX that Ferrule uses, and what happens in a version without it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import jax
import numpy as np
import numpy.typing as npt


def axes_hidden_by_vmap() -> frozenset[Any]:
    """The explicit axes that an enclosing `vmap` hides. `shard_map` has to name them too."""
    try:
        return frozenset(
            importlib.import_module("jax._src.core").get_axis_env().explicit_mesh_axis_names
        )
    except (ImportError, AttributeError):
        return frozenset()


class _Failing(jax.core.Tracer):  # type: ignore[misc]
    """JAX asks each tracer that it is given whether its trace is still valid."""

    def __init__(self, aval: Any, error: Exception) -> None:
        self._error = error
        super().__init__(SimpleNamespace(is_valid=self._fail), aval)

    def _fail(self, *_: object, **__: object) -> NoReturn:
        raise self._error

    __array__ = __float__ = __bool__ = tolist = _fail


def failing_array(aval: Any, error: Exception) -> Any:
    """An array that raises `error` when it is used; or raises it now."""
    try:
        return _Failing(aval, error)
    except (AttributeError, TypeError):
        raise error from None


@functools.cache
def can_partition() -> bool:
    """Whether the next two functions work. If not, XLA gathers the operands of auto axes."""
    try:
        device = jax.local_devices()[0]
        devices, _ = tiles_of(jax.sharding.SingleDeviceSharding(device), 1)
        tiled_sharding(devices, np.zeros((1, 1), int), 1)
    except (ImportError, AttributeError):
        return False
    return True


def tiles_of(sharding: Any, rank: int) -> tuple[tuple[Any, ...], npt.NDArray[Any] | None]:
    """A sharding's devices, and XLA's tiling as indices into them; None if it is replicated."""
    devices, found = tuple(sharding._device_assignment), sharding._to_xla_hlo_sharding(rank)
    if not found.is_tiled():
        return devices, None
    return devices, np.reshape(found.tile_assignment_devices(), found.tile_assignment_dimensions())


def tiled_sharding(devices: Sequence[Any], tiles: npt.NDArray[Any], rank: int) -> Any:
    """`tiles` has indices into `devices`: an axis for each of the array's, and one for copies."""
    from jax.extend.sharding import GSPMDSharding
    from jaxlib.xla_client import HloSharding, OpSharding

    if tiles.shape[-1] == tiles.size:
        return GSPMDSharding.get_replicated(devices)
    has_copies = tiles.shape[-1] > 1
    proto = OpSharding()
    proto.type = OpSharding.Type.OTHER
    proto.replicate_on_last_tile_dim = has_copies
    proto.tile_assignment_dimensions = tiles.shape if has_copies else tiles.shape[:rank]
    proto.tile_assignment_devices = np.sort(tiles).ravel().tolist()
    return GSPMDSharding(devices, HloSharding.from_proto(proto))

"""The devices along axes of `shard_map`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ferrule.core.errors import Error
from ferrule.frameworks.collectives import Communicator
from ferrule.frameworks.jax.adapter import ADAPTER
from ferrule.frameworks.jax.gradients import without_gradient
from ferrule.frameworks.jax.shard_map import varying_axes
from ferrule.kernels.adapter import Tensor


class JaxCommunicator(Communicator):
    adapter, xp = ADAPTER, jnp

    def __init__(self, caller: str, array: Tensor, group: Any, timeout: float) -> None:
        self._caller, self._axes = caller, group if isinstance(group, tuple) else (group,)
        try:
            self.size = jax.lax.axis_size(self._axes)
        except (NameError, TypeError):
            raise Error(
                f"{caller}: group is expected to name an axis of the jax.shard_map around this "
                f"call, but got {group!r}"
            ) from None
        # The named axis of a vmap serves too, but types know nothing of it.
        self._on_mesh = set(self._axes) <= set(jax.sharding.get_abstract_mesh().manual_axes)

    @property
    def rank(self) -> Any:
        return jax.lax.axis_index(self._axes)

    def agree(self, description: str, values: Tensor = None) -> Tensor:
        """JAX itself requires one program on all processes, so there is nothing to compare."""
        return None if values is None else jax.lax.pmax(values, self._axes)

    def gather(self, parts: Sequence[Tensor]) -> list[Tensor]:
        kind = "invarying" if self._on_mesh else "varying"
        return [jax.lax.all_gather(part, self._axes, to=kind) for part in parts]

    def exchange(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return [jax.lax.all_to_all(part, self._axes, 0, 0) for part in parts]

    def pad(self, rows: Tensor, count: int) -> Tensor:
        return jnp.pad(rows, ((0, 0), (0, count)))

    def amax_bits(self, x: Tensor) -> Tensor:
        bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
        return jnp.max(bits & 0x7FFFFFFF, initial=0).reshape(1)

    def nan_if(self, x: Tensor, condition: Tensor) -> Tensor:
        return jnp.where(condition.reshape(()), jnp.nan, x)

    def shared(self, value: Tensor, differs: Tensor, problem: str) -> Tensor:
        """A compiled program cannot raise without stopping for the host, so this gives NaN."""
        return self.nan_if(value, differs)

    def varies(self, value: Tensor) -> bool:
        return bool(varying_axes([value]).intersection(self._axes))

    def without_gradient(self, result: Tensor, source: Tensor) -> Tensor:
        message = f"{self._caller}: it has no gradient; use jax.lax.stop_gradient on x"
        return without_gradient(message, lambda first, _: (first,))(result, source)[0]


connect = JaxCommunicator

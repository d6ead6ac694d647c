"""The devices along axes of `shard_map`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ferrule.core.errors import Code, Error
from ferrule.distributed.team import fingerprint
from ferrule.frameworks.jax.arrays import ADAPTER
from ferrule.frameworks.jax.manual import vary, varying_axes
from ferrule.frameworks.jax.sharding import without_gradient


class Ranks:
    adapter, xp = ADAPTER, jnp

    def __init__(self, caller: str, array: Any, group: Any, timeout: float) -> None:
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
        #: What the processes agreed on. Every later collective waits for it.
        self._agreement: Any = None

    @property
    def rank(self) -> Any:
        return jax.lax.axis_index(self._axes)

    def checking(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def agree(self, description: str, values: Any = None) -> Any:
        # One process runs one program on all of its devices.
        if jax.process_count() > 1 and self._on_mesh and self._agreement is None:
            self._agreement = self._compare(f"{self._caller} {description}".strip())
        return None if values is None else jax.lax.pmax(self._after_agreement(values), self._axes)

    def gather(self, parts: Sequence[Any]) -> list[Any]:
        parts = [self._after_agreement(part) for part in parts]
        kind = "invarying" if self._on_mesh else "varying"
        return [jax.lax.all_gather(part, self._axes, to=kind) for part in parts]

    def exchange(self, parts: Sequence[Any]) -> list[Any]:
        parts = [self._after_agreement(part) for part in parts]
        return [jax.lax.all_to_all(part, self._axes, 0, 0) for part in parts]

    def pad(self, rows: Any, count: int) -> Any:
        return jnp.pad(rows, ((0, 0), (0, count)))

    def add_rows(self, rows: Any) -> Any:
        return rows.sum(0)

    def peak(self, x: Any) -> Any:
        bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
        return jnp.max(bits & 0x7FFFFFFF, initial=0).reshape(1)

    def spoil(self, x: Any, is_spoilt: Any) -> Any:
        return jnp.where(is_spoilt.reshape(()), jnp.nan, x)

    def shared(self, value: Any, differs: Any, problem: str) -> Any:
        """A compiled program cannot raise without stopping for the host, so this gives NaN."""
        return self.spoil(value, differs)

    def varies(self, value: Any) -> bool:
        return bool(varying_axes([value]).intersection(self._axes))

    def without_gradient(self, result: Any, source: Any) -> Any:
        message = f"{self._caller}: it has no gradient; use jax.lax.stop_gradient on x"
        return without_gradient(message, lambda first, _: (first,))(result, source)[0]

    def _compare(self, description: str) -> Any:
        own = jnp.array(fingerprint(description), jnp.int32)
        # Typed as varying, so that the maximum is really taken.
        largest = jax.lax.pmax(vary(own, frozenset(self._axes)), self._axes)
        refuse = functools.partial(_refuse, self._caller, description)
        return jax.lax.cond(
            (largest == own).all(),
            lambda: jnp.uint8(0),
            lambda: jax.pure_callback(refuse, jax.ShapeDtypeStruct((), jnp.uint8)),
        )

    def _after_agreement(self, array: Any) -> Any:
        """gloo aborts the process, and NCCL hangs, when the sizes in a collective differ."""
        if self._agreement is None or not array.size:
            return array
        # A true dependency: XLA's CPU runtime keeps no order for an optimization barrier.
        first = (0,) * array.ndim
        return array.at[first].set(jnp.where(self._agreement == 0, array[first], 0))


def _refuse(caller: str, description: str) -> None:
    raise Error(
        f"{caller}: the processes disagree on this call; process {jax.process_index()} has "
        f"{description}",
        code=Code.FAILED_PRECONDITION,
    )

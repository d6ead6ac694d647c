"""Largest magnitudes over all ranks."""

from __future__ import annotations

from typing import Any

from ferrule.core.adapters import adapter_for
from ferrule.core.dtypes import DType
from ferrule.core.errors import DeviceError, Error
from ferrule.core.splitting import is_sharded
from ferrule.distributed.team import TIMEOUT, Team, team_for, uncompiled
from ferrule.quant import quantizing
from ferrule.quant.quantized import Quantized


def to_bits(team: Team, values: Any) -> Any:
    """Magnitudes are compared as integers, since an engine may flush subnormals."""
    return team.adapter.bitcast(team.adapter.stop_gradient(values), DType["int32"])


def from_bits(team: Team, bits: Any) -> Any:
    return team.adapter.bitcast(bits, DType["float32"])


@uncompiled
def amax(x: Any, group: Any = None, *, timeout: float = TIMEOUT) -> Any:
    """`ferrule.amax` over all ranks' `x`, which may differ in shape. It counts as a constant.

    `x` is an array or a `Quantized` that has an amax, which gives float32[1]. A list of n of them
    gives float32[n, 1] from one collective, as `Delayed.update` takes it for a batch of states.
    """
    is_list = isinstance(x, (list, tuple))
    items = list(x) if is_list else [x]
    if not items:
        raise Error("amax: the list is empty")
    first = items[0].data if isinstance(items[0], Quantized) else items[0]
    team = team_for("amax", first, group, timeout)
    with team.checking():
        own = team.xp.concatenate([_own_amax(team, item) for item in items])
    largest = from_bits(team, team.agree(f"of {len(items)} tensors", to_bits(team, own)))
    return largest.reshape(-1, 1) if is_list else largest


def _own_amax(team: Team, item: Any) -> Any:
    if isinstance(item, Quantized) and item.amax is None:
        raise Error(f"amax: {item!r} has no amax; pass the tensor that it was made from")
    array = item.amax if isinstance(item, Quantized) else item
    found = adapter_for(array, "amax: x").name
    if found != team.adapter.name or (found == "torch" and is_sharded(array)):
        raise DeviceError(
            f"amax: each tensor is expected to be a rank's own {team.adapter.name} array, "
            f"but got a {type(array).__name__}"
        )
    if isinstance(item, Quantized):
        return array
    return quantizing.amax(team.adapter.stop_gradient(array))

"""Largest magnitudes over all ranks."""

from __future__ import annotations

from ferrule.core.dtypes import DType
from ferrule.core.errors import DeviceError, Error
from ferrule.distributed.group import TIMEOUT, connect, uncompiled
from ferrule.frameworks.collectives import Communicator
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant.ops.amax import amax as local_amax
from ferrule.quant.quantized import Quantized


def to_bits(ranks: Communicator, values: Tensor) -> Tensor:
    """Magnitudes are compared as integers, since an engine may flush subnormals."""
    return ranks.adapter.bitcast(ranks.adapter.stop_gradient(values), DType["int32"])


def from_bits(ranks: Communicator, bits: Tensor) -> Tensor:
    return ranks.adapter.bitcast(bits, DType["float32"])


@uncompiled
def amax(x: Tensor, group: object = None, *, timeout: float = TIMEOUT) -> Tensor:
    """`ferrule.amax` over all ranks' `x`, which may differ in shape. It counts as a constant.

    `x` is an array or a `Quantized` that has an amax, which gives float32[1]. A list of n of them
    gives float32[n, 1] from one collective, as `Delayed.update` takes it for a batch of states.
    """
    is_list = isinstance(x, (list, tuple))
    items = list(x) if is_list else [x]
    if not items:
        raise Error("amax: the list is empty")
    first = items[0].data if isinstance(items[0], Quantized) else items[0]
    ranks = connect("amax", first, group, timeout)
    with ranks.checking():
        own = ranks.xp.concatenate([_own_amax(ranks, item) for item in items])
    largest = from_bits(ranks, ranks.agree(f"of {len(items)} tensors", to_bits(ranks, own)))
    return largest.reshape(-1, 1) if is_list else largest


def _own_amax(ranks: Communicator, item: Tensor | Quantized) -> Tensor:
    if isinstance(item, Quantized) and item.amax is None:
        raise Error(f"amax: {item!r} has no amax; pass the tensor that it was made from")
    array = item.amax if isinstance(item, Quantized) else item
    if adapter_for(array, "amax: x") is not ranks.adapter or ranks.adapter.has_own_ranks(array):
        raise DeviceError(
            f"amax: each tensor is expected to be a rank's own {ranks.adapter.name} array, "
            f"but got a {type(array).__name__}"
        )
    if isinstance(item, Quantized):
        return array
    return local_amax(ranks.adapter.stop_gradient(array))

"""The largest magnitude of a tensor."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ferrule.core import saving
from ferrule.core.tracing import never_rewritten
from ferrule.kernels.adapter import Tensor, TensorT, adapter_for
from ferrule.kernels.kernel import Kernel
from ferrule.quant.ops.operation import ANY_FLOAT, Operation, run_on_shards
from ferrule.signature.sharding import AxisMapping, Factor, ShardingRule


@dataclass(frozen=True)
class Amax(Operation):
    """It starts from 0, and skips NaN."""

    name = "amax"

    def signature(self) -> str:
        return f"ferrule::amax(x: T[*s]) -> (amax: float32[1]) where T in {ANY_FLOAT}"


@never_rewritten
@saving.saved_in("ferrule")
def amax(x: TensorT) -> TensorT:
    """The largest magnitude in `x` as float32[1]. It skips NaN, and is 0 if nothing is left.

    For a sharded array it is that of all shards. Asking for its gradient is an error.
    """
    largest: TensorT = adapter_for(x, "amax: x").untraced(_amax, (), (x,))
    return largest


def _amax(x: Tensor) -> Tensor:
    if not adapter_for(x).is_sharded(x):
        return _kernel()(x)
    axes = tuple(AxisMapping(axis, axis, size) for axis, size in enumerate(x.shape))
    rule = ShardingRule(tuple(map(Factor, x.shape)), (axes,), ((),), maxima=(0,))
    return run_on_shards("amax", rule, _on_shard, [x])[0]


def _on_shard(x: Tensor) -> list[Tensor]:
    return [_kernel()(x)]


@functools.cache
def _kernel() -> Kernel:
    return Amax().kernel()

"""The largest magnitude of a matrix, and that of its random Hadamard transform."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.kernels.kernel import Kernel
from ferrule.quant import arrays
from ferrule.quant.ops.operation import ANY_FLOAT, Operation, run_on_shards
from ferrule.quant.storage import as_matrix
from ferrule.signature.sharding import AxisMapping, Factor, ShardingRule

#: Transformer Engine's, one for each of the rows that a transform mixes.
SIGNS: Final = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


@dataclass(frozen=True)
class HadamardAmax(Operation):
    """Both start from 0, and skip NaN.

    The transform takes each run of 16 values down a column, in float32. It multiplies value i by
    `SIGNS[i] / 4`. Then it replaces each pair (a, b) of values that are 1 apart by (a + b, a - b),
    and does the same for those 2, 4 and 8 apart. The result is rounded to the type of x.
    """

    name = "hadamard_amax"

    def signature(self) -> str:
        return (
            "ferrule::hadamard_amax(x: T[m, n]) -> (amax: float32[1], transformed: float32[1]) "
            f"where T in {ANY_FLOAT}, m % {len(SIGNS)} == 0"
        )


def hadamard_amax(x: Tensor, axis: int) -> Sequence[Tensor]:
    """`axis` is `flatten_axis`, counted from the end."""
    on_shard = _on_shard(axis)
    if not adapter_for(x).is_sharded(x):
        return on_shard(x)
    last_row_axis = len(x.shape) + axis - 1
    factors = tuple(
        Factor(size, len(SIGNS) if index == last_row_axis else 1)
        for index, size in enumerate(x.shape)
    )
    axes = tuple(AxisMapping(index, index, f.size, f.multiple) for index, f in enumerate(factors))
    rule = ShardingRule(factors, (axes,), ((), ()), maxima=(0, 1))
    return run_on_shards("quantize", rule, on_shard, [x])


@functools.cache
def _on_shard(axis: int) -> functools.partial[Sequence[Tensor]]:
    return functools.partial(_maxima, HadamardAmax().kernel(), axis)


def _maxima(kernel: Kernel, axis: int, x: Tensor) -> Sequence[Tensor]:
    matrix = arrays.reshape(adapter_for(x), x, as_matrix(tuple(x.shape), axis))
    maxima: Sequence[Tensor] = kernel(matrix)
    return maxima

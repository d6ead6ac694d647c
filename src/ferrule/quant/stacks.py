"""Stacks of matrices that were quantized one by one, as by `vmap` or in a checkpoint.

Every array of a stack has one more leading axis, so each matrix has a tensor scale of its own, and
no block spans two of them.
"""

from __future__ import annotations

from ferrule.core.dtypes import UINT8
from ferrule.core.errors import ShapeError
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant.spec import ANY_RANK, QuantizedSpec


def is_stack(spec: QuantizedSpec, data: Tensor, scale: Tensor, tensor_scale: Tensor) -> bool:
    if len(data.shape) != 3 or spec.axis != -1:
        return False
    number = scale if spec.format.has_one_scale else tensor_scale
    has_numbers = spec.rank == ANY_RANK and number is not None and len(number.shape) == 2
    return spec.rank == 2 or has_numbers


def take(array: Tensor, index: int | slice, axis: int = 0) -> Tensor:
    """`array[index]` along an axis. XLA would change some one-byte floats, but no integers."""
    if array is None:
        return None
    adapter, at = adapter_for(array), (*[slice(None)] * axis, index)
    element = adapter.describe(array).dtype
    if element.bits != 8 or element is UINT8:
        return array[at]
    return adapter.bitcast(adapter.bitcast(array, UINT8)[at], element)


def matrices(*arrays: Tensor) -> list[list[Tensor]]:
    """The arrays of each matrix."""
    counts = [array.shape[0] for array in arrays if array is not None]
    if len(set(map(int, counts))) != 1 or counts[0] == 0:
        raise ShapeError(
            f"the arrays of a stack are expected to have one length, of 1 or more, but got {counts}"
        )
    return [[take(array, index) for array in arrays] for index in range(counts[0])]


def stack(arrays: list[Tensor]) -> Tensor:
    adapter = adapter_for(arrays[0])
    element = adapter.describe(arrays[0]).dtype
    if element.bits > 8:
        return adapter.namespace.stack(arrays)
    as_bytes = adapter.namespace.stack([adapter.bitcast(array, UINT8) for array in arrays])
    return adapter.bitcast(as_bytes, element)

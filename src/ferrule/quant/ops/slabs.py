"""`Matmul` on a GPU: a slab of the weight at a time is expanded for the framework's own matmul.

The slabs have the type of x. Paddle differentiates that matmul, so its backward pass keeps them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Final

from ferrule.core.dtypes import DType
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant import arrays, groups, stacks
from ferrule.quant.formats import FLOAT32
from ferrule.quant.ops.dequantize import dequantize_parts
from ferrule.quant.ops.matmul import Matmul, Operands
from ferrule.quant.sharding import Blocks
from ferrule.quant.spec import QuantizedSpec

#: Expanded, this many weights stay in a GPU's second-level cache.
SLAB_SIZE: Final = 1 << 23


def multiply(operation: Matmul, spec: QuantizedSpec, operands: Operands) -> Tensor:
    """`spec` is that of a matrix."""
    x, sizes = operands.x, operands.sizes
    adapter = adapter_for(x)
    if not operation.grouped:
        y = _times_matrix(operation, spec, operands, x, 0)
    elif adapter.is_traced(sizes) or 0 in (x.shape[0], sizes.shape[0]):
        y = _every_group_masked(operation, spec, operands)
    else:
        parts, start = [], 0
        for group, size in enumerate(groups.checked_sizes(sizes, x.shape[0])):
            if size:
                parts.append(
                    _times_matrix(operation, spec, operands, x[start : start + size], group)
                )
            start += size
        y = adapter.namespace.concatenate(parts, 0)
    return groups.add_bias(y, operands.bias, sizes, operation.output)


def _every_group_masked(operation: Matmul, spec: QuantizedSpec, operands: Operands) -> Tensor:
    """For sizes that only the device knows."""
    x, sizes = operands.x, operands.sizes
    namespace, members = adapter_for(x).namespace, groups.membership(x, sizes)
    y = _times_matrix(operation, spec, operands, x, 0)
    for group in range(1, sizes.shape[0]):
        own = _times_matrix(operation, spec, operands, x, group)
        y = namespace.where(members[group][:, None], own, y)
    return namespace.where(groups.are_valid(sizes, x.shape[0]), y, namespace.full_like(y, math.nan))


def _times_matrix(
    operation: Matmul, spec: QuantizedSpec, operands: Operands, x: Tensor, group: int
) -> Tensor:
    adapter = adapter_for(x)
    slabs = _slabs(operation, spec, operands, group, adapter.describe(x).dtype)
    if not operation.backward:
        parts = [x @ slab.T for _, slab in slabs]
        return adapter.namespace.concatenate(parts, -1) if len(parts) > 1 else parts[0]
    return sum(adapter.astype(x[..., rows] @ slab, FLOAT32) for rows, slab in slabs)


def _slabs(
    operation: Matmul, spec: QuantizedSpec, operands: Operands, group: int, dtype: DType
) -> Iterator[tuple[slice, Tensor]]:
    """The rows of a group's matrix that each slab has, and their values."""
    data, scale, tensor_scale = operands[1:4]
    element = spec.format.element
    *count, height, width = map(int, arrays.shape_of(data, element))
    first = 0
    if operation.has_flat_scales:
        data = arrays.reshape(adapter_for(data), data, (count[0] * height, width), element)
        first = group * height
    elif operation.grouped:
        data = stacks.take(data, group)
        if operation.stacked or spec.format.has_blocks:
            scale = stacks.take(scale, group)
        if operation.stacked:
            tensor_scale = stacks.take(tensor_scale, group)
    if height * width == 0:
        yield slice(0, height), dequantize_parts(spec, dtype, data, scale, tensor_scale, None)
        return

    blocks = Blocks([spec], (int(data.shape[0]), width))
    unit = blocks.factors[0].multiple
    step = max(SLAB_SIZE // width // unit, 1) * unit
    for start in range(0, height, step):
        stop = min(start + step, height)
        # With flat scales, a group may start and end inside a block.
        low, high = (first + start) // unit, -(-(first + stop) // unit)
        own_scale = scale
        for mapping in blocks.scale(spec):
            if mapping.factor == 0:
                cut = slice(low * mapping.step, high * mapping.step)
                own_scale = stacks.take(scale, cut, mapping.axis)
        own_data = stacks.take(data, slice(low * unit, high * unit))
        values = dequantize_parts(spec, dtype, own_data, own_scale, tensor_scale, None)
        skipped = first + start - low * unit
        yield slice(start, stop), values[skipped : skipped + stop - start]

"""From codes and scales to values."""

from __future__ import annotations

from collections.abc import Mapping

import triton
import triton.language as tl

from ferrule.core.dtypes import DType
from ferrule.quant.ops.dequantize import Dequantize
from ferrule.quant.ops.operation import usual_rule
from ferrule.quant.triton import elements, launches, scales, tiles
from ferrule.quant.triton.constants import rule_constants, tile_for, tile_storage
from ferrule.quant.triton.elements import constant
from ferrule.sources.triton.implementation import TritonImplementation


@triton.jit
def _factor(
    stored: tl.tensor,
    tensor: tl.tensor,
    RULE: tl.constexpr,
    COMBINE: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> tl.tensor:
    if RULE.scale == "e8m0":
        factor = tl.where(stored == 255, float("nan"), scales.e8m0_value(stored.to(tl.int32)))
    elif RULE.scale == "e4m3":
        factor = elements.decode(stored, constant(RULE.e4m3), CAPABILITY)
        if COMBINE == "divisor":
            factor = tl.div_rn(factor, tl.load(tensor))
        else:
            factor *= tl.load(tensor)
            if COMBINE == "amax":
                factor *= RULE.tensor_reciprocal
    else:
        factor = stored
    return factor


@triton.jit(do_not_specialize=["across"])
def dequantize_tiles(
    data: tl.tensor,
    scale: tl.tensor,
    tensor: tl.tensor,
    y: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    STORAGE: tl.constexpr,
    COMBINE: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> None:
    """`scale` has the blocks' scales, and `tensor` the tensor's. Either may be None."""
    PACK: tl.constexpr = 8 // RULE.element.bits
    top, left = tiles.corner(across, TILE)
    if STORAGE.transposed:
        places, inside = tiles.transposed_places(top, left, m, n, TILE, PACK)
    else:
        places, inside = tiles.places(top, left, m, n, TILE, PACK)
    codes = tl.load(data + places, inside, 0)
    if PACK == 2:
        codes = tl.interleave(codes, codes >> 4)
    if STORAGE.transposed:
        codes = tiles.untranspose(codes, TILE)
    values = elements.decode(codes, constant(RULE.element), CAPABILITY)
    if scale is not None:
        row, column = tiles.part_cells(top, left, STORAGE)
        offsets, used, _ = tiles.scale_places(row, column, m, n, STORAGE)
        factor = _factor(tl.load(scale + offsets, used, 0), tensor, RULE, COMBINE, CAPABILITY)
        values = tl.reshape(tl.reshape(values, STORAGE.view) * factor, (TILE.rows, TILE.columns))
    elif tensor is not None:
        values *= tl.load(tensor)
    index, inside = tiles.places(top, left, m, n, TILE, 1)
    tl.store(y + index, values.to(y.dtype.element_ty), inside)


def implementation(operation: Dequantize, types: Mapping[str, DType]) -> TritonImplementation:
    format = operation.storage.format
    # Here only the stored scales count, however many rows shared an amax.
    storage = operation.storage._replace(block=operation.storage.cell)
    flat = not format.has_blocks and not storage.transposed
    tile = launches.FLAT if flat else tile_for([storage], heavy=storage.colwise)
    per_tensor = "tensor" if operation.tensor_scale else "scale"
    launch = launches.tiled(
        dequantize_tiles,
        tile,
        "m",
        "n",
        **launches.matrix("y", flat),
        scale="scale" if format.has_blocks else None,
        tensor=per_tensor if format.needs_amax else None,
        RULE=rule_constants(format, usual_rule(format)),
        STORAGE=tile_storage(storage, tile),
        COMBINE=tl.constexpr(operation.tensor_scale),
    )
    return TritonImplementation([launch])

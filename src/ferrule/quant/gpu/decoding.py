"""The Triton kernels that read quantized tensors."""

from __future__ import annotations

import triton
import triton.language as tl

from ferrule.quant.gpu import elements, scales, tiles
from ferrule.quant.gpu.elements import constant


@triton.jit
def _factor(
    stored: tl.tensor,
    tensor: tl.tensor,
    RULE: tl.constexpr,
    COMBINE: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> tl.tensor:
    if RULE.kind == "mx":
        factor = tl.where(stored == 255, float("nan"), scales.e8m0_value(stored.to(tl.int32)))
    elif RULE.kind == "nvfp4":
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
    SIDE: tl.constexpr,
    COMBINE: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> None:
    """`scale` has the blocks' scales, and `tensor` the tensor's. Either may be None."""
    PACK: tl.constexpr = 8 // RULE.element.bits
    top, left = tiles.corner(across, TILE)
    if SIDE.transposed:
        places, inside = tiles.transposed_places(top, left, m, n, TILE, PACK)
    else:
        places, inside = tiles.places(top, left, m, n, TILE, PACK)
    codes = tl.load(data + places, inside, 0)
    if PACK == 2:
        codes = tl.interleave(codes, codes >> 4)
    if SIDE.transposed:
        codes = tiles.untranspose(codes, TILE)
    values = elements.decode(codes, constant(RULE.element), CAPABILITY)
    if scale is not None:
        row, column = tiles.part_cells(top, left, SIDE)
        offsets, used, _ = tiles.scale_places(row, column, m, n, SIDE)
        factor = _factor(tl.load(scale + offsets, used, 0), tensor, RULE, COMBINE, CAPABILITY)
        values = tl.reshape(tl.reshape(values, SIDE.view) * factor, (TILE.rows, TILE.columns))
    elif tensor is not None:
        values *= tl.load(tensor)
    index, inside = tiles.places(top, left, m, n, TILE, 1)
    tl.store(y + index, values.to(y.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["m", "n", "across"])
def relayout_scales(
    scale: tl.tensor,
    result: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    TILE: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    row, column = tiles.cells(across, TILE)
    source, used, _ = tiles.scale_places(row, column, m, n, SOURCE)
    target, _, stored = tiles.scale_places(row, column, m, n, TARGET)
    tl.store(result + target, tl.load(scale + source, used, 0), stored)

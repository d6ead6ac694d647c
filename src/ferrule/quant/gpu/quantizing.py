"""The Triton kernels that quantize. `plans` chooses among them."""

from __future__ import annotations

import triton
import triton.language as tl

from ferrule.quant.gpu import elements, scales, tiles
from ferrule.quant.gpu.elements import as_bits, constant, larger


@triton.jit
def _raise_amax(amax: tl.tensor, values: tl.tensor) -> None:
    # Non-negative floats are ordered as their bits are.
    largest = as_bits(larger(tl.max(tl.abs(values)), 0.0))
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), largest, sem="relaxed")


@triton.jit
def tensor_amax(x: tl.tensor, amax: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """`amax` starts as zero."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    _raise_amax(amax, tl.load(x + index, index < size, 0.0).to(tl.float32))


@triton.jit
def _quantize_side(
    values: tl.tensor,
    random: tl.tensor,
    tensor: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    where: tl.tuple,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    SIDE: tl.constexpr,
    GATHERED: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> None:
    top, left, m, n = where
    if scale is None:
        if RULE.kind != "cast":
            values *= tensor
    else:
        parts = tl.reshape(values, SIDE.view)
        row, column = tiles.part_cells(top, left, SIDE)
        offsets, used, stored = tiles.scale_places(row, column, m, n, SIDE)
        if GATHERED:
            _, multiplier = scales.float_scale(tl.load(scale + offsets, used, 0.0), RULE)
        else:
            amax = tiles.part_amax(parts, SIDE)
            if RULE.kind == "blockwise":
                chosen, multiplier = scales.float_scale(amax, RULE)
                if SIDE.pad_rows * SIDE.pad_columns > 1:
                    chosen = tl.where(used, chosen, 0.0)
            else:  # Beyond the edge the tile is zero, and so is a zero block's code.
                chosen, multiplier = scales.byte_scale(parts, amax, tensor, RULE, SIDE, CAPABILITY)
            tl.store(scale + offsets, chosen, stored)
        values = tl.reshape(parts * multiplier, (TILE.rows, TILE.columns))
    if random is not None:
        values = elements.round_stochastically(values, random, constant(RULE.element))
    PACK: tl.constexpr = 8 // RULE.element.bits
    if SIDE.transposed:
        values = tiles.transpose(values, TILE)
        places, inside = tiles.transposed_places(top, left, m, n, TILE, PACK)
    else:
        places, inside = tiles.places(top, left, m, n, TILE, PACK)
    tl.store(data + places, elements.encode(values, constant(RULE.element), CAPABILITY), inside)


@triton.jit(do_not_specialize=["across"])
def quantize_tiles(
    x: tl.tensor,
    tensor: tl.tensor,
    seed: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    second_data: tl.tensor,
    second_scale: tl.tensor,
    tensor_scale: tl.tensor,
    amax: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    x_columns: tl.tensor,
    across: tl.tensor,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    SIDE: tl.constexpr,
    SECOND: tl.constexpr,
    GATHERED: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> None:
    """Reads a tile once, and writes the codes and scales of one side or two.

    `tensor` is the multiplier or NVFP4's amax. With GATHERED, `scale` holds each block's amax and
    is only read. `tensor_scale` and `amax`, which starts as zero, are outputs of delayed scaling.

    `x_columns` is `n` again. If the compiler knew, it would keep every offset of the loads in
    registers for the stores, and spill where an odd width allows no vectors.
    """
    top, left = tiles.corner(across, TILE)
    values = tiles.load(x, top, left, m, x_columns, TILE)
    common = 1.0 if tensor is None else tl.load(tensor)
    random = None if seed is None else elements.random_bits(seed, tiles.indices(top, left, n, TILE))
    where = (top, left, m, n)
    if amax is not None:
        _raise_amax(amax, values)
        if tl.program_id(0) == 0:
            tl.store(tensor_scale, scales.over(1.0, common))
    _quantize_side(
        values, random, common, data, scale, where, RULE, TILE, SIDE, GATHERED, CAPABILITY
    )
    if SECOND is not None:
        _quantize_side(
            values,
            random,
            common,
            second_data,
            second_scale,
            where,
            RULE,
            TILE,
            SECOND,
            False,
            CAPABILITY,
        )


@triton.jit
def quantize_rows(
    x: tl.tensor,
    seed: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    n: tl.tensor,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> None:
    """One scale for each row, and one program. The second reading comes from the cache."""
    row = tl.program_id(0).to(tl.int64)
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * n + columns, columns < n, 0.0, eviction_policy="evict_last")
        largest = larger(tl.abs(values.to(tl.float32)), largest)
    chosen, multiplier = scales.float_scale(tl.max(largest), RULE)
    tl.store(scale + row, chosen)
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        index = row * n + columns
        values = tl.load(x + index, columns < n, 0.0, eviction_policy="evict_first")
        scaled = values.to(tl.float32) * multiplier
        if seed is not None:
            random = elements.random_bits(seed, index)
            scaled = elements.round_stochastically(scaled, random, constant(RULE.element))
        tl.store(
            data + index, elements.encode(scaled, constant(RULE.element), CAPABILITY), columns < n
        )


@triton.jit(do_not_specialize=["across"])
def gather_amax(
    x: tl.tensor,
    scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    TILE: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """For blocks that no tile holds: collects their amax in `scale`, which starts as zero."""
    top, left = tiles.corner(across, TILE)
    values = tiles.load(x, top, left, m, n, TILE)
    amax = tiles.part_amax(tl.reshape(values, SIDE.view), SIDE)
    row, column = tiles.part_cells(top, left, SIDE)
    offsets, used, _ = tiles.scale_places(row, column, m, n, SIDE)
    tl.atomic_max(scale.to(tl.pointer_type(tl.int32)) + offsets, as_bits(amax), used, "relaxed")


@triton.jit(do_not_specialize=["m", "n", "across"])
def finish_scales(
    scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Turns each gathered amax into its scale. The tile counts cells."""
    row, column = tiles.cells(across, TILE)
    offsets, used, _ = tiles.scale_places(row, column, m, n, SIDE)
    chosen, _ = scales.float_scale(tl.load(scale + offsets, used, 0.0), RULE)
    tl.store(scale + offsets, chosen, used)

"""From values to codes and scales.

A program reads one tile and writes its codes and scales, padded or swizzled, for one direction or
both. So the input is read once, except for these float32 scales:

- Blocks of 1x128 take a reading for each direction with a seed, or if the width is no multiple of
  16, as one pass would not fit the registers.
- Whole rows, and blocks with a side that is no power of two or with over `MAX_TILE` values, take
  two readings for each direction.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from ferrule.core.dtypes import DType
from ferrule.quant.formats import WHOLE
from ferrule.quant.ops.quantize import Quantize, output_names
from ferrule.quant.storage import Storage
from ferrule.quant.triton import elements, hadamard, launches, scales, tiles
from ferrule.quant.triton.amax import raise_amax
from ferrule.quant.triton.constants import (
    Tile,
    is_crowded,
    rule_constants,
    tile_around,
    tile_for,
    tile_storage,
)
from ferrule.quant.triton.elements import as_bits, constant, larger
from ferrule.sources.triton.implementation import Launch, TritonImplementation


@triton.jit
def _quantize_direction(
    values: tl.tensor,
    random: tl.tensor,
    tensor: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    where: tl.tuple,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    STORAGE: tl.constexpr,
    GATHERED: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> None:
    top, left, m, n = where
    if scale is None:
        if RULE.scale != "none":
            values *= tensor
    else:
        parts = tl.reshape(values, STORAGE.view)
        row, column = tiles.part_cells(top, left, STORAGE)
        offsets, used, stored = tiles.scale_places(row, column, m, n, STORAGE)
        if GATHERED:
            _, multiplier = scales.float_scale(tl.load(scale + offsets, used, 0.0), RULE)
        else:
            amax = tiles.part_amax(parts, STORAGE)
            if RULE.scale == "float32":
                chosen, multiplier = scales.float_scale(amax, RULE)
                if STORAGE.pad_rows * STORAGE.pad_columns > 1:
                    chosen = tl.where(used, chosen, 0.0)
            else:  # Beyond the edge the tile is zero, and so is a zero block's code.
                chosen, multiplier = scales.byte_scale(
                    parts, amax, tensor, RULE, STORAGE, CAPABILITY
                )
            tl.store(scale + offsets, chosen, stored)
        values = tl.reshape(parts * multiplier, (TILE.rows, TILE.columns))
    if random is not None:
        values = elements.round_stochastically(values, random, constant(RULE.element))
    PACK: tl.constexpr = 8 // RULE.element.bits
    if STORAGE.transposed:
        values = tiles.transpose(values, TILE)
        places, inside = tiles.transposed_places(top, left, m, n, TILE, PACK)
    else:
        places, inside = tiles.places(top, left, m, n, TILE, PACK)
    tl.store(data + places, elements.encode(values, constant(RULE.element), CAPABILITY), inside)


@triton.jit(do_not_specialize=["across"])
def quantize_tiles(
    x: tl.tensor,
    tensor: tl.tensor,
    second_tensor: tl.tensor,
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
    STORAGE: tl.constexpr,
    SECOND: tl.constexpr,
    GATHERED: tl.constexpr,
    HADAMARD: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> None:
    """Reads a tile once, and writes the codes and scales of one direction or two.

    `tensor` is the multiplier or NVFP4's amax. With GATHERED, `scale` holds each block's amax and
    is only read. `tensor_scale` and `amax`, which starts as zero, are outputs of delayed scaling.
    With HADAMARD the last direction holds the transform, and `second_tensor` is NVFP4's amax for
    the second of two.

    `x_columns` is `n` again. If the compiler knew, it would keep every offset of the loads in
    registers for the stores, and spill where an odd width allows no vectors.
    """
    top, left = tiles.corner(across, TILE)
    values = tiles.load(x, top, left, m, x_columns, TILE)
    common = 1.0 if tensor is None else tl.load(tensor)
    random = None if seed is None else elements.random_bits(seed, tiles.indices(top, left, n, TILE))
    where = (top, left, m, n)
    if amax is not None:
        raise_amax(amax, values)
        if tl.program_id(0) == 0:
            tl.store(tensor_scale, scales.over(1.0, common))
    if HADAMARD and SECOND is None:
        values = hadamard.transform(values, TILE).to(x.dtype.element_ty).to(tl.float32)
    _quantize_direction(
        values, random, common, data, scale, where, RULE, TILE, STORAGE, GATHERED, CAPABILITY
    )
    if SECOND is not None:
        if HADAMARD:
            values = hadamard.transform(values, TILE).to(x.dtype.element_ty).to(tl.float32)
        if second_tensor is not None:
            common = tl.load(second_tensor)
        _quantize_direction(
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
    STORAGE: tl.constexpr,
) -> None:
    """For blocks that no tile holds: collects their amax in `scale`, which starts as zero."""
    top, left = tiles.corner(across, TILE)
    values = tiles.load(x, top, left, m, n, TILE)
    amax = tiles.part_amax(tl.reshape(values, STORAGE.view), STORAGE)
    row, column = tiles.part_cells(top, left, STORAGE)
    offsets, used, _ = tiles.scale_places(row, column, m, n, STORAGE)
    tl.atomic_max(scale.to(tl.pointer_type(tl.int32)) + offsets, as_bits(amax), used, "relaxed")


@triton.jit(do_not_specialize=["m", "n", "across"])
def finish_scales(
    scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    STORAGE: tl.constexpr,
) -> None:
    """Turns each gathered amax into its scale. The tile counts cells."""
    row, column = tiles.cells(across, TILE)
    offsets, used, _ = tiles.scale_places(row, column, m, n, STORAGE)
    chosen, _ = scales.float_scale(tl.load(scale + offsets, used, 0.0), RULE)
    tl.store(scale + offsets, chosen, used)


def _over_tiles(
    operation: Quantize, input_type: DType, chosen: Sequence[Storage], tile: Tile, gathered: bool
) -> Launch:
    format, is_delayed = operation.format, operation.rule.is_delayed
    tile = replace(tile, paired=format.is_packed and tile.depth == 1)
    rows, columns = "m", "n"
    values: dict[str, Any] = dict.fromkeys(("scale", "second_data", "second_scale", "SECOND"))
    for storage, prefix in zip(chosen, ("", "second_"), strict=False):
        values[f"{prefix}data"], scale = output_names(storage)
        values["SECOND" if prefix else "STORAGE"] = seen = tile_storage(storage, tile)
        if format.has_blocks:
            values[f"{prefix}scale"] = scale
        if format.has_blocks and not gathered:  # The grid also covers the scales' padding.
            down, across = launches.cell_counts(seen)
            rows = f"max({rows}, {down} * {seen.cell_rows})"
            columns = f"max({columns}, {across} * {seen.cell_columns})"
    per_tensor = "amax" if format.has_tensor_scale else "multiplier"
    has_two_maxima = operation.hadamard and format.has_tensor_scale and len(chosen) == 2
    return launches.tiled(
        quantize_tiles,
        tile,
        rows,
        columns,
        **values,
        **launches.matrix("x", tile.rows == 1),
        tensor=per_tensor if format.needs_amax else None,
        second_tensor="colwise_amax" if has_two_maxima else None,
        x_columns="n",
        seed="seed" if operation.stochastic else None,
        tensor_scale="scale" if is_delayed else None,
        amax="amax" if is_delayed else None,
        RULE=rule_constants(format, operation.rule, input_type),
        GATHERED=gathered,
        HADAMARD=operation.hadamard,
    )


def implementation(operation: Quantize, types: Mapping[str, DType]) -> TritonImplementation:
    storages = operation.storages
    heavy = operation.stochastic or operation.hadamard or operation.rule.name == "search"
    rule = rule_constants(operation.format, operation.rule, types["T"])

    def over_tiles(chosen: Sequence[Storage], tile: Tile, gathered: bool = False) -> Launch:
        return _over_tiles(operation, types["T"], chosen, tile, gathered)

    if not operation.format.has_blocks:
        tile = tile_for(storages, heavy=heavy) if storages[-1].colwise else launches.FLAT
        zero = ["amax"] if operation.rule.is_delayed else []
        return TritonImplementation([over_tiles(storages, tile)], zero)
    together = tile_around(storages, heavy=heavy)
    if together and not is_crowded(together, storages):
        return TritonImplementation([over_tiles(storages, together)])
    assert not operation.hadamard, "the blocks of MX and NVFP4 fit in one tile"

    steps, zero = [], []
    for storage in storages:
        data, scale = output_names(storage)
        if fitting := tile_around([storage], heavy=heavy):
            steps.append(over_tiles([storage], fitting))
        elif storage.block == (1, WHOLE):
            seed = "seed" if operation.stochastic else None
            given: dict[str, Any] = {"seed": seed, "data": data, "scale": scale, "RULE": rule}
            steps.append(launches.launch(quantize_rows, "x.rows", 8, BLOCK=4096, **given))
        else:
            # Three steps, with the scales' own memory as the workspace.
            tile = tile_for([storage], heavy=True)
            seen = tile_storage(storage, tile)
            given = {"scale": scale, "m": "x.rows", "STORAGE": seen}
            zero.append(scale)
            steps += [
                launches.tiled(gather_amax, tile, "m", "n", **given),
                over_tiles([storage], tile, gathered=True),
                launches.over_cells(finish_scales, seen, RULE=rule, **given),
            ]
    if together and not heavy:
        # One pass fits the registers only where loads are vectors.
        steps = [replace(step, only_if_aligned=("n", False)) for step in steps]
        steps.append(replace(over_tiles(storages, together), only_if_aligned=("n", True)))
    return TritonImplementation(steps, zero)

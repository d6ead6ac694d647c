"""Which Triton kernels each variant launches, with which grid."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import triton.language as tl

from ferrule.core.dtypes import DType, dtype
from ferrule.kernels.triton import Launch, TritonImplementation
from ferrule.kernels.triton_binding import CAPABILITY
from ferrule.quant import variants
from ferrule.quant.gpu import decoding, quantizing, state
from ferrule.quant.gpu.settings import (
    Storage,
    Tile,
    float_bits,
    is_crowded,
    rule_of,
    storage_of,
    tile_around,
    tile_for,
)
from ferrule.quant.scheme import WHOLE, Side

# Without blocks or a transpose, a tensor is one long row.
_FLAT = Tile(1, 4096)
_CELLS = Tile(32, 32)
_AMAX_BLOCK = 16384


def plan(variant: variants.Variant, types: Mapping[str, DType]) -> TritonImplementation:
    match variant:
        case variants.Amax():
            grid = f"cdiv(x.size, {_AMAX_BLOCK})"
            launch = _launch(quantizing.tensor_amax, grid, 8, size="x.size", BLOCK=_AMAX_BLOCK)
            return TritonImplementation([launch], zero=["amax"])
        case variants.Quantize():
            return _quantize(variant, types["T"])
        case variants.TensorScale(scheme):
            launch = _launch(state.tensor_scale, "1", 1, RULE=rule_of(scheme))
        case variants.Dequantize():
            launch = _dequantize(variant)
        case variants.Relayout():
            source, target = storage_of(variant.source, _CELLS), storage_of(variant.target, _CELLS)
            launch = _over_cells(decoding.relayout_scales, target, SOURCE=source, TARGET=target)
        case variants.DelayedUpdate():
            launch = _update(variant)
        case _:
            raise TypeError(f"{variant} has no GPU kernel")
    return TritonImplementation([launch])


def _launch(function: Any, grid: str, warps: int, **values: Any) -> Launch:
    # Indices wrap on purpose, and subnormals are never flushed.
    options = {"num_warps": warps, "sanitize_overflow": False, "enable_reflect_ftz": False}
    return Launch(function, [grid], {**values, "CAPABILITY": CAPABILITY}, options, raw_bytes=True)


def _tiled(function: Any, tile: Tile, rows: str, columns: str, **values: Any) -> Launch:
    """Covers `rows` by `columns`, with at least one program, for what an empty tensor writes."""
    across = f"max(cdiv({columns}, {tile.columns}), 1)"
    grid = f"max(cdiv({rows}, {tile.rows}), 1) * across"
    return _launch(function, grid, tile.warps, across=across, TILE=tile, **values)


def _cell_counts(side: Storage) -> list[str]:
    """The rows and columns of the grid of scales, with padding."""
    axes = ("m", side.cell_rows, side.pad_rows), ("n", side.cell_columns, side.pad_columns)
    return [
        "1" if cell == WHOLE else f"align(cdiv({axis}, {cell}), {pad})" for axis, cell, pad in axes
    ]


def _over_cells(function: Any, side: Storage, **values: Any) -> Launch:
    rows, columns = _cell_counts(side)
    return _tiled(function, _CELLS, rows, columns, **values)


def _matrix(array: str, flat: bool) -> dict[str, Any]:
    return {"m": 1, "n": f"{array}.size"} if flat else {"m": f"{array}.rows"}


def _names(side: Side) -> tuple[str, str]:
    prefix = "colwise_" * side.colwise
    return f"{prefix}data", f"{prefix}scale"


def _quantize(variant: variants.Quantize, wide: DType) -> TritonImplementation:
    scheme, sides = variant.scheme, variant.sides
    heavy = variant.stochastic or scheme.rule == "search"
    rule, seed = rule_of(scheme, wide), "seed" if variant.stochastic else None
    delayed = scheme.kind == "delayed"

    def tiles(chosen: Sequence[Side], tile: Tile, gathered: bool = False) -> Launch:
        tile = replace(tile, paired=rule.element.bits == 4 and tile.depth == 1)
        stored = [storage_of(side, tile) for side in chosen]
        rows, columns = "m", "n"
        values: dict[str, Any] = dict.fromkeys(("scale", "second_data", "second_scale", "SECOND"))
        for side, storage, prefix in zip(chosen, stored, ("", "second_"), strict=False):
            values[f"{prefix}data"], scale = _names(side)
            values["SECOND" if prefix else "SIDE"] = storage
            if scheme.has_blocks:
                values[f"{prefix}scale"] = scale
            if scheme.has_blocks and not gathered:  # The grid also covers the scales' padding.
                down, across = _cell_counts(storage)
                rows = f"max({rows}, {down} * {storage.cell_rows})"
                columns = f"max({columns}, {across} * {storage.cell_columns})"
        tensor = {"current": "multiplier", "delayed": "multiplier", "nvfp4": "amax"}
        return _tiled(
            quantizing.quantize_tiles,
            tile,
            rows,
            columns,
            **values,
            **_matrix("x", tile.rows == 1),
            tensor=tensor.get(scheme.kind),
            x_columns="n",
            seed=seed,
            tensor_scale="scale" if delayed else None,
            amax="amax" if delayed else None,
            RULE=rule,
            GATHERED=gathered,
        )

    if not scheme.has_blocks:
        tile = _FLAT if variant.layout == "rowwise" else tile_for(sides, heavy=heavy)
        return TritonImplementation([tiles(sides, tile)], zero=["amax"] * delayed)
    together = tile_around(sides, heavy=heavy)
    if together and not is_crowded(together, sides):
        return TritonImplementation([tiles(sides, together)])

    launches, zero = [], []
    for side in sides:
        data, scale = _names(side)
        if fitting := tile_around([side], heavy=heavy):
            launches.append(tiles([side], fitting))
        elif side.block == (1, WHOLE):
            given: dict[str, Any] = {"seed": seed, "data": data, "scale": scale, "RULE": rule}
            launches.append(_launch(quantizing.quantize_rows, "x.rows", 8, BLOCK=4096, **given))
        else:
            # Three steps, with the scales' own memory as the workspace.
            tile = tile_for([side], heavy=True)
            storage = storage_of(side, tile)
            given = {"scale": scale, "m": "x.rows", "SIDE": storage}
            zero.append(scale)
            launches += [
                _tiled(quantizing.gather_amax, tile, "m", "n", **given),
                tiles([side], tile, gathered=True),
                _over_cells(quantizing.finish_scales, storage, RULE=rule, **given),
            ]
    if together and not heavy:
        # One pass fits the registers only where loads are vectors.
        launches = [replace(launch, only_if_aligned=("n", False)) for launch in launches]
        launches.append(replace(tiles(sides, together), only_if_aligned=("n", True)))
    return TritonImplementation(launches, zero)


def _dequantize(variant: variants.Dequantize) -> Launch:
    scheme = variant.scheme
    # Here only the stored scales count, however many rows shared an amax.
    side = variant.side._replace(block=variant.side.cell)
    flat = not scheme.has_blocks and not side.transposed
    tile = _FLAT if flat else tile_for([side], heavy=side.colwise)
    per_tensor = "tensor" if variant.tensor_scale else "scale"
    return _tiled(
        decoding.dequantize_tiles,
        tile,
        "m",
        "n",
        **_matrix("y", flat),
        scale="scale" if scheme.has_blocks else None,
        tensor=per_tensor if scheme.kind in ("current", "delayed", "nvfp4") else None,
        RULE=rule_of(scheme),
        SIDE=storage_of(side, tile),
        COMBINE=tl.constexpr(variant.tensor_scale),
    )


def _update(variant: variants.DelayedUpdate) -> Launch:
    return _launch(
        state.update_delayed,
        "amax.size",
        4,
        TARGET_BITS=float_bits(math.ldexp(dtype(variant.element).max, -variant.margin)),
        WHOLE_HISTORY=variant.algo == "max",
        HOLD_ON_ZERO=variant.hold_on_zero,
        BLOCK=1024,
    )

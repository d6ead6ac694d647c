"""The grids that the operations' kernels are launched on."""

from __future__ import annotations

from typing import Any

from ferrule.quant.formats import WHOLE
from ferrule.quant.triton.constants import Tile, TileStorage
from ferrule.sources.triton.binding import CAPABILITY
from ferrule.sources.triton.implementation import Launch

# Without blocks or a transpose, a tensor is one long row.
FLAT = Tile(1, 4096)
CELLS = Tile(32, 32)


def launch(function: Any, grid: str, warps: int, **values: Any) -> Launch:
    # Indices wrap on purpose, and subnormals are never flushed.
    options = {"num_warps": warps, "sanitize_overflow": False, "enable_reflect_ftz": False}
    return Launch(function, [grid], {**values, "CAPABILITY": CAPABILITY}, options, raw_bytes=True)


def tiled(function: Any, tile: Tile, rows: str, columns: str, **values: Any) -> Launch:
    """Covers `rows` by `columns`, with at least one program, for what an empty tensor writes."""
    across = f"max(cdiv({columns}, {tile.columns}), 1)"
    grid = f"max(cdiv({rows}, {tile.rows}), 1) * across"
    return launch(function, grid, tile.warps, across=across, TILE=tile, **values)


def cell_counts(storage: TileStorage) -> list[str]:
    """The rows and columns of the grid of scales, with padding."""
    axes = (
        ("m", storage.cell_rows, storage.pad_rows),
        ("n", storage.cell_columns, storage.pad_columns),
    )
    return [
        "1" if cell == WHOLE else f"align(cdiv({axis}, {cell}), {pad})" for axis, cell, pad in axes
    ]


def over_cells(function: Any, storage: TileStorage, **values: Any) -> Launch:
    rows, columns = cell_counts(storage)
    return tiled(function, CELLS, rows, columns, **values)


def matrix(array: str, flat: bool) -> dict[str, Any]:
    return {"m": 1, "n": f"{array}.size"} if flat else {"m": f"{array}.rows"}

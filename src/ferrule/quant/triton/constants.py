"""The kernels' compile-time constants. Triton reads their fields and keys its cache on them.

The sizes of tiles were chosen by reading the generated code, and have not been tuned on a GPU.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.core.dtypes import DType
from ferrule.quant.formats import E4M3, E8M0, FLOAT32, WHOLE, Format, Rule
from ferrule.quant.storage import Storage

#: The most elements that one program keeps in registers.
MAX_TILE = 128 * 128
#: Neighbours along a row that one thread loads at once: 16 bytes of bfloat16.
VECTOR = 8
_SCALE_NAMES = {None: "none", FLOAT32: "float32", E8M0: "e8m0", E4M3: "e4m3"}


def float_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


@dataclass(frozen=True)
class ElementConstants:
    """An element format."""

    #: As PTX names it: "e4m3".
    name: str
    bits: int
    mantissa_bits: int
    bias: int
    max: float
    max_bits: int
    emax: int
    #: The first compute capability that converts to it.
    hardware: int


def element_constants(d: DType) -> ElementConstants:
    ptx = f"e{d.exponent_bits}m{d.mantissa_bits}"
    hardware = 89 if d.bits == 8 else 100
    return ElementConstants(
        ptx, d.bits, d.mantissa_bits, d.bias, d.max, float_bits(d.max), d.emax, hardware
    )


@dataclass(frozen=True)
class RuleConstants:
    """How an amax becomes a scale and a multiplier."""

    #: The type of the scales: "none", "float32", "e8m0" or "e4m3".
    scale: str
    rule: str
    element: ElementConstants
    #: The format of NVFP4's block scales.
    e4m3: ElementConstants
    pow2: bool
    epsilon_bits: int
    scale_dtype: str
    #: The multiplier where MAX / amax overflows, and its exponent field.
    limit: float
    limit_exponent: int
    #: 1 / MAX and 1 / (MAX * 448), rounded to float32.
    reciprocal: float
    tensor_reciprocal: float
    #: Added to an amax's bits, it carries into the exponent where the MX rule rounds up.
    carry: int


def rule_constants(format: Format, rule: Rule, input_type: DType = FLOAT32) -> RuleConstants:
    element, e4m3 = element_constants(format.element), element_constants(E4M3)
    # A significand halfway between MAX's and 2 would round up. E4M3 lacks the last value below 2.
    threshold = 1.75 if element == e4m3 else 2 - 2.0 ** -(element.mantissa_bits + 1)
    limit = (input_type if format.has_blocks and format.scale is FLOAT32 else FLOAT32).max
    return RuleConstants(
        scale=_SCALE_NAMES[format.scale],
        rule=rule.name,
        element=element,
        e4m3=e4m3,
        pow2=rule.pow2,
        epsilon_bits=float_bits(rule.epsilon),
        scale_dtype=rule.scale_dtype.name,
        limit=limit,
        limit_exponent=float_bits(limit) >> 23,
        reciprocal=float(np.float32(1 / element.max)),
        tensor_reciprocal=float(np.float32(1 / (element.max * e4m3.max))),
        carry=float_bits(2.0) - float_bits(threshold) if rule.name == "threshold" else 0,
    )


@dataclass(frozen=True)
class Tile:
    """The rows and columns of one program.

    Triton deals a tile's rows out to threads in turn. The kernels undo that: position
    `d * (rows // depth) + t` holds row `t * depth + d`, so that a thread has `depth` neighbouring
    rows. Most of a column's maximum, and the packing of transposed codes, then stay in registers.
    """

    rows: int
    columns: int
    depth: int = 1
    warps: int = 4
    #: Whether a thread loads two neighbouring vectors, and so holds a whole NVFP4 block.
    paired: bool = False


@dataclass(frozen=True)
class TileStorage:
    """A `Storage`, with rows and columns as in the input, seen from a tile."""

    transposed: bool
    cell_rows: int
    cell_columns: int
    pad_rows: int
    pad_columns: int
    scale_transposed: bool
    swizzled: bool
    #: The part of a block that a tile handles at once: all of it where that is a power of two and
    #: fits, else the largest power of two that divides both.
    part_rows: int
    part_columns: int
    #: The tile with a part's axes apart. Axes 2 and 4 lie inside a part, and 0 does unless the part
    #: is one row high.
    view: tuple[int, int, int, int, int]


def tile_storage(storage: Storage, tile: Tile) -> TileStorage:
    rows, columns = map(math.gcd, storage.block, (tile.rows, tile.columns))
    group = max(rows // tile.depth, 1)
    view = (tile.depth, tile.rows // tile.depth // group, group, tile.columns // columns, columns)
    padding = storage.padding[::-1] if storage.scale_transposed else storage.padding
    return TileStorage(
        storage.transposed,
        *storage.cell,
        *padding,
        storage.scale_transposed,
        storage.swizzled,
        rows,
        columns,
        view,
    )


def _is_tall(storages: Sequence[Storage]) -> bool:
    return any(storage.transposed or storage.block[0] != 1 for storage in storages)


def _tile(storages: Sequence[Storage], rows: int, columns: int, heavy: bool) -> Tile:
    warps = 4 if rows * columns <= MAX_TILE // (4 if heavy else 2) else 8
    depth = min(rows * columns // (32 * warps * VECTOR), rows) if _is_tall(storages) else 1
    heights = (math.gcd(storage.block[0], rows) for storage in storages)
    return Tile(rows, columns, min([depth, *(height for height in heights if height > 1)]), warps)


def tile_for(storages: Sequence[Storage], *, heavy: bool) -> Tile:
    """The usual tile. `heavy` arithmetic takes more registers, and so gets fewer elements."""
    # Whole cache lines come in, and at least whole 32-byte sectors go out, in both directions.
    rows, columns = (128, 64) if _is_tall(storages) else (32, 128)
    return _tile(storages, rows // 2 if heavy else rows, columns, heavy)


def tile_around(storages: Sequence[Storage], *, heavy: bool) -> Tile | None:
    """A tile made of whole blocks of each storage, if there is one."""
    extents = [extent for storage in storages for extent in storage.block]
    if any(extent == WHOLE or extent & (extent - 1) for extent in extents):
        return None
    usual = tile_for(storages, heavy=heavy)
    columns = max(usual.columns, *extents[1::2])
    rows = usual.rows if _is_tall(storages) else usual.rows * usual.columns // columns
    rows = max(rows, *extents[0::2])
    return _tile(storages, rows, columns, heavy) if rows * columns <= MAX_TILE else None


def is_crowded(tile: Tile, storages: Sequence[Storage]) -> bool:
    """Whether the largest tile holds two sets of blocks, which leaves few registers to spare."""
    return tile.rows * tile.columns == MAX_TILE and len({storage.block for storage in storages}) > 1

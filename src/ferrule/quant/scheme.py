"""What a kernel needs to know about a recipe, and how each direction of it is stored.

These are tuples of plain values, so that a compiler can hold them as constants.
"""

from __future__ import annotations

from typing import NamedTuple

E4M3 = "float8_e4m3fn"
E5M2 = "float8_e5m2"
E2M3 = "float6_e2m3fn"
E3M2 = "float6_e3m2fn"
E2M1 = "float4_e2m1fn"
E8M0 = "float8_e8m0fnu"
WIDE = ("float32", "bfloat16", "float16")

#: As the extent of a block: the whole axis.
WHOLE = 0
#: Swizzled scales come in tiles of this many lines by this many blocks.
SWIZZLE_TILE = (128, 4)


class Scheme(NamedTuple):
    """The arithmetic of a recipe."""

    #: "cast", "current", "delayed", "mx", "blockwise" or "nvfp4".
    kind: str
    #: The dtype name of the codes.
    element: str
    #: The rowwise block, in rows and columns.
    block: tuple[int, int] = (WHOLE, WHOLE)
    #: MX: "up", "floor", "threshold" or "search". NVFP4: "amax" or "search".
    rule: str = ""
    #: Current and Blockwise. `epsilon` is exactly a float32.
    pow2: bool = False
    epsilon: float = 0.0
    #: Current and Blockwise: the float32 scale is rounded up to a value of this type.
    scale_dtype: str = "float32"

    @property
    def has_blocks(self) -> bool:
        return self.kind in ("mx", "blockwise", "nvfp4")

    @property
    def has_byte_scales(self) -> bool:
        """Such scales may be swizzled, and their blocks must divide the axis."""
        return self.kind in ("mx", "nvfp4")

    @property
    def stored_scale(self) -> str:
        """The dtype name of the scale array."""
        return {"mx": E8M0, "nvfp4": E4M3}.get(self.kind, "float32")


class Side(NamedTuple):
    """The storage of one direction. Rows and columns are those of the (m, n) input."""

    colwise: bool
    #: Whether the data is stored (n, m). FP4 is packed along the last stored axis.
    transposed: bool
    #: The rows and columns that share an amax.
    block: tuple[int, int]
    #: The rows and columns per stored scale. It is `block`, except that 16x16 NVFP4 stores each
    #: scale 16 times. The grid of scales is (cdiv(m, cell[0]), cdiv(n, cell[1])).
    cell: tuple[int, int]
    #: Whether that grid is stored transposed. Swizzling starts from the grid as stored.
    scale_transposed: bool
    #: Each stored axis of the scales is filled with zero bytes up to a multiple of this.
    padding: tuple[int, int]
    #: Whether stored entry (r, c) of C padded columns lies in a flat array at
    #: 512 * (r // 128 * (C // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4.
    swizzled: bool


def side_of(scheme: Scheme, colwise: bool, scale_layout: str) -> Side:
    """Transformer Engine's storage. MXFP4 follows its NVFP4, and MXFP6 its MXFP8."""
    rows, columns = scheme.block
    cell = (1, columns) if scheme.kind == "nvfp4" else (rows, columns)
    swizzled = scale_layout == "swizzled"
    transposed = colwise and (scheme.kind != "mx" or scheme.element == E2M1)
    scale_transposed = transposed or (colwise and swizzled)
    padding = (1, 1)
    if scheme.kind == "blockwise" and columns != WHOLE:
        scale_transposed = colwise != (rows == 1)
        if scale_layout == "padded":
            padding = (1, 4)
    elif scheme.has_byte_scales and scale_layout != "compact":
        padding = SWIZZLE_TILE if scale_transposed == colwise else SWIZZLE_TILE[::-1]
    if colwise:
        rows, columns, cell = columns, rows, (cell[1], cell[0])
    return Side(colwise, transposed, (rows, columns), cell, scale_transposed, padding, swizzled)

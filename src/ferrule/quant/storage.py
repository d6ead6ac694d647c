"""How the codes and scales of one direction lie in memory, as in Transformer Engine.

Sizes may be symbolic. `axis` is `flatten_axis` counted from the end: the axes before it make the
rows of a matrix, and the others its columns.
"""

from __future__ import annotations

import enum
from typing import Any, Final, Literal, NamedTuple, TypeAlias

from ferrule.core.dtypes import lanes
from ferrule.core.errors import Error, ShapeError, either
from ferrule.core.saving import saved_in
from ferrule.core.tracing import constant
from ferrule.quant.formats import E8M0, FLOAT32, WHOLE, Block, Format
from ferrule.quant.options import choose, is_integer, raise_in_trace
from ferrule.signature.binding import Shape
from ferrule.signature.syntax import MAX_RANK

#: Swizzled scales come in tiles of this many lines by this many blocks.
SWIZZLE_TILE: Final = (128, 4)


@saved_in("ferrule")
class Layout(enum.IntEnum):
    """The direction of the blocks, numbered as in Transformer Engine."""

    ROWWISE = 0
    COLWISE = 1
    BOTH = 2


Direction: TypeAlias = Literal["rowwise", "colwise", 0, 1, Layout.ROWWISE, Layout.COLWISE]
BothDirections: TypeAlias = Literal["both", 2, Layout.BOTH]
ScaleLayout: TypeAlias = Literal["compact", "padded", "swizzled"]


class Storage(NamedTuple):
    """Rows and columns are those of the (m, n) input. `storage_of` derives the fields."""

    format: Format
    colwise: bool
    scale_layout: ScaleLayout
    #: Whether the data is stored (n, m). FP4 is packed along the last stored axis.
    transposed: bool
    #: The rows and columns that share an amax.
    block: Block
    #: The rows and columns per stored scale. It is `block`, except that 16x16 NVFP4 stores each
    #: scale 16 times. The grid of scales is (cdiv(m, cell[0]), cdiv(n, cell[1])).
    cell: Block
    #: Whether that grid is stored transposed. Swizzling starts from the grid as stored.
    scale_transposed: bool
    #: Each stored axis of the scales is filled with zero bytes up to a multiple of this.
    padding: tuple[int, int]

    @property
    def layout(self) -> Literal["rowwise", "colwise"]:
        return "colwise" if self.colwise else "rowwise"

    @property
    def swizzled(self) -> bool:
        """Whether stored entry (r, c) of C padded columns lies in a flat array.

        Its index is 512 * (r // 128 * (C // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32)
        + c % 4.
        """
        return self.scale_layout == "swizzled"

    @property
    def is_padded(self) -> bool:
        return self.padding != (1, 1)

    @property
    def has_independent_rows(self) -> bool:
        """Whether each row's codes and scales lie by themselves, so that rows are a batch."""
        if self.colwise:
            return False
        is_plain = not self.is_padded and not self.scale_transposed
        return not self.format.has_blocks or (is_plain and self.block[0] == 1)

    @property
    def has_scale_matrix(self) -> bool:
        """Whether the scales are a matrix for an input of any rank, as blocks may be partial."""
        return self.format.scale is FLOAT32 and self.format.block[1] != WHOLE

    def multiples(self, axis: int) -> list[tuple[int, int]]:
        """Axes of the input, each with a number that must divide it."""
        if self.format.has_byte_scales:
            pairs = [(axis - 1, self.block[0]), (-1, self.block[1])]
        else:
            pairs = [(axis - 1 if self.transposed else -1, lanes(self.format.element))]
        return [pair for pair in pairs if pair[1] > 1]

    def check_blocks(self, what: str, label: str, shape: Shape, axis: int) -> None:
        for index, multiple in self.multiples(axis):
            if shape[index] is not None and shape[index] % multiple != 0:
                shape = constant(tuple(shape))
                unit = "has blocks of" if self.format.has_byte_scales else "fills each byte with"
                raise_in_trace(
                    ShapeError,
                    f"{what} has the shape {shape}, but {self.layout} {label} {unit} {multiple} "
                    f"values along axis {len(shape) + index}, and {shape[index]} is not a multiple "
                    f"of {multiple}",
                )

    def data_shape(self, shape: Shape, axis: int) -> Shape:
        return (*shape[axis:], *shape[:axis]) if self.transposed else shape

    def input_shape(self, stored: Shape, axis: int) -> Shape:
        """Undoes `data_shape`."""
        return (*stored[-axis:], *stored[:-axis]) if self.transposed else stored

    def matrix_scale_shape(self, shape: Shape, axis: int) -> Shape:
        """The block scales as a kernel on matrices sees them."""
        first, second = self._scale_axes(as_matrix(shape, axis), -1)
        rows = (first[0] + self.padding[0] - 1) // self.padding[0] * self.padding[0]
        columns = (second[0] + self.padding[1] - 1) // self.padding[1] * self.padding[1]
        return (rows * columns,) if self.swizzled else (rows, columns)

    def scale_shape(self, shape: Shape, axis: int) -> Shape:
        """Scales keep the input's rank, unless they are swizzled or their blocks may be partial."""
        if not self.format.has_blocks:
            return (0,) if self.format.scale is None else (1,)
        flat = self.matrix_scale_shape(shape, axis)
        if self.swizzled or self.has_scale_matrix:
            return flat
        first, second = self._scale_axes(shape, axis)
        if not self.is_padded:
            return (*first, *second)
        return (*_pad_first_axis(flat[0], first, shape), *_pad_first_axis(flat[1], second, shape))

    def _scale_axes(self, shape: Shape, axis: int) -> tuple[Shape, Shape]:
        rows = in_blocks(shape[:axis], self.cell[0])
        columns = in_blocks(shape[axis:], self.cell[1])
        return (columns, rows) if self.scale_transposed else (rows, columns)


def storage_of(format: Format, colwise: bool, scale_layout: ScaleLayout = "compact") -> Storage:
    """MXFP4 follows Transformer Engine's NVFP4, and MXFP6 its MXFP8."""
    block = format.block
    cell = (1, block[1]) if format.has_byte_scales else block
    transposed = colwise and (format.scale is not E8M0 or format.is_packed)
    scale_transposed = transposed or (colwise and scale_layout == "swizzled")
    padding = (1, 1)
    if format.has_byte_scales:
        if scale_layout != "compact":
            padding = SWIZZLE_TILE if scale_transposed == colwise else SWIZZLE_TILE[::-1]
    elif block[1] != WHOLE:
        scale_transposed = colwise == format.has_2d_blocks
        if scale_layout == "padded":
            padding = (1, 4)
    if colwise:
        block, cell = block[::-1], cell[::-1]
    return Storage(
        format, colwise, scale_layout, transposed, block, cell, scale_transposed, padding
    )


def checked_storage(
    caller: str, format: Format, label: str, layout: object, scale_layout: object, rank: int
) -> Storage:
    """The storage that a caller's options mean, for an input of `rank` axes."""
    layout = choose(f"{caller}: layout", layout_name(caller, layout), ("rowwise", "colwise"))
    choices: list[ScaleLayout] = ["compact", "padded"]
    if format.has_byte_scales:
        choices.append("swizzled")
    chosen = choose(f"{caller}: scale_layout for {label}", scale_layout, choices)
    least = 2 if layout == "colwise" or (format.has_byte_scales and format.has_2d_blocks) else 1
    if not least <= rank <= MAX_RANK:
        raise ShapeError(f"{caller}: {layout} {label} takes {least} to {MAX_RANK} axes, not {rank}")
    return storage_of(format, layout == "colwise", chosen)


def layout_name(caller: str, layout: object) -> str:
    names = [known.name.lower() for known in Layout]
    if is_integer(layout) and 0 <= layout < len(names):
        return names[layout]
    if not isinstance(layout, str) or layout not in names:
        raise Error(
            f"{caller}: layout is expected to be 'rowwise' (0), 'colwise' (1) or 'both' (2), "
            f"but got {layout!r}"
        )
    return layout


def axis_from_end(caller: str, flatten_axis: object, rank: int) -> int:
    valid = [*range(1, rank), *range(1 - rank, 0)] or [-1]
    if not is_integer(flatten_axis) or flatten_axis not in valid:
        raise ShapeError(
            f"{caller}: flatten_axis is expected to be {either(valid)} for rank {rank}, "
            f"but got {flatten_axis!r}"
        )
    return int(flatten_axis - rank if flatten_axis > 0 else flatten_axis)


def product(sizes: Shape) -> Any:
    result = 1
    for size in sizes:
        if size is None:
            raise ShapeError(f"axes of unknown size, {sizes}, cannot be flattened; pass a matrix")
        result = result * size
    return result


def as_matrix(shape: Shape, axis: int) -> Shape:
    return product(shape[:axis]), product(shape[axis:])


def in_blocks(sizes: Shape, extent: int) -> Shape:
    """The axes of the rows or of the columns, counted in blocks. Blocks across axes merge them."""
    if extent == 1:
        return sizes
    if extent == WHOLE:
        return (1,) * len(sizes)
    if len(sizes) > 1 and sizes[-1] % extent == 0:
        return (*sizes[:-1], sizes[-1] // extent)
    return ((product(sizes) + extent - 1) // extent,)


def _pad_first_axis(padded: Any, axes: Shape, shape: Shape) -> Shape:
    """Lengthens the first of `axes`, so that together they have `padded` entries."""
    others = product(axes[1:])
    if others == 0:
        return axes
    if padded % others != 0:
        padded, axes, shape, others = constant((padded, axes, shape, others))
        raise_in_trace(
            ShapeError,
            f"padded scales cannot keep the rank of the shape {shape}: the axes {axes} are padded "
            f"to {padded} entries, which {others} does not divide; reshape to a matrix, or use "
            "scale_layout='compact' or 'swizzled'",
        )
    return (padded // others, *axes[1:])

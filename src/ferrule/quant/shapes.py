"""The shapes of codes and scales for inputs of any rank. Sizes may be symbolic.

`axis` is `flatten_axis` counted from the end: the axes before it make the rows of a matrix, and
the others its columns.
"""

from __future__ import annotations

from typing import Any

from ferrule.core.errors import ShapeError
from ferrule.quant.scheme import WHOLE, Scheme, Side
from ferrule.quant.static import constant, refuse

Shape = tuple[Any, ...]


def product(sizes: Shape) -> Any:
    result = 1
    for size in sizes:
        if size is None:
            refuse(ShapeError, f"axes of unknown size, {sizes}, cannot be flattened; pass a matrix")
        result = result * size
    return result


def matrix(shape: Shape, axis: int) -> Shape:
    return product(shape[:axis]), product(shape[axis:])


def data_shape(side: Side, shape: Shape, axis: int) -> Shape:
    return (*shape[axis:], *shape[:axis]) if side.transposed else shape


def input_shape(side: Side, stored: Shape, axis: int) -> Shape:
    """Undoes `data_shape`."""
    return (*stored[-axis:], *stored[:-axis]) if side.transposed else stored


def cells(sizes: Shape, extent: int) -> Shape:
    """One group of axes, counted in blocks. Blocks that straddle its axes merge them."""
    if extent == 1:
        return sizes
    if extent == WHOLE:
        return (1,) * len(sizes)
    if len(sizes) > 1 and sizes[-1] % extent == 0:
        return (*sizes[:-1], sizes[-1] // extent)
    return ((product(sizes) + extent - 1) // extent,)


def _groups(side: Side, shape: Shape, axis: int) -> tuple[Shape, Shape]:
    rows, columns = cells(shape[:axis], side.cell[0]), cells(shape[axis:], side.cell[1])
    return (columns, rows) if side.scale_transposed else (rows, columns)


def matrix_scale_shape(side: Side, shape: Shape, axis: int) -> Shape:
    """The block scales as a kernel sees them."""
    first, second = _groups(side, matrix(shape, axis), -1)
    rows = (first[0] + side.padding[0] - 1) // side.padding[0] * side.padding[0]
    columns = (second[0] + side.padding[1] - 1) // side.padding[1] * side.padding[1]
    return (rows * columns,) if side.swizzled else (rows, columns)


def stored_scale_shape(scheme: Scheme, side: Side, shape: Shape, axis: int) -> Shape:
    """Scales keep the input's rank, unless they are swizzled or their blocks may be partial."""
    if not scheme.has_blocks:
        return (0,) if scheme.kind == "cast" else (1,)
    flat = matrix_scale_shape(side, shape, axis)
    if side.swizzled or (scheme.kind == "blockwise" and scheme.block[1] != WHOLE):
        return flat
    groups = _groups(side, shape, axis)
    if side.padding == (1, 1):
        return (*groups[0], *groups[1])
    return (*_spread(flat[0], groups[0], shape), *_spread(flat[1], groups[1], shape))


def _spread(padded: Any, group: Shape, shape: Shape) -> Shape:
    """The first axis of a group takes all of its padding."""
    others = product(group[1:])
    if others == 0:
        return group
    if padded % others != 0:
        padded, group, shape, others = constant((padded, group, shape, others))
        refuse(
            ShapeError,
            f"padded scales cannot keep the rank of the shape {shape}: the axes {group} are padded "
            f"to {padded} entries, which {others} does not divide; reshape to a matrix, or use "
            "scale_layout='compact' or 'swizzled'",
        )
    return (padded // others, *group[1:])

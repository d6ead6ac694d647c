"""All that is static about a quantized tensor, and the checks of the options that make it up."""

from __future__ import annotations

import enum
import json
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from ferrule.core.dtypes import DType, lanes
from ferrule.core.errors import Error, ShapeError, either
from ferrule.core.signature import MAX_RANK
from ferrule.quant.recipes import Recipe, key_of, label_of, scheme_of
from ferrule.quant.scheme import WHOLE, Scheme, Side, side_of
from ferrule.quant.shapes import Shape, stored_scale_shape
from ferrule.quant.static import choose, constant, is_integer, refuse, static
from ferrule.quant.variants import Dequantize

#: The rank of a form whose rows stand alone, so that leading axes may come and go.
ANY_RANK: Final = 0


class Layout(enum.IntEnum):
    """The direction of the blocks, numbered as in Transformer Engine."""

    ROWWISE = 0
    COLWISE = 1
    BOTH = 2


class Form(NamedTuple):
    """Sizes are no part of it: they are the arrays', which a compiler may leave open."""

    #: The next seven fields as JSON, from which `form_of` makes it again.
    key: str
    recipe: str
    layout: str
    scale_layout: str
    #: `flatten_axis`, counted from the end.
    axis: int
    rank: int
    #: The type of the original.
    dtype: DType
    #: The one-element array that comes with it: "amax", "global_scale", "global_divisor" or "".
    tensor: str

    label: str
    scheme: Scheme
    side: Side
    element: DType
    #: Axes of the input, each with a number that must divide it.
    multiples: tuple[tuple[int, int], ...]


def make_form(
    caller: str,
    recipe: str,
    layout: Any,
    scale_layout: Any,
    flatten_axis: Any,
    rank: int,
    dtype: str,
    tensor: str,
) -> Form:
    """Checks the options of one direction."""
    scheme, label = scheme_of(recipe), label_of(recipe)
    layout = choose(f"{caller}: layout", layout_name(caller, layout), ("rowwise", "colwise"))
    scale_layouts = ("compact", "padded", "swizzled")[: 2 + scheme.has_byte_scales]
    scale_layout = choose(f"{caller}: scale_layout for {label}", scale_layout, scale_layouts)
    side = side_of(scheme, layout == "colwise", scale_layout)
    least = 2 if side.colwise or (scheme.has_byte_scales and scheme.block[0] > 1) else 1
    if not least <= rank <= MAX_RANK:
        raise ShapeError(f"{caller}: {layout} {label} takes {least} to {MAX_RANK} axes, not {rank}")
    axis = _axis_from_end(caller, flatten_axis, rank)
    spans_axes = scheme.has_blocks and side.block[1] == WHOLE and axis != -1
    if Dequantize(scheme, side.colwise, scale_layout, dtype).batched and not spans_axes:
        rank = ANY_RANK
    return form_of(
        json.dumps([json.loads(recipe), layout, scale_layout, axis, rank, dtype, tensor])
    )


@static
def form_of(key: str) -> Form:
    options, layout, scale_layout, axis, rank, dtype, tensor = json.loads(key)
    recipe = json.dumps(options)
    scheme = scheme_of(recipe)
    side, element = side_of(scheme, layout == "colwise", scale_layout), DType[scheme.element]
    if scheme.has_byte_scales:
        multiples = [(axis - 1, side.block[0]), (-1, side.block[1])]
    else:
        multiples = [(axis - 1 if side.transposed else -1, lanes(element))]
    return Form(
        *(key, recipe, layout, scale_layout, axis, rank, DType[dtype], tensor),
        *(label_of(recipe), scheme, side, element),
        tuple(pair for pair in multiples if pair[1] > 1),
    )


def layout_name(caller: str, layout: Any) -> str:
    names = [known.name.lower() for known in Layout]
    if is_integer(layout) and 0 <= layout < len(names):
        return str(names[layout])
    if not isinstance(layout, str) or layout not in names:
        raise Error(
            f"{caller}: layout is expected to be 'rowwise' (0), 'colwise' (1) or 'both' (2), "
            f"but got {layout!r}"
        )
    return layout


def _axis_from_end(caller: str, flatten_axis: Any, rank: int) -> int:
    valid = [*range(1, rank), *range(1 - rank, 0)] or [-1]
    if not is_integer(flatten_axis) or flatten_axis not in valid:
        raise ShapeError(
            f"{caller}: flatten_axis is expected to be {either(valid)} for rank {rank}, "
            f"but got {flatten_axis!r}"
        )
    return int(flatten_axis - rank if flatten_axis > 0 else flatten_axis)


def check_blocks(what: str, form: Form, shape: Shape) -> None:
    for axis, multiple in form.multiples:
        size = shape[axis]
        if size is not None and size % multiple != 0:
            size, shape = constant(size), constant(tuple(shape))
            reason = "has blocks of" if form.scheme.has_byte_scales else "packs bytes with"
            refuse(
                ShapeError,
                f"{what} has the shape {shape}, but {form.layout} {form.label} {reason} "
                f"{multiple} values along axis {len(shape) + axis}, and {size} is not a multiple "
                f"of {multiple}",
            )


@static
def _form_for_shape(recipe: str, layout: Any, scale_layout: Any, axis: Any, rank: int) -> Form:
    return make_form("scale_shape", recipe, layout, scale_layout, axis, rank, "float32", "")


def scale_shape(
    shape: Sequence[int],
    recipe: Recipe | str,
    layout: str | int = "rowwise",
    scale_layout: str = "compact",
    flatten_axis: int = -1,
) -> tuple[int, ...]:
    """The shape of `quantize(x, ...).scale` for an `x` of this shape; (0,) for `Cast`."""
    if not hasattr(shape, "__iter__"):
        refuse(ShapeError, f"scale_shape: shape is expected to be a sequence, but got {shape}")
    sizes = tuple([int(size) if isinstance(size, np.integer) else size for size in shape])
    if any(size is None or isinstance(size, (float, str)) or size < 0 for size in sizes):
        refuse(ShapeError, f"scale_shape: sizes are integers of 0 or more, but got {sizes}")
    options = constant(layout), scale_layout, constant(flatten_axis)
    form = _form_for_shape(key_of(recipe), *options, len(sizes))
    check_blocks("scale_shape: the input", form, sizes)
    return stored_scale_shape(form.scheme, form.side, sizes, form.axis)

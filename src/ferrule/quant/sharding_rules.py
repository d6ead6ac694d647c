"""Where a tensor may be cut, so that its shards' codes and scales join into those of the whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ferrule.core.dtypes import lanes
from ferrule.core.splitting import Factor, Tie, Ties
from ferrule.quant import shapes
from ferrule.quant.form import Form
from ferrule.quant.scheme import WHOLE
from ferrule.quant.shapes import Shape


class _Cut(NamedTuple):
    """What one form asks of a cut along one axis of the input."""

    multiple: int
    #: The axis of the block scales that is cut with it, and its entries for each `multiple`.
    scale_axis: int = 0
    scale_step: int = 1


def _cuts(form: Form, shape: Shape) -> dict[int, _Cut]:
    """For each axis that may be cut."""
    rank, side = len(shape), form.side
    if not form.scheme.has_blocks:
        packed = {axis % rank: multiple for axis, multiple in form.multiples}
        return {axis: _Cut(packed.get(axis, 1)) for axis in range(rank)}
    scales = shapes.stored_scale_shape(form.scheme, side, shape, form.axis)
    is_matrix = form.scheme.kind == "blockwise" and form.scheme.block[1] != WHOLE
    cuts = {}
    for stored, group in enumerate((1, 0) if side.scale_transposed else (0, 1)):
        axes = range(rank + form.axis, rank) if group else range(rank + form.axis)
        block, cell, padding = side.block[group], side.cell[group], side.padding[stored]
        if not axes or block == WHOLE or (side.swizzled and stored):
            continue
        first = stored * (1 if is_matrix else len(scales) - len(axes))
        if padding == 1 and not is_matrix:
            cuts.update({axis: _Cut(1, first + axis - axes[0]) for axis in axes})
            cuts[axes[-1]] = _Cut(block, first + len(axes) - 1, block // cell)
            continue
        # The group is stored as one run, so only its first axis divides it into shorter runs.
        others = shapes.product(shape[axes[0] + 1 : axes[-1] + 1])
        unit = math.lcm(cell * padding, block)
        multiple = unit // math.gcd(unit, others)
        if side.swizzled:
            lines = shape[axes[0]] * others // cell
            step = multiple * others // cell * (scales[0] // (-(-lines // padding) * padding))
        elif is_matrix or len(axes) == 1:
            step = multiple * others // cell
        else:
            step = multiple
        cuts[axes[0]] = _Cut(multiple, first, step)
    return cuts


class Blocks:
    """The factors of a tensor that is quantized in these forms, and the ties of its arrays."""

    def __init__(self, forms: Sequence[Form], shape: Shape) -> None:
        self._shape = shape
        # torch's symbolic sizes answer comparisons, and JAX's may not.
        known = all(type(size).__name__ in ("int", "SymInt") and size > 0 for size in shape)
        cuts = [_cuts(form, shape) if known else {} for form in forms]
        #: The axis of the input that each factor is.
        self.axes = [axis for axis in range(len(shape)) if all(axis in found for found in cuts)]
        self.factors = tuple(
            Factor(shape[axis], math.lcm(*[found[axis].multiple for found in cuts]))
            for axis in self.axes
        )

    def values(self) -> Ties:
        """For an array in the shape of the input."""
        return tuple(
            Tie(self.axes[index], index, factor.size, factor.multiple)
            for index, factor in enumerate(self.factors)
        )

    def data(self, form: Form) -> Ties:
        order = shapes.data_shape(form.side, tuple(range(len(self._shape))), form.axis)
        ties = []
        for tie in self.values():
            packed = lanes(form.element) if tie.axis == order[-1] else 1
            ties.append(
                Tie(order.index(tie.axis), tie.factor, tie.size // packed, tie.step // packed)
            )
        return tuple(ties)

    def scale(self, form: Form) -> Ties:
        if not form.scheme.has_blocks or not self.axes:
            return ()
        cuts, ties = _cuts(form, self._shape), []
        sizes = shapes.stored_scale_shape(form.scheme, form.side, self._shape, form.axis)
        for tie in self.values():
            multiple, axis, step = cuts[tie.axis]
            ties.append(Tie(axis, tie.factor, sizes[axis], tie.step // multiple * step))
        return tuple(ties)

    def leaves(self, form: Form) -> list[Ties]:
        """For the arrays of a `Quantized`, in their order as a pytree."""
        count = 1 + (form.scheme.kind != "cast") + bool(form.tensor)
        return [self.data(form), self.scale(form), ()][:count]

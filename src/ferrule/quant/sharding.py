"""Where a tensor may be cut, so that its shards' codes and scales join into those of the whole.

    Storage           Shards may end
    No blocks         anywhere, but between bytes for FP4
    Compact scales    between blocks, and a scale for each row needs whole rows
    Padded scales     between tiles of the padding: for rowwise MX, 128 rows and 128 columns
    Swizzled scales   every 128 rows, or columns if colwise, and nowhere in the other direction

Where several axes make the rows or the columns, padded, swizzled and `Blockwise`'s scales let only
the first of them be cut.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ferrule.core.dtypes import lanes
from ferrule.core.tracing import number_kind
from ferrule.quant.formats import WHOLE
from ferrule.quant.spec import QuantizedSpec
from ferrule.quant.storage import product
from ferrule.signature.binding import Shape
from ferrule.signature.sharding import AxisMapping, AxisMappings, Factor


class _Cut(NamedTuple):
    """What one spec asks of a cut along one axis of the input."""

    multiple: int
    #: The axis of the block scales that is cut with it, and its entries for each `multiple`.
    scale_axis: int = 0
    scale_step: int = 1


def _cuts(spec: QuantizedSpec, shape: Shape) -> dict[int, _Cut]:
    """For each axis that may be cut."""
    rank, storage = len(shape), spec.storage
    if not spec.format.has_blocks:
        packed = {axis % rank: multiple for axis, multiple in storage.multiples(spec.axis)}
        return {axis: _Cut(packed.get(axis, 1)) for axis in range(rank)}
    scales, is_matrix = storage.scale_shape(shape, spec.axis), storage.has_scale_matrix
    cuts = {}
    for stored, group in enumerate((1, 0) if storage.scale_transposed else (0, 1)):
        axes = range(rank + spec.axis, rank) if group else range(rank + spec.axis)
        block, cell, padding = storage.block[group], storage.cell[group], storage.padding[stored]
        if not axes or block == WHOLE or (storage.swizzled and stored):
            continue
        first = stored * (1 if is_matrix else len(scales) - len(axes))
        if padding == 1 and not is_matrix:
            cuts.update({axis: _Cut(1, first + axis - axes[0]) for axis in axes})
            cuts[axes[-1]] = _Cut(block, first + len(axes) - 1, block // cell)
            continue
        # The group is stored as one run, so only its first axis divides it into shorter runs.
        others = product(shape[axes[0] + 1 : axes[-1] + 1])
        unit = math.lcm(cell * padding, block)
        multiple = unit // math.gcd(unit, others)
        if storage.swizzled:
            lines = shape[axes[0]] * others // cell
            step = multiple * others // cell * (scales[0] // (-(-lines // padding) * padding))
        elif is_matrix or len(axes) == 1:
            step = multiple * others // cell
        else:
            step = multiple
        cuts[axes[0]] = _Cut(multiple, first, step)
    return cuts


class Blocks:
    """The factors of a tensor that is quantized to these specs, and the mappings of its arrays."""

    def __init__(self, specs: Sequence[QuantizedSpec], shape: Shape) -> None:
        self._shape = shape
        # torch's symbolic sizes answer comparisons, and JAX's may not.
        known = all(number_kind(size) is int and size > 0 for size in shape)
        cuts = [_cuts(spec, shape) if known else {} for spec in specs]
        #: The axis of the input that each factor is.
        self.axes = [axis for axis in range(len(shape)) if all(axis in found for found in cuts)]
        self.factors = tuple(
            Factor(shape[axis], math.lcm(*[found[axis].multiple for found in cuts]))
            for axis in self.axes
        )

    def values(self) -> AxisMappings:
        """For an array in the shape of the input."""
        return tuple(
            AxisMapping(self.axes[index], index, factor.size, factor.multiple)
            for index, factor in enumerate(self.factors)
        )

    def data(self, spec: QuantizedSpec) -> AxisMappings:
        order = spec.storage.data_shape(tuple(range(len(self._shape))), spec.axis)
        mappings = []
        for axis, factor, size, step in self.values():
            packed = lanes(spec.format.element) if axis == order[-1] else 1
            mappings.append(AxisMapping(order.index(axis), factor, size // packed, step // packed))
        return tuple(mappings)

    def scale(self, spec: QuantizedSpec) -> AxisMappings:
        if not spec.format.has_blocks or not self.axes:
            return ()
        cuts, sizes = _cuts(spec, self._shape), spec.storage.scale_shape(self._shape, spec.axis)
        mappings = []
        for own in self.values():
            multiple, axis, step = cuts[own.axis]
            mappings.append(AxisMapping(axis, own.factor, sizes[axis], own.step // multiple * step))
        return tuple(mappings)

    def parts(self, spec: QuantizedSpec, count: int) -> tuple[AxisMappings, ...]:
        """For the first `count` of a tensor's data, scales and tensor scale."""
        return (self.data(spec), self.scale(spec), ())[:count]

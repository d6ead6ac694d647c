"""All that is static about a quantized tensor, and how that is saved."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from ferrule.core import saving
from ferrule.core.dtypes import DType
from ferrule.core.errors import ShapeError
from ferrule.core.tracing import constant
from ferrule.kernels.adapter import Adapter, Tensor
from ferrule.quant import arrays, recipes
from ferrule.quant.formats import WHOLE, Format
from ferrule.quant.options import raise_in_trace, trace_constant
from ferrule.quant.recipes import Recipe
from ferrule.quant.storage import (
    Direction,
    ScaleLayout,
    Storage,
    as_matrix,
    axis_from_end,
    checked_storage,
    storage_of,
)
from ferrule.signature.binding import Shape

#: The rank of a tensor whose rows are a batch, so that vmap and scan may add and remove axes.
ANY_RANK: Final = 0
_VERSION_1_FIELDS: Final = (
    *("recipe", "layout", "scale_layout", "flatten_axis", "rank", "dtype", "tensor_scale_kind"),
)


class QuantizedSpec(NamedTuple):
    """Holds no sizes, because they may be symbolic under a compiler."""

    recipe: Recipe
    storage: Storage
    #: `flatten_axis`, counted from the end.
    axis: int
    rank: int
    #: The type of the original.
    dtype: DType
    #: The float32[1] that the tensor has: "amax", "global_scale", "global_divisor" or "".
    tensor_scale_kind: str

    @property
    def format(self) -> Format:
        return self.storage.format

    @property
    def label(self) -> str:
        return recipes.label_of(self.recipe)

    def check_blocks(self, what: str, shape: Shape) -> None:
        self.storage.check_blocks(what, self.label, shape, self.axis)

    def check_rank(self, rank: int) -> None:
        if self.rank not in (ANY_RANK, rank):
            raise_in_trace(
                ShapeError,
                f"this {self.storage.layout} {self.label} tensor was quantized with "
                f"{constant(self.rank)} axes, but its data has {rank}; if vmap or scan stacked it, "
                "use it under vmap or scan",
            )

    def shape_of(self, data: Tensor) -> Shape:
        """The shape of the original."""
        stored = arrays.shape_of(data, self.format.element)
        self.check_rank(len(stored))
        return self.storage.input_shape(stored, constant(self.axis))

    def flatten(
        self, adapter: Adapter, shape: Shape, data: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The data and scales of a tensor of `shape`, as a kernel on matrices takes them."""
        if len(shape) == 2:
            return data, scale
        if self.format.has_blocks:
            # The kernel checks a matrix's scales, but any shape of the right size would flatten.
            wanted = self.storage.scale_shape(shape, self.axis)
            if tuple(scale.shape) != wanted:
                raise ShapeError(
                    f"shape of scale is expected to be {wanted} for a {self.label} tensor of shape "
                    f"{shape}, but got {tuple(scale.shape)}"
                )
            scale = arrays.reshape(
                adapter, scale, self.storage.matrix_scale_shape(shape, self.axis)
            )
        flat = self.storage.data_shape(as_matrix(shape, self.axis), -1)
        return arrays.reshape(adapter, data, flat, self.format.element), scale

    def to_saved(self) -> dict[str, Any]:
        """Plain values, for a pickle or an exported program."""
        return {
            "version": saving.VERSION,
            "recipe": recipes.to_saved(self.recipe),
            "layout": self.storage.layout,
            "scale_layout": self.storage.scale_layout,
            "flatten_axis": self.axis,
            "rank": self.rank,
            "dtype": self.dtype.name,
            "tensor_scale_kind": self.tensor_scale_kind,
        }

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any] | str) -> QuantizedSpec:
        if isinstance(saved, str):  # Version 1 has the same fields in a JSON list.
            saved = dict(zip(_VERSION_1_FIELDS, json.loads(saved), strict=True))
        saving.check_version(saved, "Quantized")
        recipe = recipes.from_saved(saved["recipe"])
        storage = storage_of(recipe._format, saved["layout"] == "colwise", saved["scale_layout"])
        axis, rank, dtype = saved["flatten_axis"], saved["rank"], DType[saved["dtype"]]
        return cls(recipe, storage, axis, rank, dtype, saved["tensor_scale_kind"])


def make_spec(
    caller: str,
    recipe: Recipe,
    layout: object,
    scale_layout: object,
    flatten_axis: object,
    rank: int,
    dtype: DType,
    tensor_scale_kind: str,
) -> QuantizedSpec:
    """Checks the options of one direction."""
    format, recipe = recipe._format, recipe._record_class()(*recipe._options())
    storage = checked_storage(caller, format, recipes.label_of(recipe), layout, scale_layout, rank)
    axis = axis_from_end(caller, flatten_axis, rank)
    blocks_span_axes = format.has_blocks and storage.block[1] == WHOLE and axis != -1
    if storage.has_independent_rows and not blocks_span_axes:
        rank = ANY_RANK
    return QuantizedSpec(recipe, storage, axis, rank, dtype, tensor_scale_kind)


@saving.saved_in("ferrule")
def scale_shape(
    shape: Sequence[int],
    recipe: Recipe | str,
    layout: Direction = "rowwise",
    scale_layout: ScaleLayout = "compact",
    flatten_axis: int = -1,
) -> tuple[int, ...]:
    """The shape of `quantize(x, ...).scale` for an `x` of this shape; (0,) for `Cast`."""
    if not hasattr(shape, "__iter__"):
        message = f"scale_shape: shape is expected to be a sequence, but got {shape}"
        raise_in_trace(ShapeError, message)
    sizes = tuple([int(size) if isinstance(size, np.integer) else size for size in shape])
    if any(size is None or isinstance(size, (float, str)) or size < 0 for size in sizes):
        raise_in_trace(ShapeError, f"scale_shape: sizes are integers of 0 or more, but got {sizes}")
    resolved = recipes.resolve_single(recipe)
    options = constant((resolved._kind, resolved._options(), layout, scale_layout, flatten_axis))
    storage, axis, label = _checked_options(len(sizes), *options)
    storage.check_blocks("scale_shape: the input", label, sizes, axis)
    return storage.scale_shape(sizes, axis)


@trace_constant
def _checked_options(
    rank: int, kind: str, options: tuple[Any, ...], layout: Any, scale_layout: Any, axis: Any
) -> tuple[Storage, int, str]:
    recipe = recipes.CLASSES[kind](*options)
    spec = make_spec("scale_shape", recipe, layout, scale_layout, axis, rank, DType["float32"], "")
    return spec.storage, spec.axis, spec.label

"""A quantized tensor: codes, scales, and what it takes to read them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ferrule.core.adapters import Adapter, adapter_for
from ferrule.core.dtypes import DType
from ferrule.core.errors import Error, ShapeError
from ferrule.core.packing import unpack
from ferrule.core.splitting import is_sharded
from ferrule.core.tracing import never_rewritten
from ferrule.kernels.registry import lookup
from ferrule.quant import arrays, parts, pytrees, shapes
from ferrule.quant.form import Form, form_of
from ferrule.quant.plans import check_rank, plan_dequantize, plan_relayout
from ferrule.quant.recipes import Recipe, from_key, key_of
from ferrule.quant.shapes import Shape
from ferrule.quant.static import constant


@dataclass(eq=False, repr=False)
class Quantized(pytrees.Node):
    """What `quantize` and `from_parts` return. It passes through compiled functions."""

    _key: str
    #: The codes. FP4 is packed along the last axis.
    data: Any
    #: What the codes are multiplied by; None for `Cast`.
    scale: Any = None
    #: The float32[1] that the form names.
    _tensor: Any = None

    @staticmethod
    def from_parts(
        data: Any,
        scale: Any,
        recipe: Recipe | str,
        *,
        layout: str | int = "rowwise",
        scale_layout: str = "compact",
        flatten_axis: int = -1,
        dtype: Any = "float32",
        amax: Any = None,
        global_scale: Any = None,
        global_divisor: Any = None,
    ) -> Quantized:
        """Checks and wraps existing arrays, stored as `quantize` stores them, with no copy.

        uint8 may stand in for codes and for one-byte scales. `dtype` is what `dequantize` gives
        by default. NVFP4 needs one of the last three: the tensor's maximum, or the number that
        multiplies or divides its block scales.
        """
        tensors = {"amax": amax, "global_scale": global_scale, "global_divisor": global_divisor}
        options = (key_of(recipe), constant(layout), scale_layout, constant(flatten_axis), dtype)
        return Quantized(*parts.checked(data, scale, tensors, options))

    @property
    def amax(self) -> Any:
        """The tensor's maximum as float32[1], for `Current`, `Delayed` and `NVFP4`; else None."""
        return self._tensor if form_of(self._key).tensor == "amax" else None

    @property
    def global_scale(self) -> Any:
        """As given to `from_parts`, or None."""
        return self._tensor if form_of(self._key).tensor == "global_scale" else None

    @property
    def global_divisor(self) -> Any:
        """As given to `from_parts`, or None."""
        return self._tensor if form_of(self._key).tensor == "global_divisor" else None

    @property
    def recipe(self) -> Recipe:
        return from_key(form_of(self._key).recipe)

    @property
    def layout(self) -> str:
        """The direction of the blocks: "rowwise" or "colwise"."""
        return form_of(self._key).layout

    @property
    def scale_layout(self) -> str:
        return form_of(self._key).scale_layout

    @property
    def flatten_axis(self) -> int:
        """Counted from the end."""
        return form_of(self._key).axis

    @property
    def dtype(self) -> DType:
        """The type of the original."""
        return form_of(self._key).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the original."""
        form = form_of(self._key)
        stored = arrays.shape_of(self.data, form.element)
        check_rank(self._key, len(stored))
        return shapes.input_shape(form.side, stored, form.axis)

    def dequantize(self, dtype: Any = None, *, out: Any = None) -> Any:
        """The values, in the shape of the original and by default in its type."""
        name, flattens, count = plan_dequantize(self._key, dtype, len(self.data.shape))
        if is_sharded(self.data):
            from ferrule.quant import sharding

            return sharding.dequantize(self, dtype, out)
        if not flattens:
            return lookup(name)(*(self.data, self.scale, self._tensor)[:count], out=out)
        adapter, form, shape = adapter_for(self.data), form_of(self._key), self.shape
        inputs = (*flattened(adapter, form, shape, self.data, self.scale), self._tensor)[:count]
        if out is None:
            return adapter.reshape(lookup(name)(*inputs), shape)
        arrays.check_contiguous(adapter, out, "dequantize: out")
        if tuple(out.shape) != shape:
            raise ShapeError(f"dequantize: shape of out is expected to be {shape}, not {out.shape}")
        view = adapter.reshape(out, shapes.matrix(shape, form.axis))
        values = lookup(name)(*inputs, out=view)
        return out if values is view else adapter.reshape(values, shape)

    def with_scale_layout(self, scale_layout: str) -> Quantized:
        """The same tensor, sharing `data`, with "compact", "padded" or "swizzled" scales."""
        new, name = plan_relayout(self._key, scale_layout, len(self.data.shape))
        scale = self.scale
        if name and is_sharded(self.data):
            from ferrule.quant import sharding

            return sharding.relayout(self, new)
        if name:
            adapter, shape = adapter_for(self.data), self.shape
            scale = lookup(name)(*flattened(adapter, form_of(self._key), shape, self.data, scale))
            stored = shapes.stored_scale_shape(new.scheme, new.side, shape, new.axis)
            scale = arrays.reshape(adapter, scale, stored)
        return Quantized(new.key, self.data, scale, self._tensor)

    def codes(self) -> npt.NDArray[np.uint8]:
        """A NumPy array in the shape of the original, with one code in each byte."""
        form, shape = form_of(self._key), self.shape
        codes = unpack(arrays.on_host(self.data), form.element)
        if form.side.transposed:
            codes = codes.reshape(shapes.matrix(shape, form.axis)[::-1]).T.reshape(shape)
        return np.ascontiguousarray(codes)

    def block_scales(self) -> np.ndarray[Any, Any]:
        """A NumPy array with one scale for each block, oriented as the original and unpadded.

        E8M0 and E4M3 scales come as uint8. A tensor's scale has the shape (1,), and `Cast`'s (0,).
        """
        if self.scale is None:
            return np.zeros(0, np.float32)
        compact = self.with_scale_layout("compact")
        form, shape, scales = form_of(compact._key), self.shape, arrays.on_host(compact.scale)
        if form.scheme.has_blocks:
            side, axis = form.side, form.axis
            scales = scales.reshape(shapes.matrix_scale_shape(side, shape, axis))
            scales = scales.T if side.scale_transposed else scales
            if side.cell != side.block:
                scales = scales[:: side.block[0] // side.cell[0], :: side.block[1] // side.cell[1]]
            rows = shapes.cells(shape[:axis], side.block[0])
            scales = scales.reshape(*rows, *shapes.cells(shape[axis:], side.block[1]))
        return scales.copy()

    def to_torchao(self) -> Any:
        """An `MXTensor` or an `NVFP4Tensor` that shares this tensor's memory where it can."""
        from ferrule.quant.torchao import to_torchao

        return to_torchao(self)

    @staticmethod
    def from_torchao(tensor: Any) -> Quantized:
        """The codes and scales of an `MXTensor` or an `NVFP4Tensor`."""
        from ferrule.quant.torchao import from_torchao

        return from_torchao(tensor)

    def __repr__(self) -> str:
        form = form_of(self._key)
        try:
            contents = f"shape={self.shape}"
        except (Error, AttributeError):  # Stacked, or a tree of things other than arrays.
            contents = f"data={self.data!r}"
        return (
            f"Quantized({form.label}, {contents}, dtype={form.dtype}, layout={form.layout!r}, "
            f"scale_layout={form.scale_layout!r})"
        )


@never_rewritten
def dequantize(q: Quantized, dtype: Any = None, *, out: Any = None) -> Any:
    """The values of `q`, in the shape of the original and by default in its type."""
    if not isinstance(q, Quantized):
        raise Error(f"dequantize: q is expected to be a Quantized, but got {type(q).__name__}")
    return q.dequantize(dtype, out=out)


def flattened(adapter: Adapter, form: Form, shape: Shape, data: Any, scale: Any) -> tuple[Any, Any]:
    """The data and scales of a tensor of `shape`, as a kernel on matrices takes them."""
    if len(shape) == 2:
        return data, scale
    flat = shapes.data_shape(form.side, shapes.matrix(shape, form.axis), -1)
    if form.scheme.has_blocks:
        # The kernel checks a matrix's scales, but any shape of the right size would flatten.
        wanted = shapes.stored_scale_shape(form.scheme, form.side, shape, form.axis)
        if tuple(scale.shape) != wanted:
            raise ShapeError(
                f"shape of scale is expected to be {wanted} for a {form.label} tensor of shape "
                f"{shape}, but got {tuple(scale.shape)}"
            )
        flat_scale = shapes.matrix_scale_shape(form.side, shape, form.axis)
        scale = arrays.reshape(adapter, scale, flat_scale)
    return arrays.reshape(adapter, data, flat, form.element), scale


def leaves_of(q: Quantized) -> tuple[dict[str, Any], str]:
    form, leaves = form_of(q._key), {"data": q.data}
    if form.scheme.kind != "cast":
        leaves["scale"] = q.scale
    if form.tensor:
        leaves[form.tensor] = q._tensor
    return leaves, q._key


def from_leaves(key: str, leaves: Sequence[Any]) -> Quantized:
    return Quantized(key, *leaves)


pytrees.register(Quantized, leaves_of, from_leaves)

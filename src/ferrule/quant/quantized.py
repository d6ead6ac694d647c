"""A quantized tensor: codes, scales, and what it takes to read them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from ferrule.core import saving
from ferrule.core.dtypes import UINT8, DType, DTypeLike
from ferrule.core.errors import Error
from ferrule.core.memory import unpack
from ferrule.core.tracing import constant, never_rewritten
from ferrule.frameworks import pytrees
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant import arrays, parts, stacks, torchao
from ferrule.quant.ops.dequantize import dequantize_parts
from ferrule.quant.ops.relayout import relayout
from ferrule.quant.recipes import Recipe
from ferrule.quant.spec import QuantizedSpec
from ferrule.quant.storage import Direction, ScaleLayout, as_matrix, in_blocks


@saving.saved_in("ferrule")
@dataclass(eq=False, repr=False)
class Quantized(pytrees.Node):
    """What `quantize` and `from_parts` return. It is a pytree, and passes through compilers.

    `data` holds the codes, with FP4 packed along the last axis, and `scale` what they are
    multiplied by, or None for `Cast`. uint8 stands in for any type that a framework lacks.

    What `vmap` or `scan` stacks has one more axis. Use it under `vmap` or `scan` again, unless it
    is a stack of matrices, or is rowwise with compact MX or per-row scales.
    """

    _spec: QuantizedSpec
    data: Tensor
    scale: Tensor = None
    #: The amax, global scale or global divisor as float32[1], as the spec says.
    _tensor_scale: Tensor = None

    @staticmethod
    def from_parts(
        data: Tensor,
        scale: Tensor,
        recipe: Recipe | str,
        *,
        layout: Direction = "rowwise",
        scale_layout: ScaleLayout = "compact",
        flatten_axis: int = -1,
        dtype: DTypeLike = "float32",
        amax: float | Tensor = None,
        global_scale: float | Tensor = None,
        global_divisor: float | Tensor = None,
    ) -> Quantized:
        """Checks and wraps existing arrays, stored as `quantize` stores them, with no copy.

        uint8 may stand in for codes and for one-byte scales, and bfloat16 or float16 scales are
        widened. `dtype` is what `dequantize` gives by default. NVFP4 needs one of the last three:
        the tensor's maximum, or the number that multiplies or divides its block scales.

        Data of three axes may be a stack of matrices that were quantized one by one. Then a tensor
        scale has one value for each, and a matrix of block scales has one more leading axis.
        """
        options = (recipe, layout, scale_layout, flatten_axis, dtype)
        given = (data, scale, amax, global_scale, global_divisor)
        return Quantized(
            *adapter_for(data, "from_parts: data").untraced(parts.check, options, given)
        )

    @property
    def amax(self) -> Tensor | None:
        """The tensor's maximum as float32[1], for `Current`, `Delayed` and `NVFP4`; else None."""
        return self._tensor_scale if self._spec.tensor_scale_kind == "amax" else None

    @property
    def global_scale(self) -> Tensor | None:
        """As given to `from_parts`, or None."""
        return self._tensor_scale if self._spec.tensor_scale_kind == "global_scale" else None

    @property
    def global_divisor(self) -> Tensor | None:
        """As given to `from_parts`, or None."""
        return self._tensor_scale if self._spec.tensor_scale_kind == "global_divisor" else None

    @property
    def recipe(self) -> Recipe:
        return self._spec.recipe

    @property
    def layout(self) -> Literal["rowwise", "colwise"]:
        """The direction of the blocks."""
        return self._spec.storage.layout

    @property
    def scale_layout(self) -> ScaleLayout:
        return self._spec.storage.scale_layout

    @property
    def flatten_axis(self) -> int:
        """Counted from the end."""
        return constant(self._spec.axis)

    @property
    def dtype(self) -> DType:
        """The type of the original."""
        return self._spec.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the original."""
        if not self._is_stack():
            return self._spec.shape_of(self.data)
        count, *matrix = arrays.shape_of(self.data, self._spec.format.element)
        return (count, *self._spec.storage.input_shape(tuple(matrix), -1))

    @property
    def device(self) -> Any:
        """That of `data`, as its framework names it."""
        return adapter_for(self.data).device_of(self.data)

    def to(self, device: Any) -> Quantized:
        """The same tensor on another device. `ferrule.to` changes the framework."""
        adapter = adapter_for(self.data)
        return self._mapped(lambda array: adapter.to_device(array, device))

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> Quantized:
        """Codes and one-byte scales go as uint8, which every framework and device can hold."""

        def moved(array: Tensor, element: DType | None) -> Tensor:
            if array is None:
                return None
            if element is None or element.bits > 8:
                return function(array)
            found = function(adapter_for(array).bitcast(array, UINT8))
            return adapter_for(found, "an array of a Quantized").as_stored(found, element)

        format = self._spec.format
        data, scale = moved(self.data, format.element), moved(self.scale, format.scale)
        return Quantized(self._spec, data, scale, moved(self._tensor_scale, None))

    def _is_stack(self) -> bool:
        return stacks.is_stack(self._spec, self.data, self.scale, self._tensor_scale)

    def _matrices(self) -> list[Quantized]:
        each = stacks.matrices(self.data, self.scale, self._tensor_scale)
        return [Quantized(self._spec, *own) for own in each]

    def dequantize(self, dtype: DTypeLike | None = None, *, out: Tensor = None) -> Tensor:
        """The values, in the shape of the original and by default in its type."""
        given = (self.data, self.scale, self._tensor_scale, out)
        return adapter_for(self.data).untraced(dequantize_parts, (self._spec, dtype), given)

    def with_scale_layout(self, scale_layout: ScaleLayout) -> Quantized:
        """The same tensor, sharing `data`, with "compact", "padded" or "swizzled" scales."""
        if self._is_stack() and self._spec.format.has_blocks:
            each = [matrix.with_scale_layout(scale_layout) for matrix in self._matrices()]
            stacked = stacks.stack([matrix.scale for matrix in each])
            return Quantized(each[0]._spec, self.data, stacked, self._tensor_scale)
        spec, scale = adapter_for(self.data).untraced(
            relayout, (self._spec, scale_layout), (self.data, self.scale)
        )
        return Quantized(spec, self.data, scale, self._tensor_scale)

    def codes(self) -> npt.NDArray[np.uint8]:
        """A NumPy array in the shape of the original, with one code in each byte."""
        if self._is_stack():
            return np.stack([matrix.codes() for matrix in self._matrices()])
        spec, shape = self._spec, self.shape
        codes = unpack(arrays.on_host(self.data).view(np.uint8), spec.format.element)
        if spec.storage.transposed:
            codes = codes.reshape(as_matrix(shape, spec.axis)[::-1]).T.reshape(shape)
        return np.ascontiguousarray(codes)

    def block_scales(self) -> npt.NDArray[np.uint8 | np.float32]:
        """A NumPy array with one scale for each block, oriented as the original and unpadded.

        E8M0 and E4M3 scales come as uint8. A tensor's scale has the shape (1,), and `Cast`'s (0,).
        """
        if self.scale is None:
            return np.zeros(0, np.float32)
        if self._is_stack():
            return np.stack([matrix.block_scales() for matrix in self._matrices()])
        compact = self.with_scale_layout("compact")
        storage, axis, shape = compact._spec.storage, self._spec.axis, self.shape
        scales = arrays.on_host(compact.scale)
        if storage.format.has_blocks:
            block, cell = storage.block, storage.cell
            scales = scales.reshape(storage.matrix_scale_shape(shape, axis))
            scales = scales.T if storage.scale_transposed else scales
            if cell != block:
                scales = scales[:: block[0] // cell[0], :: block[1] // cell[1]]
            rows, columns = in_blocks(shape[:axis], block[0]), in_blocks(shape[axis:], block[1])
            scales = scales.reshape(*rows, *columns)
        return scales.copy()

    def to_torchao(self) -> Any:
        """An `MXTensor` or an `NVFP4Tensor` with the same codes and block scales.

        A rowwise one shares this tensor's memory, and a colwise matrix is a transposed tensor
        there. torchao holds NVFP4's maximum as `amax / 2688`, so its values can differ in the last
        bits.
        """
        return torchao.to_torchao(self._spec, self.data, self.scale, self._tensor_scale)

    @staticmethod
    def from_torchao(tensor: Any) -> Quantized:
        """The codes and scales of an `MXTensor` or an `NVFP4Tensor`.

        torchao does not record the rule that chose the scales, so `recipe` shows the default one.
        """
        return Quantized.from_parts(**torchao.parts_of(tensor))

    def __repr__(self) -> str:
        try:
            contents = f"shape={self.shape}"
        except (Error, AttributeError):  # Stacked, or a tree of things other than arrays.
            contents = f"data={self.data!r}"
        return (
            f"Quantized({self._spec.label}, {contents}, dtype={self.dtype}, "
            f"layout={self.layout!r}, scale_layout={self.scale_layout!r})"
        )

    def _flatten(self) -> tuple[dict[str, Tensor], QuantizedSpec]:
        leaves = {"data": self.data}
        if self._spec.format.scale is not None:
            leaves["scale"] = self.scale
        if self._spec.tensor_scale_kind:
            leaves[self._spec.tensor_scale_kind] = self._tensor_scale
        return leaves, self._spec

    @classmethod
    def _unflatten(cls, context: QuantizedSpec, leaves: Sequence[Tensor]) -> Quantized:
        return cls(context, *leaves)

    @staticmethod
    def _save_context(context: QuantizedSpec) -> dict[str, Any]:
        return context.to_saved()

    _load_context = staticmethod(QuantizedSpec.from_saved)

    def __getstate__(self) -> dict[str, Any]:
        arrays = {"data": self.data, "scale": self.scale, "tensor_scale": self._tensor_scale}
        return {**self._spec.to_saved(), **arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_version_1 = "_key" in state
        self._spec = QuantizedSpec.from_saved(state["_key"] if is_version_1 else state)
        self.data, self.scale = state["data"], state["scale"]
        self._tensor_scale = state["_tensor" if is_version_1 else "tensor_scale"]


pytrees.register(Quantized)


@never_rewritten
@saving.saved_in("ferrule")
def dequantize(q: Quantized, dtype: DTypeLike | None = None, *, out: Tensor = None) -> Tensor:
    """The values of `q`, in the shape of the original and by default in its type."""
    if not isinstance(q, Quantized):
        raise Error(f"dequantize: q is expected to be a Quantized, but got {type(q).__name__}")
    return q.dequantize(dtype, out=out)

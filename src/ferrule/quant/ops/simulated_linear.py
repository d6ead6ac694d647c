"""A linear layer whose three matrix products see quantized operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.core.dtypes import DType
from ferrule.core.errors import DeviceError, Error, ShapeError
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant import arrays, groups
from ferrule.quant.formats import FLOAT32, FLOAT_TYPES
from ferrule.quant.ops.quantize import quantize
from ferrule.quant.options import choose_dtype
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import Recipe, label_of, resolve
from ferrule.quant.storage import as_matrix, storage_of


def simulated_linear(
    recipe: Recipe | str | None,
    grad_recipe: Recipe | str | None,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    seed: int | Tensor,
) -> Tensor:
    if recipe is None:
        raise Error("linear: an unquantized w needs a recipe; or pass ferrule.quantize(w, recipe)")
    adapter, other = adapter_for(x), adapter_for(w, "linear: w")
    if not adapter.has_custom_gradients:
        raise Error(
            f"linear: x is expected to be a torch or jax array, but got a {adapter.name} array"
        )
    if other is not adapter:
        raise DeviceError(
            f"linear: w is expected to be a {adapter.name} array like x, but got a {other.name} "
            "array; ferrule.to converts between frameworks"
        )
    shape = tuple(x.shape)
    if len(w.shape) != 2 or not shape or shape[-1] != w.shape[1]:
        raise ShapeError(
            "linear: x and w are expected to be [..., in] and [out, in], "
            f"but got {shape} and {tuple(w.shape)}"
        )
    forward, backward = resolve(recipe), resolve(recipe if grad_recipe is None else grad_recipe)
    if forward._rule.is_delayed or backward._rule.is_delayed:
        raise Error(
            "linear: Delayed needs a state, which linear does not keep; "
            "use Current, MX, Blockwise, NVFP4 or Cast"
        )
    x_dtype = choose_dtype("linear: dtype of x", x.dtype, FLOAT_TYPES)
    w_dtype = choose_dtype("linear: dtype of w", w.dtype, FLOAT_TYPES)
    if seed is not None:
        seed = arrays.one_seed(x, seed, "linear: seed")
    matrix = x if len(shape) == 2 else adapter.reshape(x, as_matrix(shape, -1))
    y = adapter.custom_gradient(_Products(forward, backward, x_dtype, w_dtype), matrix, w, seed)
    if bias is not None:
        bias = arrays.to_framework_of(x, bias, "linear: bias")
        if tuple(bias.shape) != (w.shape[0],):
            raise ShapeError(
                f"linear: shape of bias is expected to be ({w.shape[0]},), "
                f"but got {tuple(bias.shape)}"
            )
        y = groups.add_bias(y, bias, None, adapter.describe(y).dtype)
    return y if len(shape) == 2 else y.reshape((*shape[:-1], w.shape[0]))


@dataclass(frozen=True)
class _Products:
    """The forward product and the two backward ones, on matrices."""

    recipe: Recipe
    grad_recipe: Recipe
    x_dtype: DType
    w_dtype: DType

    def forward(self, x: Tensor, w: Tensor, seed: Tensor) -> Tensor:
        (left,) = _quantized("x", x, self.recipe, ["rowwise"])
        (right,) = _quantized("w", w, self.recipe, ["rowwise"])
        return left.dequantize(self.x_dtype) @ right.dequantize(self.x_dtype).T

    def saves(self, needed: Sequence[bool]) -> tuple[bool, ...]:
        """Each gradient takes the other matrix."""
        return needed[1], needed[0], True

    def backward(
        self, inputs: Sequence[Tensor], dy: Tensor, needed: Sequence[bool]
    ) -> tuple[Tensor, ...]:
        x, w, seed = inputs
        needs_dx, needs_dw, _ = needed
        layouts = [
            name for name, wanted in (("rowwise", needs_dx), ("colwise", needs_dw)) if wanted
        ]
        found = _quantized("the gradient of y", dy, self.grad_recipe, layouts, seed)
        dx = dw = None
        if needs_dx:
            (right,) = _quantized("w", w, self.recipe, ["colwise"])
            dx = found[0].dequantize(self.x_dtype) @ right.dequantize(self.x_dtype)
        if needs_dw:
            # Both operands have the range of x's type, which a float16 w lacks.
            dtype = self.w_dtype if self.w_dtype is self.x_dtype else FLOAT32
            (right,) = _quantized("x", x, self.recipe, ["colwise"])
            dw = found[-1].dequantize(dtype).T @ right.dequantize(dtype)
        return dx, dw, None


def _quantized(
    name: str, matrix: Tensor, recipe: Recipe, layouts: Sequence[str], seed: Tensor = None
) -> Sequence[Quantized]:
    """One `Quantized` for each of `layouts`, from one pass."""
    for layout in layouts:
        storage = storage_of(recipe._format, layout == "colwise")
        storage.check_blocks(f"linear: {name}, as a matrix,", label_of(recipe), matrix.shape, -1)
    if len(layouts) == 2:
        return quantize(matrix, recipe, "both", seed=seed)
    return [quantize(matrix, recipe, "colwise" if "colwise" in layouts else "rowwise", seed=seed)]

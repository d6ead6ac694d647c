"""The three products, on matrices of either framework."""

from __future__ import annotations

from typing import Any

from ferrule.quant.form import check_blocks
from ferrule.quant.plans import plan_quantize
from ferrule.quant.quantizing import quantize
from ferrule.quant.recipes import from_key

#: The keys of the recipe and of the gradient's recipe, and the types of x and w.
Options = tuple[str, str, str, str]


def _quantized(name: str, matrix: Any, recipe: str, layout: str, seed: Any = None) -> Any:
    plan = plan_quantize(recipe, layout, "compact", -1, 2, matrix.dtype, seed is not None)
    for form in plan.forms:
        check_blocks(f"linear: {name}, as a matrix,", form, matrix.shape)
    return quantize(matrix, from_key(recipe), layout, seed=seed)


def forward(x: Any, w: Any, options: Options) -> Any:
    recipe, _, dtype, _ = options
    left = _quantized("x", x, recipe, "rowwise").dequantize(dtype)
    return left @ _quantized("w", w, recipe, "rowwise").dequantize(dtype).T


def backward(x: Any, w: Any, dy: Any, seed: Any, options: Options) -> tuple[Any, Any]:
    """The gradients of x and w. Each takes the other matrix, and is None without it."""
    recipe, grad_recipe, x_dtype, w_dtype = options
    layout = "rowwise" if x is None else "colwise" if w is None else "both"
    found = _quantized("the gradient of y", dy, grad_recipe, layout, seed)
    by_rows, by_columns = found if layout == "both" else (found, found)
    dx = dw = None
    if w is not None:
        right = _quantized("w", w, recipe, "colwise").dequantize(x_dtype)
        dx = by_rows.dequantize(x_dtype) @ right
    if x is not None:
        # Both operands have the range of x's type, which a float16 w lacks.
        dtype = w_dtype if w_dtype == x_dtype else "float32"
        right = _quantized("x", x, recipe, "colwise").dequantize(dtype)
        dw = by_columns.dequantize(dtype).T @ right
        if dtype != w_dtype and hasattr(dw, "astype"):  # PyTorch's autograd casts it itself.
            dw = dw.astype(w_dtype)
    return dx, dw

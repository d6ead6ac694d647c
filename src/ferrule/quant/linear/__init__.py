"""A linear layer whose three matrix products see quantized operands."""

from __future__ import annotations

from typing import Any

from ferrule.core.adapters import adapter_for
from ferrule.core.errors import DeviceError, Error, ShapeError
from ferrule.quant import arrays, shapes
from ferrule.quant.recipes import Recipe, key_of, scheme_of
from ferrule.quant.scheme import WIDE
from ferrule.quant.static import choose_dtype, constant, refuse, static


def linear(
    x: Any,
    w: Any,
    recipe: Recipe | str,
    grad_recipe: Recipe | str | None = None,
    *,
    seed: Any = None,
) -> Any:
    """`x @ w.T` in low precision, for PyTorch or JAX arrays `x[..., in]` and `w[out, in]`.

    Each operand of the forward product and of the two backward ones is quantized along the axis
    that the product contracts, and dequantized for the framework's matmul. The incoming gradient
    takes `grad_recipe`, by default `recipe`, and is rounded stochastically if there is a `seed`.
    The result has the type of `x`, or that of `torch.autocast`, and each gradient that of its
    argument.
    """
    adapter, other = adapter_for(x, "linear: x"), adapter_for(w, "linear: w")
    if adapter.name not in ("torch", "jax"):
        refuse(
            Error,
            f"linear: x is expected to be a torch or jax array, but got a {adapter.name} array",
        )
    if other.name != adapter.name:
        refuse(
            DeviceError,
            f"linear: w is expected to be a {adapter.name} array like x, but got a {other.name} "
            "array; ferrule.to converts between frameworks",
        )
    shape = tuple(x.shape)
    if len(w.shape) != 2 or not shape or shape[-1] != w.shape[1]:
        refuse(
            ShapeError,
            "linear: x and w are expected to be [..., in] and [out, in], "
            f"but got {constant(shape)} and {constant(tuple(w.shape))}",
        )
    forward, backward = key_of(recipe), key_of(recipe if grad_recipe is None else grad_recipe)
    x_dtype, w_dtype = _checked(forward, backward, x.dtype, w.dtype)
    if seed is not None:
        seed = arrays.one_seed(x, seed, "linear: seed")
    if adapter.name == "torch":
        from ferrule.quant.linear.torch import product
    else:
        from ferrule.quant.linear.jax import product
    matrix = x if len(shape) == 2 else adapter.reshape(x, shapes.matrix(shape, -1))
    y = product(matrix, w, seed, (forward, backward, x_dtype, w_dtype))
    return y if len(shape) == 2 else y.reshape((*shape[:-1], w.shape[0]))


@static
def _checked(forward: str, backward: str, x_dtype: Any, w_dtype: Any) -> tuple[str, str]:
    if "delayed" in (scheme_of(forward).kind, scheme_of(backward).kind):
        raise Error(
            "linear: Delayed needs a state, which linear does not keep; "
            "use Current, MX, Blockwise, NVFP4 or Cast"
        )
    return (
        choose_dtype("linear: dtype of x", x_dtype, WIDE),
        choose_dtype("linear: dtype of w", w_dtype, WIDE),
    )

"""Linear layers: on a packed weight, or simulating low precision on an unquantized one."""

from __future__ import annotations

from ferrule.core import saving
from ferrule.core.errors import Error
from ferrule.core.tracing import never_rewritten
from ferrule.kernels.adapter import Tensor, TensorT, adapter_for
from ferrule.quant.ops.packed_linear import packed_linear
from ferrule.quant.ops.simulated_linear import simulated_linear
from ferrule.quant.options import raise_in_trace
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import Recipe
from ferrule.quant.training import Training


@never_rewritten
@saving.saved_in("ferrule")
def linear(
    x: TensorT,
    w: Quantized | Tensor,
    recipe: Recipe | Training | str | None = None,
    grad_recipe: Recipe | str | None = None,
    *,
    bias: Tensor = None,
    seed: int | Tensor = None,
) -> TensorT:
    """`x @ w.T + bias`, for `x[..., in]` and `w[out, in]`, in the type of `x` or of autocast.

    If `w` is a rowwise `Quantized`, of any recipe and scale layout, it is multiplied as it is
    stored, in any framework. Gradients reach `x` and `bias`, and the backward pass saves only `w`.
    With a `recipe`, `x` is quantized too, and its gradient passes straight through. `w` may be
    sharded by rows or by columns, whose sums are added in float32; a cut inside a block is gathered
    first. On a CPU, a few rows are fastest if `in` is a multiple of 32 and at least 256.

    If `w` is a PyTorch or JAX array, low-precision training is simulated. Each operand of the
    forward product and of the two backward ones is quantized along the axis that the product
    contracts, and dequantized for the framework's matmul. `recipe` is a `recipes.Training`, or one
    recipe for all. The incoming gradient takes `grad_recipe` if there is one, and is rounded
    stochastically if there is a `seed`. `Delayed` is refused, as this function keeps no state.

    There, `x` and `w` may differ in type, and the gradient of `w` is then multiplied in float32.
    Under `torch.autocast` the operands are still quantized from their own values, and only the
    matmul follows autocast. Under `torch.compile` the backward matmuls follow it too.
    """
    adapter = adapter_for(x, "linear: x")
    y: TensorT
    if not isinstance(w, Quantized):
        y = adapter.untraced(simulated_linear, (recipe, grad_recipe), (x, w, None, bias, seed))
        return y
    if grad_recipe is not None or seed is not None:
        message = "linear: grad_recipe and seed are for an unquantized w, but w is a Quantized"
        raise_in_trace(Error, message)
    if bias is None and hasattr(recipe, "shape"):  # Where other libraries' linear has it.
        recipe, bias = None, recipe
    y = adapter.untraced(packed_linear, (recipe,), (x, w, None, bias))
    return y


@never_rewritten
@saving.saved_in("ferrule")
def grouped_linear(
    x: TensorT,
    w: Quantized | Tensor,
    sizes: Tensor,
    recipe: Recipe | Training | str | None = None,
    *,
    bias: Tensor = None,
    seed: int | Tensor = None,
) -> TensorT:
    """`linear` for a mixture of experts, with `w[experts, out, in]` and `bias[experts, out]`.

    The rows of `x[rows, in]` are sorted by expert. `sizes` says how many each one has, as an int32
    or int64 array that adds up to `rows`. If `w` is unquantized, each expert trains as a `linear`
    of its own. A `Quantized` may be a stack, and an expert with no rows is not read. Sharding may
    cut each expert's rows or columns; a weight that is sharded by expert is gathered.

    A compiled call cannot read `sizes` if it trains `w` or runs on a GPU. It then multiplies all
    rows by every expert, and gives NaN for wrong sizes.
    """
    adapter = adapter_for(x, "grouped_linear: x")
    adapter_for(sizes, "grouped_linear: sizes")
    y: TensorT
    if not isinstance(w, Quantized):
        y = adapter.untraced(simulated_linear, (recipe, None), (x, w, sizes, bias, seed))
        return y
    if seed is not None:
        raise_in_trace(Error, "grouped_linear: seed is for an unquantized w, but w is a Quantized")
    y = adapter.untraced(packed_linear, (recipe,), (x, w, sizes, bias))
    return y

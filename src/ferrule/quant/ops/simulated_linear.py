"""A linear layer whose three matrix products see quantized operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ferrule.core.dtypes import DType
from ferrule.core.errors import DeviceError, Error, ShapeError
from ferrule.kernels.adapter import Adapter, Differentiable, Tensor, adapter_for
from ferrule.quant import arrays, groups
from ferrule.quant.delayed import DelayedState
from ferrule.quant.formats import FLOAT32
from ferrule.quant.ops.quantize import quantize
from ferrule.quant.options import cache_by_options
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import Delayed, Recipe, label_of
from ferrule.quant.spec import QuantizedSpec, make_spec
from ferrule.quant.storage import as_matrix, storage_of
from ferrule.quant.training import Training, resolve_training

_INPUT, _WEIGHT, _GRAD = range(3)
_NAMES = ("x", "w", "the gradient of y")


def simulated_linear(
    recipe: Recipe | Training | str | None,
    grad_recipe: Recipe | str | None,
    x: Tensor,
    w: Tensor,
    sizes: Tensor,
    bias: Tensor,
    seed: int | Tensor,
    multipliers: Tensor = None,
) -> Tensor:
    """`linear`, or with `sizes`, `grouped_linear`.

    `multipliers` is for delayed scaling: float32[3] for each matrix of `w`, in the order of
    `Training`'s fields. What comes back as its gradient is the amax of each of those tensors.
    """
    label, adapter = "linear" if sizes is None else "grouped_linear", adapter_for(x)
    if recipe is None:
        raise Error(
            f"{label}: an unquantized w needs a recipe; or pass ferrule.quantize(w, recipe)"
        )
    _check_frameworks(label, adapter, w)
    if sizes is not None:
        sizes = arrays.to_framework_of(x, sizes, f"{label}: sizes")
    if bias is not None:
        bias = arrays.to_framework_of(x, bias, f"{label}: bias")
    shape, rank = tuple(x.shape), 2 if sizes is None else 3
    if len(w.shape) != rank or not shape or shape[-1] != w.shape[-1]:
        wanted = "[..., in] and [out, in]" if sizes is None else "[rows, in] and [experts, out, in]"
        raise ShapeError(
            f"{label}: x and w are expected to be {wanted}, but got {shape} and {tuple(w.shape)}"
        )
    groups.check_operands(label, x, tuple(w.shape), sizes, bias)
    training = resolve_training(recipe, grad_recipe)
    if training._is_delayed and multipliers is None:
        raise Error(
            f"{label}: Delayed needs a state, which only ferrule.nn's PyTorch modules keep; "
            "use Current, MX, Blockwise, NVFP4 or Cast"
        )
    x_dtype = arrays.float_type(f"{label}: dtype of x", x.dtype)
    w_dtype = arrays.float_type(f"{label}: dtype of w", w.dtype)
    products = _Products(label, training, x_dtype, w_dtype)
    if seed is not None:
        seed = arrays.one_seed(x, seed, f"{label}: seed")

    if sizes is None:
        matrix = x if len(shape) == 2 else adapter.reshape(x, as_matrix(shape, -1))
        y = adapter.custom_gradient(products, matrix, w, seed, multipliers)
    else:
        y = _by_group(products, x, w, sizes, seed, multipliers)
    if bias is not None:
        y = groups.add_bias(y, bias, sizes, adapter.describe(y).dtype)
    return y if len(shape) == 2 else y.reshape((*shape[:-1], w.shape[0]))


def _check_frameworks(label: str, adapter: Adapter, w: Tensor) -> None:
    other = adapter_for(w, f"{label}: w")
    if not adapter.has_custom_gradients:
        raise Error(
            f"{label}: x is expected to be a torch or jax array, but got a {adapter.name} array"
        )
    if other is not adapter:
        raise DeviceError(
            f"{label}: w is expected to be a {adapter.name} array like x, but got a {other.name} "
            "array; ferrule.to converts between frameworks"
        )


def _by_group(
    products: _Products, x: Tensor, w: Tensor, sizes: Tensor, seed: Tensor, multipliers: Tensor
) -> Tensor:
    """Each group is a layer of its own, with its own scales, and its own blocks of rows."""
    adapter = adapter_for(x)
    if w.shape[0] == 0:
        raise ShapeError("grouped_linear: w is expected to have at least one expert")
    # Indexing would give each matrix a gradient of the size of the whole stack.
    matrices = adapter.unstack(w)

    def layer(group: int, rows: Tensor) -> Tensor:
        own_seed = None if seed is None else arrays.vary_seed(seed, group)
        own = None if multipliers is None else multipliers[group]
        return adapter.custom_gradient(products, rows, matrices[group], own_seed, own)

    if not adapter.is_traced(sizes):
        parts = adapter.split(x, groups.checked_sizes(sizes, x.shape[0]))
        return adapter.namespace.concatenate([layer(*each) for each in enumerate(parts)], 0)

    # Only the device knows the sizes. Each group gets all rows: its own, and then zeros.
    xp, numbers, count = adapter.namespace, groups.row_numbers(x, sizes), x.shape[0]
    starts, y = xp.cumsum(sizes, 0, dtype=sizes.dtype) - sizes, None
    for group, is_member in enumerate(adapter.unstack(groups.membership(x, sizes))):
        rows = x[(numbers + starts[group]) % count]
        rows = xp.where((numbers < sizes[group])[:, None], rows, 0)
        own = layer(group, rows)[(numbers - starts[group]) % count]
        y = xp.where(is_member[:, None], own, 0 if y is None else y)
    return xp.where(groups.are_valid(sizes, count), y, math.nan)


@dataclass(frozen=True)
class _Products(Differentiable):
    """The forward product and the two backward ones, of `(x, w, seed, multipliers)`.

    The backward pass keeps x quantized. It keeps w as it is, which takes no memory.
    """

    label: str
    training: Training
    x_dtype: DType
    w_dtype: DType

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.forward_and_residuals(inputs, [False] * 4)[0]

    def saves(self, needed: Sequence[bool]) -> tuple[bool, ...]:
        return False, needed[0], True, True

    def forward_and_residuals(
        self, inputs: Sequence[Tensor], needed: Sequence[bool]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        x, w, _, multipliers = inputs
        left, kept = self._quantized(_INPUT, x, True, needed[1], multipliers)
        right, _ = self._quantized(_WEIGHT, w, True, False, multipliers)
        y = left.dequantize(self.x_dtype) @ right.dequantize(self.x_dtype).T
        residuals = [kept.data, kept.scale, kept.amax] if needed[1] else [None] * 3
        maxima = self._maxima(left, right, multipliers) if needed[3] else None
        return _first_rows(y, x.shape[0]), [*residuals, maxima]

    def backward(
        self, inputs: Sequence[Tensor], dy: Tensor, needed: Sequence[bool]
    ) -> tuple[Tensor, ...]:
        _, w, seed, multipliers, *kept, maxima = inputs
        rowwise, colwise = self._quantized(_GRAD, dy, needed[0], needed[1], multipliers, seed)
        dx = dw = None
        if needed[0]:
            _, right = self._quantized(_WEIGHT, w, False, True, multipliers)
            dx = rowwise.dequantize(self.x_dtype) @ right.dequantize(self.x_dtype)
            dx = _first_rows(dx, dy.shape[0])
        if needed[1]:
            # Both operands have the range of x's type, which a float16 w lacks.
            dtype = self.w_dtype if self.w_dtype is self.x_dtype else FLOAT32
            x = Quantized(_colwise_spec(self._recipe(_INPUT), self.x_dtype), *kept)
            dw = colwise.dequantize(dtype).T @ x.dequantize(dtype)
        if needed[3]:
            last = _amax_if_delayed(rowwise or colwise, multipliers)
            maxima = adapter_for(dy).namespace.concatenate([maxima, last], 0)
        return dx, dw, None, maxima

    def _maxima(self, x: Quantized, w: Quantized, multipliers: Tensor) -> Tensor:
        each = [_amax_if_delayed(x, multipliers), _amax_if_delayed(w, multipliers)]
        return adapter_for(multipliers).namespace.concatenate(each, 0)

    def _recipe(self, tensor: int) -> Recipe:
        recipe = self.training._recipes[tensor]
        # Quantizing reads no history, so none is passed down here.
        return replace(recipe, history_len=1) if isinstance(recipe, Delayed) else recipe

    def _quantized(
        self,
        tensor: int,
        matrix: Tensor,
        rowwise: bool,
        colwise: bool,
        multipliers: Tensor,
        seed: Tensor = None,
    ) -> tuple[Tensor, Tensor]:
        """The directions that are asked for, from one pass. The other is None."""
        recipe, state = self._recipe(tensor), None
        if tensor != _WEIGHT and (colwise or recipe._format.has_2d_blocks):
            # Rows of zeros fill the last block. They change no scale, and add nothing to a product.
            multiple = _row_multiple(self.training)
            if matrix.shape[0] % multiple != 0:
                matrix = adapter_for(matrix).pad_rows(matrix, -matrix.shape[0] % multiple)
        for is_colwise in [False] * rowwise + [True] * colwise:
            what = f"{self.label}: {_NAMES[tensor]}, as a matrix,"
            storage = storage_of(recipe._format, is_colwise)
            storage.check_blocks(what, label_of(recipe), matrix.shape, -1)
        if recipe._rule.is_delayed:
            multiplier = multipliers[tensor : tensor + 1]
            state = DelayedState(multiplier, multiplier)
        if not colwise:
            return quantize(matrix, recipe, state=state, seed=seed), None
        hadamard = self.training.hadamard and tensor != _WEIGHT
        if rowwise:
            return quantize(matrix, recipe, "both", state=state, seed=seed, hadamard=hadamard)
        return None, quantize(matrix, recipe, "colwise", state=state, seed=seed, hadamard=hadamard)


def _row_multiple(training: Training) -> int:
    """The two operands of the weight's gradient must have the same rows."""
    storages = [storage_of(each._format, colwise=True) for each in (training.input, training.grad)]
    return math.lcm(*[size for each in storages for axis, size in each.multiples(-1) if axis == -2])


def _first_rows(matrix: Tensor, rows: int) -> Tensor:
    # A view could not be changed in place, as it comes from a function with its own gradient.
    return matrix if matrix.shape[0] == rows else adapter_for(matrix).copy(matrix[:rows])


def _amax_if_delayed(q: Quantized, multipliers: Tensor) -> Tensor:
    return q.amax if q.recipe._rule.is_delayed else multipliers[:1] * 0


@cache_by_options
def _colwise_spec(recipe: Recipe, dtype: DType) -> QuantizedSpec:
    kind = "amax" if recipe._format.needs_amax else ""
    return make_spec("linear", recipe, "colwise", "compact", -1, 2, dtype, kind)

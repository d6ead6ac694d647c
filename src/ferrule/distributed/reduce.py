"""Sums over ranks. Each value is quantized once on its way to the one rank that adds it."""

from __future__ import annotations

import math

from ferrule.core.errors import Error, ShapeError
from ferrule.distributed.gather import checked_axis, join, parts_of, with_parts
from ferrule.distributed.group import TIMEOUT, connect, uncompiled
from ferrule.distributed.maxima import from_bits
from ferrule.frameworks.collectives import Communicator
from ferrule.kernels.adapter import Tensor
from ferrule.quant import arrays
from ferrule.quant.formats import FLOAT_TYPES
from ferrule.quant.ops.quantize import quantize
from ferrule.quant.options import choose, choose_dtype
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import Recipe, label_of, resolve_single

#: The bits of float32's infinity. As integers, magnitudes keep their order, and NaN comes last.
_INFINITY_BITS = 0x7F800000


@uncompiled
def reduce_scatter(
    x: Tensor,
    recipe: Recipe | str,
    group: object = None,
    *,
    axis: int = 0,
    op: str = "sum",
    seed: int | Tensor = None,
    timeout: float = TIMEOUT,
) -> Tensor:
    """This rank's equal part, along `axis`, of the "sum" or "mean" of all ranks' `x`.

    The values travel quantized by `recipe`, are added in float32, and return in the type of `x`.
    Each part is flattened and padded to whole blocks, so any recipe but `Delayed` serves. With
    `seed`, which may be the same on all ranks, rounding is stochastic. If any rank's `x` holds Inf
    or NaN, every rank's result is NaN throughout. There is no gradient.

    With k ranks whose largest magnitude is A, a sum is off by at most B = e * k * A before its
    cast. When rounding to nearest, e is 1/16 for the FP8 and FP6 presets, and 1/5 for FP4's.
    """
    ranks = connect("reduce_scatter", x, group, timeout)
    with ranks.checking():
        reduction = _Reduction("reduce_scatter", ranks, x, recipe, op, seed)
        axis = checked_axis("reduce_scatter", axis, tuple(x.shape))
        if x.shape[axis] % ranks.size:
            raise ShapeError(
                f"reduce_scatter: x has the shape {tuple(x.shape)}, but {ranks.size} ranks need "
                f"axis {axis} to be a multiple of {ranks.size}"
            )
    values = ranks.xp.moveaxis(ranks.adapter.stop_gradient(x), axis, 0)
    shape = (x.shape[axis] // ranks.size, *values.shape[1:])
    chunks = values.reshape(ranks.size, math.prod(shape))
    total, amax_bits = reduction.sum_own_chunk(chunks, f"along axis {axis}")
    total = ranks.xp.moveaxis(total[: math.prod(shape)].reshape(shape), 0, axis)
    result = ranks.nan_if(ranks.xp.asarray(total, dtype=x.dtype), _has_nonfinite(amax_bits))
    return ranks.without_gradient(result, x)


@uncompiled
def all_reduce(
    x: Tensor,
    recipe: Recipe | str,
    group: object = None,
    *,
    op: str = "sum",
    seed: int | Tensor = None,
    timeout: float = TIMEOUT,
) -> Tensor:
    """The "sum" or "mean" of all ranks' `x`, of any shape, as a new array.

    It is `reduce_scatter`, then an `all_gather` of the sums, quantized once more. So every rank
    gets the same bits. The options are the same, and a sum is off by at most B + e * (S + B), where
    S is the largest exact sum. FP6 takes a byte for each code, so it sends as much as FP8.
    """
    ranks = connect("all_reduce", x, group, timeout)
    with ranks.checking():
        reduction = _Reduction("all_reduce", ranks, x, recipe, op, seed)
    count = math.prod(x.shape)
    values = _padded(
        ranks, ranks.adapter.stop_gradient(x).reshape(1, count), ranks.size * reduction.unit
    )
    total, amax_bits = reduction.sum_own_chunk(
        values.reshape(ranks.size, values.shape[1] // ranks.size), ""
    )
    amax_bits = ranks.agree(
        "of the sums",
        ranks.xp.maximum(ranks.amax_bits(total), amax_bits * _has_nonfinite(amax_bits)),
    )
    whole = join(ranks, reduction.quantized(total[None], amax_bits, stage=1), 0).dequantize(x.dtype)
    result = ranks.nan_if(whole.reshape(-1)[:count].reshape(x.shape), _has_nonfinite(amax_bits))
    return ranks.without_gradient(result, x)


def _has_nonfinite(amax_bits: Tensor) -> Tensor:
    """Several formats turn Inf and NaN into numbers, which would hide them from loss scaling."""
    return amax_bits >= _INFINITY_BITS


def _padded(ranks: Communicator, rows: Tensor, multiple: int) -> Tensor:
    """With zeros up to a positive multiple of columns."""
    missing = -rows.shape[1] % multiple if rows.shape[1] else multiple
    return ranks.pad(rows, missing) if missing else rows


class _Reduction:
    """The checked options of one call."""

    def __init__(
        self,
        caller: str,
        ranks: Communicator,
        x: Tensor,
        recipe: Recipe | str,
        op: str,
        seed: int | Tensor,
    ) -> None:
        self._ranks, self._recipe = ranks, resolve_single(recipe)
        self._format = self._recipe._format
        if self._recipe._rule.is_delayed:
            raise Error(f"{caller}: Delayed needs a state; use Current or a block recipe")
        dtype = choose_dtype(f"{caller}: dtype of x", x.dtype, FLOAT_TYPES)
        self._op = choose(f"{caller}: op", op, ("sum", "mean"))
        self._seed = None if seed is None else arrays.one_seed(x, seed, f"{caller}: seed")
        ranks.without_gradient(x, x)
        self._description = f"({op}) of {dtype}{list(x.shape)} as {label_of(self._recipe)}"
        self._rows = self._format.block[0] or 1
        #: Each chunk is padded to a multiple of this many values: whole blocks, and whole bytes.
        self.unit = self._rows * (self._format.block[1] or 2)

    def sum_own_chunk(self, chunks: Tensor, detail: str) -> tuple[Tensor, Tensor]:
        """The padded float32 sum of every rank's row `rank`, and the amax bits of all rows."""
        ranks = self._ranks
        amax_bits = ranks.agree(f"{self._description} {detail}", ranks.amax_bits(chunks))
        q = self.quantized(_padded(ranks, chunks, self.unit), amax_bits, stage=0)
        parts = parts_of(ranks, q)
        # Each rank's scales must lie together, as its codes do.
        transposed = q._spec.storage.scale_transposed
        if transposed:
            parts[1] = parts[1].T
        answers = ranks.exchange([part.reshape(ranks.size, -1) for part in parts])
        parts = [answer.reshape(part.shape) for answer, part in zip(answers, parts, strict=True)]
        if transposed:
            parts[1] = parts[1].T
        values = with_parts(ranks, q, parts).dequantize("float32")
        total = ranks.add_rows(values.reshape(ranks.size, -1))
        return (total / ranks.size if self._op == "mean" else total), amax_bits

    def quantized(self, chunks: Tensor, amax_bits: Tensor, stage: int) -> Quantized:
        ranks, seed = self._ranks, self._seed
        if seed is not None:
            # With one seed, the errors of equal values on all ranks would add up, not cancel.
            seed = arrays.vary_seed(seed, 2 * ranks.rank + stage)
        amax = from_bits(ranks, amax_bits) if self._format.needs_amax else None
        matrix = chunks.reshape(chunks.shape[0] * self._rows, -1)
        return quantize(matrix, self._recipe, amax=amax, seed=seed)

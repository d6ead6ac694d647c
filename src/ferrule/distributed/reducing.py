"""Sums over ranks. Each value is quantized once on its way to the one rank that adds it."""

from __future__ import annotations

import math
from typing import Any

from ferrule.core.dtypes import DType
from ferrule.core.errors import Error, ShapeError
from ferrule.distributed.gathering import checked_axis, join, parts_of, with_parts
from ferrule.distributed.maxima import from_bits
from ferrule.distributed.team import INFINITY_BITS, TIMEOUT, Team, team_for, uncompiled
from ferrule.quant import arrays
from ferrule.quant.form import form_of
from ferrule.quant.quantized import Quantized
from ferrule.quant.quantizing import quantize
from ferrule.quant.recipes import Recipe, from_key, key_of, label_of, scheme_of
from ferrule.quant.scheme import WIDE
from ferrule.quant.static import choose, choose_dtype


@uncompiled
def reduce_scatter(
    x: Any,
    recipe: Recipe | str,
    group: Any = None,
    *,
    axis: int = 0,
    op: str = "sum",
    seed: Any = None,
    timeout: float = TIMEOUT,
) -> Any:
    """This rank's equal part, along `axis`, of the "sum" or "mean" of all ranks' `x`.

    The values travel quantized by `recipe`, are added in float32, and return in the type of `x`.
    With `seed`, which may be the same on all ranks, rounding is stochastic. If any rank's `x`
    holds Inf or NaN, every rank's result is NaN throughout.
    """
    team = team_for("reduce_scatter", x, group, timeout)
    with team.checking():
        sums = _Sums("reduce_scatter", team, x, recipe, op, seed)
        axis = checked_axis("reduce_scatter", axis, tuple(x.shape))
        if x.shape[axis] % team.size:
            raise ShapeError(
                f"reduce_scatter: x has the shape {tuple(x.shape)}, but {team.size} ranks need "
                f"axis {axis} to be a multiple of {team.size}"
            )
    values = team.xp.moveaxis(team.adapter.stop_gradient(x), axis, 0)
    shape = (x.shape[axis] // team.size, *values.shape[1:])
    pieces = values.reshape(team.size, math.prod(shape))
    total, peak = sums.of_own_piece(pieces, f"along axis {axis}")
    total = team.xp.moveaxis(total[: math.prod(shape)].reshape(shape), 0, axis)
    result = team.spoil(team.xp.asarray(total, dtype=x.dtype), _is_spoilt(peak))
    return team.without_gradient(result, x)


@uncompiled
def all_reduce(
    x: Any,
    recipe: Recipe | str,
    group: Any = None,
    *,
    op: str = "sum",
    seed: Any = None,
    timeout: float = TIMEOUT,
) -> Any:
    """The "sum" or "mean" of all ranks' `x`, of any shape, as a new array.

    It is `reduce_scatter`, then an `all_gather` of the sums, quantized once more. So every rank
    gets the same bits.
    """
    team = team_for("all_reduce", x, group, timeout)
    with team.checking():
        sums = _Sums("all_reduce", team, x, recipe, op, seed)
    count = math.prod(x.shape)
    values = _padded(team, team.adapter.stop_gradient(x).reshape(1, count), team.size * sums.unit)
    total, peak = sums.of_own_piece(values.reshape(team.size, values.shape[1] // team.size), "")
    peak = team.agree("of the sums", team.xp.maximum(team.peak(total), peak * _is_spoilt(peak)))
    whole = join(team, sums.quantized(total[None], peak, stage=1), 0).dequantize(x.dtype)
    result = team.spoil(whole.reshape(-1)[:count].reshape(x.shape), _is_spoilt(peak))
    return team.without_gradient(result, x)


def _is_spoilt(peak: Any) -> Any:
    """Several formats turn Inf and NaN into numbers, which would hide them from loss scaling."""
    return peak >= INFINITY_BITS


def _padded(team: Team, rows: Any, multiple: int) -> Any:
    """With zeros up to a positive multiple of columns."""
    missing = -rows.shape[1] % multiple if rows.shape[1] else multiple
    return team.pad(rows, missing) if missing else rows


class _Sums:
    """The checked options of one call."""

    def __init__(
        self, caller: str, team: Team, x: Any, recipe: Recipe | str, op: str, seed: Any
    ) -> None:
        self._team, self._key = team, key_of(recipe)
        self._scheme = scheme_of(self._key)
        if self._scheme.kind == "delayed":
            raise Error(f"{caller}: Delayed needs a state; use Current or a block recipe")
        dtype = choose_dtype(f"{caller}: dtype of x", x.dtype, WIDE)
        self._op = choose(f"{caller}: op", op, ("sum", "mean"))
        self._seed = None if seed is None else arrays.one_seed(x, seed, f"{caller}: seed")
        team.without_gradient(x, x)
        self._description = f"({op}) of {dtype}{list(x.shape)} as {label_of(self._key)}"
        self._rows = self._scheme.block[0] or 1
        #: Each piece is padded to a multiple of this many values: whole blocks, and whole bytes.
        self.unit = self._rows * (self._scheme.block[1] or 2)

    def of_own_piece(self, pieces: Any, detail: str) -> tuple[Any, Any]:
        """The padded float32 sum of every rank's row `rank`, and the peak of all their rows."""
        team = self._team
        peak = team.agree(f"{self._description} {detail}", team.peak(pieces))
        q = self.quantized(_padded(team, pieces, self.unit), peak, stage=0)
        parts = parts_of(team, q)
        across = form_of(q._key).side.scale_transposed
        if across:
            parts[1] = parts[1].T
        answers = team.exchange([part.reshape(team.size, -1) for part in parts])
        parts = [answer.reshape(part.shape) for answer, part in zip(answers, parts, strict=True)]
        if across:
            parts[1] = parts[1].T
        values = with_parts(team, q, parts).dequantize("float32")
        total = team.add_rows(values.reshape(team.size, -1))
        return (total / team.size if self._op == "mean" else total), peak

    def quantized(self, pieces: Any, peak: Any, stage: int) -> Quantized:
        team, seed = self._team, self._seed
        if seed is not None:
            # With one seed, the errors of equal values on all ranks would add up, not cancel.
            signed = DType[f"int{team.adapter.describe(seed).dtype.bits}"]
            seed = team.adapter.bitcast(seed, signed) ^ ((2 * team.rank + stage) % 2**15 << 16)
        amax = from_bits(team, peak) if self._scheme.kind in ("current", "nvfp4") else None
        matrix = pieces.reshape(pieces.shape[0] * self._rows, -1)
        q: Quantized = quantize(matrix, from_key(self._key), amax=amax, seed=seed)
        return q

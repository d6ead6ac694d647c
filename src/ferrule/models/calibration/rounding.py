"""Chooses a weight's scales and codes together, for the least error on inputs with a given Hessian.

This is GPTQ, with a search over each block's scale. Weights are held transposed, `[in, out]`, so
that a block of columns is a run of memory.
"""

from __future__ import annotations

from typing import Final, NamedTuple

import torch
from torch import Tensor

from ferrule.quant.formats import E4M3, Format
from ferrule.quant.ops.quantize import quantize
from ferrule.quant.ops.round_with_feedback import LARGEST_BLOCK, RoundWithFeedback
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import Cast, Recipe

#: The bytes that are tried for a scale, counted from the one that takes a block's maximum to the
#: format's. Larger scales pay, as FP4's values lie closer together below 4 than above.
_E4M3_STEPS: Final = range(-4, 8)
_E8M0_STEPS: Final = range(-1, 2)
_DAMPING: Final = 0.01
_STRIP: Final = 192


def hessian_of(weighted: Tensor, rows: Tensor) -> Tensor:
    """`weighted.T @ rows`, where each row of the first is a multiple of the second's."""
    size = rows.shape[1]
    hessian = rows.new_empty(size, size)
    # It is symmetric, so half is computed.
    for start in range(0, size, _STRIP):
        strip, before = slice(start, start + _STRIP), slice(start + _STRIP)
        hessian[strip, before] = weighted[:, strip].T @ rows[:, before]
        hessian[:start, strip] = hessian[strip, :start].T
    return hessian


class Order(NamedTuple):
    """Columns by falling energy, so that many are left to make up for the costliest errors.

    The columns of one scale stay together, so the file needs no permutation.
    """

    columns: Tensor
    #: Runs of `columns` that are rounded in one call, each with the number of its scale.
    runs: list[tuple[slice, int]]

    @classmethod
    def of(cls, energies: Tensor, format: Format) -> Order:
        cells = energies.cpu().split(format.block[1] or len(energies))
        columns, runs, start = [], [], 0
        for cell in (
            torch.stack([c.mean() for c in cells]).argsort(descending=True, stable=True).tolist()
        ):
            own = cells[cell].argsort(descending=True, stable=True) + cell * len(cells[0])
            for run in own.split(LARGEST_BLOCK):
                columns.append(run)
                runs.append((slice(start, start := start + len(run)), cell))
        return cls(torch.cat(columns).to(energies.device), runs)


def _factor(hessian: Tensor) -> Tensor:
    """The lower triangular L with `L.T @ L == hessian`."""
    return torch.linalg.cholesky(hessian.flip(0, 1), upper=True).flip(0, 1)


class Rounding:
    """For one Hessian, which is not all zeros, and one format."""

    def __init__(self, hessian: Tensor, format: Format) -> None:
        self._format, self._order = format, Order.of(hessian.diagonal(), format)
        columns = self._order.columns
        self._hessian = hessian[columns[:, None], columns]
        self._hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean())
        self._factor = _factor(self._hessian)
        self._kernel = RoundWithFeedback(format.element).kernel()

    def divide(self, matrix: Tensor) -> Tensor:
        """`matrix @ inverse(hessian)`."""
        columns, factor = self._order.columns, self._factor
        half = torch.linalg.solve_triangular(factor, matrix[:, columns], upper=False, left=False)
        whole = torch.linalg.solve_triangular(factor.T, half, upper=True, left=False)
        return whole[:, columns.argsort()]

    def quantize(
        self, weight: Tensor, recipe: Recipe, amax: Tensor | None, sweeps: int
    ) -> Quantized:
        """`amax` sets the tensor scale, if the format has one. The result is on the CPU."""
        format = self._format
        scales = (
            _ByteScales(recipe, amax, weight)
            if format.has_byte_scales
            else _FloatScales(recipe, amax, weight)
        )
        wanted = weight.T[self._order.columns]
        errors, values = torch.empty_like(wanted), torch.empty_like(wanted, device="cpu")
        for run, cell in self._order.runs:
            factor, earlier = self._factor[run, run], slice(run.start)
            carried = self._factor[run, earlier] @ errors[earlier]
            target = wanted[run] + torch.linalg.solve_triangular(factor, carried, upper=False)
            values[run], _, choice = self._round(target, factor, scales, cell)
            errors[run] = wanted[run] - (values[run] * scales.choose(cell, choice)).to(
                wanted.device
            )
        # With all other blocks settled, each can make up for the errors of the later ones too.
        factors = (
            [_factor(self._hessian[run, run]) for run, _ in self._order.runs] if sweeps else []
        )
        for _ in range(sweeps):
            for (run, cell), factor in zip(self._order.runs, factors, strict=True):
                pull = torch.linalg.solve_triangular(
                    factor.T, self._hessian[run] @ errors, upper=True
                )
                move = torch.linalg.solve_triangular(factor, pull, upper=False)
                found, losses, choice = self._round(
                    wanted[run] - errors[run] + move, factor, scales, cell
                )
                is_better = losses < pull.square().sum(0).cpu()
                values[run] = found.where(is_better, values[run])
                rounded = values[run] * scales.choose(cell, choice, is_better)
                errors[run] = wanted[run] - rounded.to(wanted.device)
        codes = quantize(
            values[self._order.columns.argsort().cpu()].T.contiguous(), Cast(format.element)
        )
        return Quantized.from_parts(codes.data, scales.stored(), recipe, amax=scales.amax)

    def _round(
        self, target: Tensor, factor: Tensor, scales: _ByteScales | _FloatScales, cell: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        target = target.cpu()
        values, losses, choices = self._kernel(
            target, factor.cpu(), scales.candidates(target, cell)
        )
        return values, losses, choices


class _ByteScales:
    """Those of MX and NVFP4, which are searched."""

    def __init__(self, recipe: Recipe, amax: Tensor | None, weight: Tensor) -> None:
        format = recipe._format
        self.amax, self._largest = amax, format.element.max
        # What each byte stands for. They ascend up to the first NaN.
        ones = quantize(torch.ones(256, format.block[1]), Cast(format.element)).data
        every = torch.arange(256, dtype=torch.uint8)[:, None]
        table = Quantized.from_parts(ones, every, recipe, amax=amax).dequantize()[:, 0]
        self._table = table[: int(table.isnan().int().argmax())].contiguous()
        self._steps = torch.tensor(_E4M3_STEPS if format.scale is E4M3 else _E8M0_STEPS)[:, None]
        rows, cells = format.grid(*weight.shape)
        self._bytes = torch.zeros(cells, rows, dtype=torch.int64)

    def candidates(self, target: Tensor, cell: int) -> Tensor:
        usual = torch.searchsorted(self._table, target.abs().amax(0) / self._largest)
        self._tried = (usual + self._steps).clamp_(0, len(self._table) - 1)
        return self._table[self._tried]

    def choose(self, cell: int, choice: Tensor, where: Tensor | None = None) -> Tensor:
        chosen = self._tried.gather(0, choice[None].long())[0]
        self._bytes[cell] = chosen if where is None else chosen.where(where, self._bytes[cell])
        return self._table[self._bytes[cell]]

    def stored(self) -> Tensor:
        return self._bytes.T.to(torch.uint8).contiguous()


class _FloatScales:
    """Those of FP8, which the recipe's own rule settles beforehand."""

    def __init__(self, recipe: Recipe, amax: Tensor | None, weight: Tensor) -> None:
        q, height = quantize(weight.cpu(), recipe, amax=amax), recipe._format.block[0]
        self.amax, self._stored = q.amax, q.scale
        grid = torch.from_numpy(q.block_scales()).reshape(recipe._format.grid(*weight.shape))
        self._by_row = grid.repeat_interleave(height or len(weight), 0)[
            : len(weight)
        ].T.contiguous()

    def candidates(self, target: Tensor, cell: int) -> Tensor:
        return self._by_row[cell, None]

    def choose(self, cell: int, choice: Tensor, where: Tensor | None = None) -> Tensor:
        return self._by_row[cell]

    def stored(self) -> Tensor:
        return self._stored

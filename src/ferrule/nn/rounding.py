"""Quantizes a module's weights as a checkpoint stores them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from ferrule.kernels.adapter import adapter_for
from ferrule.nn.parts import Part
from ferrule.quant import stacks
from ferrule.quant.ops.amax import amax as find_amax
from ferrule.quant.ops.quantize import quantize
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import NVFP4, Recipe


def shared_amax(matrices: Iterable[torch.Tensor]) -> torch.Tensor:
    """Some may be shards of a DTensor."""
    maxima = [find_amax(matrix.detach()) for matrix in matrices]
    return torch.cat([adapter_for(amax).gathered(amax) for amax in maxima]).amax(0, keepdim=True)


def quantized(
    matrix: torch.Tensor, recipe: Recipe, amax: torch.Tensor | None, *, divides: bool = True
) -> Quantized:
    """`amax` is that of all the weights that share one scale with this one."""
    q = quantize(matrix.detach(), recipe, amax=amax)
    if not isinstance(recipe, NVFP4):
        return q
    # Files hold a number that was derived from the amax, and loaders read that.
    divisor, factor = recipe.tensor_scale(q.amax)
    stored = {"global_divisor": divisor} if divides else {"global_scale": factor}
    return Quantized.from_parts(q.data, q.scale, NVFP4(), dtype=q.dtype, **stored)


def quantized_parts(matrix: torch.Tensor, recipe: Recipe, count: int) -> list[Quantized]:
    """For one expert's matrix, whose rows a checkpoint stores as `count` weights.

    vLLM keeps one scale for them all, in FP8 too, and would round them again if they had several.
    """
    amax = shared_amax([matrix]) if recipe._format.needs_amax and count > 1 else None
    return [quantized(rows, recipe, amax) for rows in matrix.chunk(count)]


def stacked(matrices: Sequence[Quantized]) -> Part:
    first = matrices[0]
    data, scale = (stacks.stack([getattr(q, name) for q in matrices]) for name in ("data", "scale"))
    numbers = {}
    if first.global_divisor is not None:
        numbers["global_divisor"] = torch.stack([q.global_divisor for q in matrices])
    return Part(Quantized.from_parts(data, scale, first.recipe, dtype=first.dtype, **numbers))

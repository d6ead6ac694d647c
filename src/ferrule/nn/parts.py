"""A packed weight as a value: its quantized matrices, and how their inputs are quantized."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ferrule.quant.formats import E2M1, E4M3
from ferrule.quant.ops.quantize import fake_quantize
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import Recipe


class Part(NamedTuple):
    """A matrix `[out, in]`, or a stack in which each has its own scales. They are compact."""

    q: Quantized
    #: The recipe for the inputs, if they are quantized.
    inputs: Recipe | None = None
    #: The inputs' calibrated scale for each matrix. It divides where the weight's global one does.
    input_scale: torch.Tensor | None = None

    def prepared(self, x: torch.Tensor, experts: torch.Tensor | None = None) -> torch.Tensor:
        """`x` quantized with the calibrated scale. `experts` has the matrix of each of its rows."""
        assert self.inputs is not None and self.input_scale is not None
        format = self.inputs._format
        largest = E2M1.max * E4M3.max if format.has_tensor_scale else format.element.max
        divides = self.q.global_divisor is not None
        amax = largest / self.input_scale if divides else largest * self.input_scale
        if experts is None:
            return fake_quantize(x, self.inputs, amax=amax)
        # One call takes one maximum, so each row is brought to the format's own.
        factor = (largest / amax)[experts, None]
        return (fake_quantize(x * factor, self.inputs, amax=largest) / factor).to(x.dtype)

    def matrix(self, index: int) -> Part:
        """One matrix of a stack."""
        q, kind = self.q, self.q._spec.tensor_scale_kind
        scale = q.scale[index] if q._spec.format.has_blocks else q.scale.reshape(-1, 1)[index]
        overall = {kind: q._tensor_scale.reshape(-1, 1)[index]} if kind else {}
        one = Quantized.from_parts(q.data[index], scale, q.recipe, dtype=q.dtype, **overall)
        input_scale = None if self.input_scale is None else self.input_scale[index, None]
        return Part(one, self.inputs, input_scale)


class Packed(NamedTuple):
    """The rows of its parts follow each other, as a gate's and an up projection's do."""

    parts: tuple[Part, ...]
    #: Whether the plain parameter has its last two axes swapped.
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the plain parameter."""
        *stack, _, columns = self.parts[0].q.shape
        rows = sum(part.q.shape[-2] for part in self.parts)
        return (*stack, columns, rows) if self.transposed else (*stack, rows, columns)

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        first, *others = [part.q.dequantize(dtype) for part in self.parts]
        values = torch.cat([first, *others], -2) if others else first
        return values.mT.contiguous() if self.transposed else values

"""Quantizes one layer so that, on the quantized model's inputs, it gives the original's outputs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Final

import torch
from torch import Tensor

from ferrule.checkpoint.conversion.calibration import Store
from ferrule.checkpoint.conversion.steps import Step
from ferrule.checkpoint.model.families import fused_group
from ferrule.checkpoint.parallel.workers import Progress
from ferrule.core.errors import CheckpointError, Code
from ferrule.models.calibration.rounding import Rounding, hessian_of
from ferrule.models.files import matrix_values
from ferrule.models.placeholders import Piece
from ferrule.quant.formats import E2M1, Format
from ferrule.quant.ops.quantize import fake_quantize, quantize
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import MX, NVFP4, Recipe

#: With fewer, the data-free search is as good.
LEAST_TOKENS: Final = 128
#: The share of the earlier layers' error that a layer undoes. More would fit the text too closely.
_CORRECTION: Final = 0.5
#: For its size, a weight moves no farther than this. A small one cannot undo a large one's error.
_MAX_RELATIVE_CORRECTION: Final = 0.3
#: A tensor scale leaves room for values that corrections have moved, and for larger block scales.
_HEADROOM: Final = 1.5
_SWEEPS: Final = 1


class _Inputs:
    """The inputs of a layer in both models, and the sums over them that fused layers share."""

    def __init__(self, x: Tensor, recipe: Recipe | None) -> None:
        self.x, self.version, self.recipe = x, x._version, recipe
        self.original, given = x.reshape(2, -1, x.shape[-1])
        low, high = given.aminmax() if len(given) else (0.0, 0.0)
        self.amax = max(-float(low), float(high))
        self.quantized = fake_quantize(given, recipe) if recipe and len(given) else given
        #: The quantized model's, each times how much its token counts.
        self.weighted = self.quantized
        self._roundings: dict[Format, Rounding] = {}

    @functools.cached_property
    def hessian(self) -> Tensor:
        return hessian_of(self.weighted, self.quantized)

    @functools.cached_property
    def drift(self) -> Tensor:
        """How the error of the inputs goes with the inputs."""
        return self.original.T @ self.weighted - self.hessian

    def rounding(self, format: Format) -> Rounding:
        if format not in self._roundings:
            self._roundings[format] = Rounding(self.hessian, format)
        return self._roundings[format]


class Fitter:
    def __init__(
        self, steps: Sequence[Step], store: Store, progress: Progress, quantizes_inputs: bool
    ) -> None:
        self._steps = {step.source.name: step for step in steps if step.recipe}
        self._store, self._progress, self._quantizes_inputs = store, progress, quantizes_inputs
        self._groups: dict[str, list[Step]] = defaultdict(list)
        for step in self._steps.values():
            self._groups[fused_group(step.target.module)].append(step)
        self._total, self._done = sum(s.source.count for s in self._steps.values()), 0
        #: For each matrix that the model has called: why it was not fitted, or nothing.
        self._reasons: dict[str, str] = {}
        #: The first matrices of a stack, which is stored when it is whole.
        self._stacks: dict[str, list[Quantized]] = defaultdict(list)
        self._inputs: _Inputs | None = None
        self._amaxes: dict[str, Tensor] = {}
        #: The weights that the model computes with in code of its own.
        self.expanded: set[str] = set()

    def plain(self, pieces: Sequence[Piece], x: Tensor) -> Tensor:
        """The original's outputs for rows of inputs."""
        return _joined([x @ _values(piece).to(x.device).T for piece in pieces])

    def paired(self, pieces: Sequence[Piece], x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The outputs `[2, tokens, out]`, for inputs whose first half is the original's.

        `residual` is the stream that the outputs are added to, if they are.
        """
        alone = residual if len(pieces) == 1 else None
        return _joined([self._project(piece, x, alone) for piece in pieces])

    def unpaired(self, pieces: Sequence[Piece], x: Tensor) -> Tensor:
        """For rows of both models in an unknown order. Both go on with the original's outputs."""
        return self.paired(pieces, x.repeat(2, 1))[0]

    def finish(self) -> dict[str, str]:
        """The reason for each weight that is left to the data-free rule."""
        left = {name: reason for name, reason in self._reasons.items() if reason}
        for group in self._groups.values():
            missing = [step for step in group if not self._store.has_weight(step.source.name)]
            for step in missing:
                left.setdefault(step.source.name, self._why_not_called(step))
                if len(missing) < len(group):  # It must have its siblings' tensor scale.
                    self._put(step, self._data_free(step, matrix_values(step.source)))
        self._progress(self._total, self._total)
        return left

    def _why_not_called(self, step: Step) -> str:
        if step.source.name in self.expanded:
            return "its layer is of a kind that Ferrule cannot calibrate"
        return "the model does not call it on text"

    def _project(self, piece: Piece, x: Tensor, residual: Tensor | None) -> Tensor:
        weight, step = _values(piece).to(x.device), self._steps.get(piece.original.name)
        if step is None:
            return x.reshape(2, -1, x.shape[-1]) @ weight.T
        inputs, name = self._inputs_for(step, x, residual is None), step.source.name
        y = x.new_empty(2, len(inputs.original), len(weight))
        torch.mm(inputs.original, weight.T, out=y[0])
        if not (weight.isfinite().all() and inputs.amax < torch.inf):
            where = "its inputs hold" if weight.isfinite().all() else "it holds"
            message = f"cannot calibrate {name}: {where} NaN or infinity"
            raise CheckpointError(message, code=Code.DATA_LOSS)
        if inputs.amax > (self._store.input_amax(name) or 0):
            self._store.put_input_amax(name, inputs.amax)

        reason = ""
        if len(inputs.original) < LEAST_TOKENS:
            reason = f"it saw fewer than {LEAST_TOKENS} tokens"
        elif not inputs.amax:
            reason = "its inputs are all zero"
        is_stack = len(step.source.shape) > 2
        if not self._store.has_weight(name):
            if reason:
                q = self._data_free(step, weight.cpu())
            else:
                q = self._fit(step, weight, inputs, y[0], residual)
            if is_stack or not reason:
                self._put(step, q)
        # They are read back, so that a resumed run goes on with the very same values.
        stored = self._store.stored(name, step.target)
        values = matrix_values(stored, piece.matrix) if stored else q.dequantize()
        torch.mm(inputs.quantized, values.to(x.device).T, out=y[1])
        key = f"{name}[{piece.matrix}]" if is_stack else name
        self._done += 0 if key in self._reasons else weight.numel()
        self._reasons[key] = reason
        self._progress(self._done, self._total)
        return y

    def _inputs_for(self, step: Step, x: Tensor, is_shared: bool) -> _Inputs:
        format, recipe = step.target.format, None
        # Rounding inputs to FP8 costs too little to be worth undoing.
        if self._quantizes_inputs and format and format.is_packed:
            recipe = NVFP4() if format.has_tensor_scale else MX(E2M1, "threshold")
        last = self._inputs
        if (
            is_shared
            and last
            and last.x is x
            and (last.version, last.recipe) == (x._version, recipe)
        ):
            return last
        self._inputs = last = None
        inputs = _Inputs(x, recipe)
        self._inputs = inputs if is_shared else None
        return inputs

    def _fit(
        self, step: Step, weight: Tensor, inputs: _Inputs, outputs: Tensor, residual: Tensor | None
    ) -> Quantized:
        assert step.recipe is not None
        if residual is None:
            pull = weight @ inputs.drift
        else:
            original, quantized = residual.reshape(2, *outputs.shape)
            stream = original + outputs
            # The next norm divides each token by its size, and its error too.
            energies = stream.square().mean(1, keepdim=True)
            shares = energies.median() / energies.clamp(min=energies.median() / 100)
            inputs.weighted = inputs.quantized * shares.nan_to_num(1)
            pull = (stream - quantized).T @ inputs.weighted - weight @ inputs.hessian
        rounding = inputs.rounding(step.recipe._format)
        move = _CORRECTION * rounding.divide(pull)
        limit = _MAX_RELATIVE_CORRECTION * weight.norm() / move.norm()
        target = weight + move * limit.nan_to_num(0).clamp(max=1)
        return rounding.quantize(target, step.recipe, self._amax(step), _SWEEPS)

    def _amax(self, step: Step) -> Tensor | None:
        """What the tensor scale is derived from, if the format has one."""
        assert step.recipe is not None
        format = step.recipe._format
        if not format.needs_amax:
            return None
        is_shared = format.has_tensor_scale or step.shares_scale
        group = self._groups[fused_group(step.target.module)] if is_shared else [step]
        key = group[0].source.name
        if key not in self._amaxes:
            largest = max(matrix_values(one.source).abs().max() for one in group)
            self._amaxes[key] = _HEADROOM * largest.reshape(1)
        return self._amaxes[key]

    def _data_free(self, step: Step, weight: Tensor) -> Quantized:
        assert step.recipe is not None
        return quantize(weight, step.recipe, amax=self._amax(step))

    def _put(self, step: Step, q: Quantized) -> None:
        name = step.source.name
        if len(step.source.shape) > 2:
            self._stacks[name].append(q)
            if len(self._stacks[name]) < step.source.matrices:
                return
            parts = zip(*((one.data, one.scale) for one in self._stacks.pop(name)), strict=True)
            data, scale = (torch.stack([t.view(torch.uint8) for t in part]) for part in parts)
            q = Quantized.from_parts(data, scale, q.recipe)
        self._store.put_weight(name, q)


def _values(piece: Piece) -> Tensor:
    return piece.original.values(piece.matrix)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

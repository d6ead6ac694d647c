"""The state of delayed scaling for the tensors of a layer, or of each of its experts.

Only the backward pass changes it, so evaluating a model leaves it as it was.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from ferrule.core.errors import Code, Error
from ferrule.kernels.adapter import adapter_for
from ferrule.quant.delayed import DelayedState
from ferrule.quant.recipes import Delayed
from ferrule.quant.training import Training

_TENSORS = ("input", "weight", "grad")
_TRACKER = ModuleTracker()


class States:
    """They are no buffers, which `to` would cast, and `state_dict` would list."""

    def __init__(self, training: Training, count: int) -> None:
        like = torch.empty(0, device="cpu")
        self._training = training
        self._last_used: torch.Tensor | None = None
        self._was_repeated = False
        self._each = [
            recipe.init(count, like=like) if isinstance(recipe, Delayed) else None
            for recipe in training._recipes
        ]

    def multipliers(self, weight: torch.Tensor) -> torch.Tensor:
        """float32[count, 3] for `simulated_linear`. Their gradient updates the states."""
        states = self._on(weight.device)
        values = _joined(states)
        is_eager = not torch.compiler.is_compiling()
        if is_eager:
            # Activation checkpointing repeats a call during the backward pass, by when another call
            # of the same layer may have updated the states.
            self._was_repeated = _TRACKER.is_bw and self._last_used is not None
            self._last_used = values = self._last_used if self._was_repeated else values
        found = adapter_for(weight).untraced(_updating, (self._training,), (weight, values, states))
        if is_eager and found.requires_grad:
            found.register_hook(lambda _: self._check_repetition(values))
        return found

    def _check_repetition(self, used: torch.Tensor) -> None:
        last = self._last_used
        if self._was_repeated and last is not used and not torch.equal(last, used):
            raise Error(
                "activation checkpointing repeated a layer with newer delayed scales than its "
                "forward pass had, as micro-batches overlap; use fp8-training",
                code=Code.FAILED_PRECONDITION,
            )

    def _on(self, device: torch.device) -> tuple[DelayedState | None, ...]:
        if any(state is not None and state.history.device != device for state in self._each):
            with torch.inference_mode(False):
                self._each = [s and s._mapped(lambda tensor: tensor.to(device)) for s in self._each]
        return tuple(self._each)

    def saved(self) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in self._tensors().items()}

    def load(self, saved: Mapping[str, torch.Tensor]) -> None:
        """A state of another recipe is passed over, as the weights may go on with any."""
        own = self._tensors()
        if {name: t.shape for name, t in saved.items()} == {n: t.shape for n, t in own.items()}:
            for name, tensor in own.items():
                tensor.copy_(saved[name])

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{tensor}.{field}": array
            for tensor, state in zip(_TENSORS, self._each, strict=True)
            if state is not None
            for field, array in state._flatten()[0].items()
        }


def _updating(
    training: Training,
    weight: torch.Tensor,
    values: torch.Tensor,
    states: Sequence[DelayedState | None],
) -> torch.Tensor:
    return _Update.apply(training, states, weight, values)


def _joined(states: Sequence[DelayedState | None]) -> torch.Tensor:
    any_one = next(state for state in states if state is not None)
    return torch.cat([(any_one if state is None else state).multiplier for state in states], 1)


class _Update(torch.autograd.Function):
    """The weight only ties it into the graph."""

    @staticmethod
    def forward(
        context: Any,
        training: Training,
        states: Sequence[DelayedState | None],
        _: torch.Tensor,
        values: torch.Tensor,
    ) -> torch.Tensor:
        context.training, context.states = training, states
        return values.clone()

    @staticmethod
    def backward(context: Any, maxima: torch.Tensor) -> tuple[None, ...]:
        each = zip(context.training._recipes, context.states, maxima.unbind(1), strict=True)
        for recipe, state, amax in each:
            if state is not None:
                new = recipe.update(state, amax)
                state.multiplier.copy_(new.multiplier)
                state.history.copy_(new.history)
        return None, None, None, None

"""Modules whose three products are quantized. Their parameters are those of the plain module."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ferrule.core import saving
from ferrule.core.errors import ShapeError
from ferrule.kernels.adapter import adapter_for
from ferrule.nn import delayed, experts, forms
from ferrule.nn.converted import Trainable, become
from ferrule.quant.ops.simulated_linear import simulated_linear
from ferrule.quant.recipes import Current, Delayed, Recipe
from ferrule.quant.training import Training, resolve_training

#: The key for delayed scaling's state in a `state_dict`'s metadata, which `torch.save` keeps.
_METADATA = "ferrule_delayed_scaling"


class TrainingModule(Trainable):
    _prefix = "Training"
    _added = ("recipe", "_stochastic", "_states", "_stateless", "_ran_in")
    recipe: Training
    _stochastic: bool
    #: By the weight's name, if the recipe needs any.
    _states: dict[str, delayed.States]
    #: For a frozen weight, which has no backward pass to record maxima in.
    _stateless: Training

    def _set_up(self, recipe: Training, stochastic: bool | None) -> None:
        self.recipe, self._stateless, self._ran_in = recipe, without_state(recipe), None
        self._stochastic = recipe.grad.element.bits == 4 if stochastic is None else stochastic
        self._states = {
            name: delayed.States(recipe, self._parameters[name].shape[:-2].numel())
            for name in (forms.weight_names(self) if recipe._is_delayed else ())
        }

    def _product(
        self,
        name: str,
        x: torch.Tensor,
        weight: torch.Tensor,
        sizes: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        adapter, recipe, seed, multipliers = adapter_for(x), self._stateless, None, None
        self._note_call(weight.dtype)
        # Also without gradients: a pass that is repeated must leave dropout the same numbers.
        if self._stochastic:
            seed = torch.randint(2**31, (1,), device=x.device)
        if name in self._states and weight.requires_grad:
            recipe, multipliers = self.recipe, self._states[name].multipliers(weight)
            multipliers = multipliers[0] if sizes is None else multipliers
        operands = (x, weight, sizes, bias, seed, multipliers)
        return adapter.untraced(simulated_linear, (recipe, None), operands)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"recipe={self.recipe._label}"]))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._states and hasattr(destination, "_metadata"):
            saved = {name: states.saved() for name, states in self._states.items()}
            destination._metadata[prefix[:-1]][_METADATA] = saved

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *others: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *others)
        for name, states in self._states.items():
            states.load(local_metadata.get(_METADATA, {}).get(name, {}))


@saving.saved_in("ferrule.nn")
class Linear(TrainingModule, nn.Linear):
    """`torch.nn.Linear`, computed by `ferrule.linear`.

    `recipe` is a `recipes.Training`, or one recipe for all three tensors. `stochastic` says how
    gradients are rounded. By default it is true for four-bit gradients.
    """

    _plain_class = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        recipe: Recipe | Training | str = "mxfp8",
        *,
        stochastic: bool | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        training = resolve_training(recipe)
        if reason := training._misfit(out_features, in_features):
            raise ShapeError(f"Linear: {reason}")
        super().__init__(in_features, out_features, bias, device, dtype)
        self._set_up(training, stochastic)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._product("weight", input, self.weight, bias=self.bias)


class _Conv1D(TrainingModule):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._product("weight", x, self.weight.T, bias=self.bias)


class _Experts(TrainingModule):
    # In one graph the sizes are unknown, and every expert would have to multiply every row.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _project(
        self, name: str, x: torch.Tensor, _: torch.Tensor, sizes: torch.Tensor
    ) -> torch.Tensor:
        return self._product(name, x, forms.oriented(self, name), sizes)


class _RoutedExperts(_Experts, experts.RoutedExperts):
    pass


class _Llama4Experts(_Experts, experts.Llama4Experts):
    pass


KINDS: dict[Any, type[TrainingModule]] = {
    nn.Linear: Linear,
    forms.Conv1D: _Conv1D,
    experts.RoutedExperts: _RoutedExperts,
    experts.Llama4Experts: _Llama4Experts,
}


def train_in(module: nn.Module, recipe: Training, stochastic: bool | None) -> None:
    become(module, KINDS[forms.form_of(module)], keeps_forward=forms.extends_forward(module))
    module._set_up(recipe, stochastic)


def without_state(training: Training) -> Training:
    input, weight, grad = (
        Current(each.element) if isinstance(each, Delayed) else each for each in training._recipes
    )
    return Training(input, weight, grad, training.hadamard)

"""Quantization-aware training: modules that compute with the weights that an export will hold.

The forward pass and the export take their codes from the same methods.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ferrule.kernels.adapter import adapter_for
from ferrule.nn import experts, forms, rounding, wrappers
from ferrule.nn.converted import Trainable, become
from ferrule.nn.packed import pack
from ferrule.nn.parts import Packed, Part
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import NVFP4, Recipe


class Place(NamedTuple):
    """Where a layer is. Its neighbours are looked up for each call, as adapters come and go."""

    parent: nn.Module
    name: str
    #: The parent's other layers that a server fuses with it.
    fused: tuple[str, ...]


class QatModule(Trainable):
    _prefix = "Qat"
    _added = ("_recipes", "_place", "_ran_in")
    #: By the name of each weight that is rounded.
    _recipes: Mapping[str, Recipe]
    _place: Place | None

    def packed_weights(self) -> dict[str, Packed]:
        raise NotImplementedError

    def extra_repr(self) -> str:
        formats = {recipe._format.name for recipe in self._recipes.values()}
        return ", ".join(filter(None, [super().extra_repr(), *sorted(formats)]))


class QatLinear(QatModule, nn.Linear):
    """Under LoRA it rounds the merged weight, and leaves out the part that the adapter adds."""

    _plain_class = nn.Linear

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        delta, weight = self._delta(), self.weight
        self._note_call(weight.dtype)
        values = self._quantized(delta).dequantize()
        if delta is not None:
            values = (values - delta).to(weight.dtype)
        return nn.functional.linear(input, _in_place_of(weight, values), self.bias)

    def packed_weights(self) -> dict[str, Packed]:
        return {"weight": Packed((Part(self._quantized(self._delta())),))}

    def _delta(self) -> torch.Tensor | None:
        outer = None if self._place is None else self._place.parent._modules.get(self._place.name)
        is_around = outer is not None and wrappers.base_of(outer) is self
        return wrappers.lora_delta(wrappers.unwrapped(outer)) if is_around else None

    def _merged(self, delta: torch.Tensor | None) -> torch.Tensor:
        weight = self.weight.detach()
        return weight if delta is None else (weight + delta).to(weight.dtype)

    def _quantized(self, delta: torch.Tensor | None) -> Quantized:
        recipe, weight, amax = self._recipes["weight"], self._merged(delta), None
        if isinstance(recipe, NVFP4) and self._place is not None and self._place.fused:
            neighbours = [self._place.parent._modules.get(name) for name in self._place.fused]
            fused = [wrappers.base_of(each) for each in neighbours if each is not None]
            others = [each._merged(each._delta()) for each in fused if isinstance(each, QatLinear)]
            # Under FSDP, the others may still be shards in the type of the master weights.
            amax = rounding.shared_amax([weight, *others]).to(weight.dtype).float()
        return rounding.quantized(weight, recipe, amax)


class _Experts(QatModule):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _project(
        self, name: str, x: torch.Tensor, _: torch.Tensor, sizes: torch.Tensor
    ) -> torch.Tensor:
        stack, products = forms.oriented(self, name), []
        self._note_call(stack.dtype)
        for rows, matrix in zip(x.split(sizes.tolist()), stack, strict=True):
            if name in self._recipes and len(rows):
                values = torch.cat([q.dequantize() for q in self._parts(name, matrix)])
                matrix = _in_place_of(matrix, values)
            products.append(nn.functional.linear(rows, matrix))
        return torch.cat(products)

    def packed_weights(self) -> dict[str, Packed]:
        weights = {}
        for name in self._recipes:
            each = [self._parts(name, matrix) for matrix in forms.oriented(self, name)]
            parts = tuple(map(rounding.stacked, zip(*each, strict=True)))
            weights[name] = Packed(parts, forms.is_transposed(self))
        return weights

    def _parts(self, name: str, matrix: torch.Tensor) -> list[Quantized]:
        count = len(experts.projections(self, name))
        return rounding.quantized_parts(matrix, self._recipes[name], count)


class _RoutedExperts(_Experts, experts.RoutedExperts):
    pass


class _Llama4Experts(_Experts, experts.Llama4Experts):
    pass


KINDS: dict[Any, type[QatModule]] = {
    nn.Linear: QatLinear,
    experts.RoutedExperts: _RoutedExperts,
    experts.Llama4Experts: _Llama4Experts,
}


def round_in(module: nn.Module, recipes: Mapping[str, Recipe], place: Place | None) -> None:
    become(module, KINDS[forms.form_of(module)], keeps_forward=forms.extends_forward(module))
    module._recipes, module._place, module._ran_in = dict(recipes), place, None


def pack_together(
    modules: Sequence[QatModule], known: Mapping[nn.Module, dict[str, Packed]] = {}
) -> None:
    """They may share a scale, so none changes until all that are not `known` are quantized."""
    weights = [known.get(module) or module.packed_weights() for module in modules]
    for module, own in zip(modules, weights, strict=True):
        module._restore()
        pack(module, own)


def _in_place_of(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values`, whose gradient goes to `weight`."""
    # Rounding would turn NaN and infinity into numbers, and hide that a run has diverged.
    values = torch.where(weight.isfinite(), values, weight.detach())
    return adapter_for(weight).untraced(_straight_through, (), (weight, values))


def _straight_through(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return adapter_for(weight).straight_through(weight, lambda _: values)

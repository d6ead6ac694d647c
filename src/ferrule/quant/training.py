"""Training recipes: one recipe for each tensor of a linear layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Final, Literal, TypeAlias, overload

from ferrule.core import saving
from ferrule.core.errors import Error, either
from ferrule.frameworks import pytrees
from ferrule.quant.formats import E4M3, E5M2
from ferrule.quant.options import raise_in_trace
from ferrule.quant.recipes import (
    MX,
    NVFP4,
    PRESETS,
    Blockwise,
    Current,
    Delayed,
    Recipe,
    check_hadamard,
    label_of,
    resolve_single,
)
from ferrule.quant.storage import storage_of


@saving.saved_in("ferrule.recipes")
@dataclass(frozen=True, init=False)
class Training:
    """The recipes for a layer's input, its weight, and the gradient of its output.

    With `hadamard`, both operands of the weight's gradient get the random Hadamard transform
    before they are quantized. It spreads their outliers, and cancels in the product.
    """

    input: Recipe
    weight: Recipe
    grad: Recipe
    hadamard: bool = False

    def __init__(
        self, input: Recipe | str, weight: Recipe | str, grad: Recipe | str, hadamard: bool = False
    ) -> None:
        if not isinstance(hadamard, bool):
            message = f"Training: hadamard is expected to be True or False, but got {hadamard!r}"
            raise_in_trace(Error, message)
        object.__setattr__(self, "input", resolve_single(input))
        object.__setattr__(self, "weight", resolve_single(weight))
        object.__setattr__(self, "grad", resolve_single(grad))
        object.__setattr__(self, "hadamard", hadamard)
        if hadamard:
            check_hadamard("Training: input", self.input)
            check_hadamard("Training: grad", self.grad)

    @property
    def _recipes(self) -> tuple[Recipe, Recipe, Recipe]:
        return self.input, self.weight, self.grad

    @property
    def _is_delayed(self) -> bool:
        return any(recipe._rule.is_delayed for recipe in self._recipes)

    @property
    def _label(self) -> str:
        names = [name for name, known in TRAINING_PRESETS.items() if known == self]
        if not names and self == Training(self.input, self.input, self.input):
            return label_of(self.input)
        return names[0] if names else repr(self)

    def _misfit(self, outputs: int, inputs: int) -> str:
        """Why a weight of this shape cannot train, or nothing. Activations get padded rows."""
        shapes = ((0, inputs), (outputs, inputs), (0, outputs))
        for recipe, shape in zip(self._recipes, shapes, strict=True):
            if reason := shape_misfit(recipe, False, *shape) or shape_misfit(recipe, True, *shape):
                return reason
        return ""

    def __getstate__(self) -> dict[str, Any]:
        return {"version": saving.VERSION, **vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saving.check_version(state, "Training")
        vars(self).update({name: state[name] for name in self.__match_args__})


pytrees.register(Training)

_PRESETS: Final = {
    "fp8-training": Training(Current(E4M3), Current(E4M3), Current(E5M2)),
    "fp8-delayed-training": Training(Delayed(E4M3), Delayed(E4M3), Delayed(E5M2)),
    "fp8-block-training": Training(Blockwise(E4M3), Blockwise(E4M3, (128, 128)), Blockwise(E4M3)),
    "mxfp8-training": Training(MX(E4M3), MX(E4M3), MX(E4M3)),
    "nvfp4-training": Training(NVFP4(), NVFP4((16, 16)), NVFP4(), hadamard=True),
}
_PresetName: TypeAlias = Literal[
    "fp8-training", "fp8-delayed-training", "fp8-block-training", "mxfp8-training", "nvfp4-training"
]
#: Transformer Engine's recipes, with its defaults.
TRAINING_PRESETS: Final[Mapping[str, Training]] = MappingProxyType(_PRESETS)


def shape_misfit(recipe: Recipe, colwise: bool, *shape: int) -> str:
    """Why the recipe's blocks do not divide a matrix of features, or nothing."""
    for axis, multiple in storage_of(recipe._format, colwise).multiples(-1):
        if shape[axis] % multiple:
            return (
                f"it has {shape[axis]} features, and {label_of(recipe)} needs a multiple of "
                f"{multiple}"
            )
    return ""


@overload
def resolve(recipe: Training | _PresetName) -> Training: ...  # type: ignore[overload-overlap]


@overload
def resolve(recipe: Recipe | str) -> Recipe: ...


@saving.saved_in("ferrule.recipes")
def resolve(recipe: Recipe | Training | str) -> Recipe | Training:
    """The recipe itself, or the preset of that name."""
    if isinstance(recipe, Training):
        return recipe
    if isinstance(recipe, str) and recipe.lower() not in PRESETS:
        if recipe.lower() not in _PRESETS:
            presets = either([*PRESETS, *_PRESETS])
            raise_in_trace(Error, f"unknown recipe {recipe!r}; the presets are {presets}")
        return _PRESETS[recipe.lower()]
    return resolve_single(recipe)


def resolve_training(
    recipe: Recipe | Training | str, grad_recipe: Recipe | str | None = None
) -> Training:
    """A single recipe serves all three tensors. `grad_recipe` replaces the gradient's."""
    found = resolve(recipe)
    if isinstance(found, Recipe):
        found = Training(found, found, found)
    if grad_recipe is None:
        return found
    return Training(found.input, found.weight, grad_recipe, found.hadamard)

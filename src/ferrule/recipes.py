"""The quantization recipes and their presets."""

import typing as _typing

from ferrule.quant.delayed import DelayedState
from ferrule.quant.recipes import (
    MX,
    NVFP4,
    PRESETS,
    Blockwise,
    Cast,
    Current,
    Delayed,
    Recipe,
    from_scaling_mode,
)
from ferrule.quant.training import TRAINING_PRESETS, Training
from ferrule.quant.training import resolve_any as _resolve_any

__all__ = [
    "MX",
    "NVFP4",
    "PRESETS",
    "TRAINING_PRESETS",
    "Blockwise",
    "Cast",
    "Current",
    "Delayed",
    "DelayedState",
    "Recipe",
    "Training",
    "from_scaling_mode",
    "resolve",
]

_TrainingPreset = _typing.Literal[
    "fp8-training", "fp8-delayed-training", "fp8-block-training", "mxfp8-training", "nvfp4-training"
]


@_typing.overload
def resolve(recipe: Training | _TrainingPreset) -> Training: ...  # type: ignore[overload-overlap]


@_typing.overload
def resolve(recipe: Recipe | str) -> Recipe: ...


def resolve(recipe: Recipe | Training | str) -> Recipe | Training:
    """The recipe itself, or the preset of that name."""
    return _resolve_any(recipe)

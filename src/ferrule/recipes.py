"""The quantization recipes and their presets."""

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
from ferrule.quant.training import TRAINING_PRESETS, Training, resolve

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

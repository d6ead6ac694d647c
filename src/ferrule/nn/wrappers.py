"""Looks through what wraps a layer: PyTorch's wrappers, and the adapters of PEFT."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

#: The attributes in which torch.compile and activation checkpointing keep what they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped(module: nn.Module) -> nn.Module:
    """What is inside DDP, torch.compile, activation checkpointing and a `PeftModel`."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    if "base_model" in module._modules and hasattr(module, "get_base_model"):
        return unwrapped(module.get_base_model())
    inner = [module._modules[name] for name in _WRAPPED if name in module._modules]
    return unwrapped(inner[0]) if inner else module


def is_adapted(module: nn.Module) -> bool:
    """Whether it is an adapter around a `base_layer`."""
    return "base_layer" in module._modules and hasattr(module, "merge")


def base_of(module: nn.Module) -> nn.Module:
    """The layer inside all wrappers and adapters."""
    module = unwrapped(module)
    return base_of(module.base_layer) if is_adapted(module) else module


def is_weight_lora(module: nn.Module) -> bool:
    """Whether it adds to a weight of its base layer while that runs, as LoRA does for experts."""
    return is_adapted(module) and hasattr(module, "parameter_name")


def is_plain_lora(module: Any) -> bool:
    """Whether it adds `x @ delta.T` to a linear layer's output, and does nothing else."""
    return (
        type(module).__name__ == "Linear"
        and hasattr(module, "lora_A")
        and not getattr(module, "lora_variant", None)
        and not any(module.use_dora.values())
        and not any(getattr(module, "lora_bias", {}).values())
    )


def is_applied(module: Any) -> bool:
    """Whether the adapter changes the output beyond what the base layer's weight does."""
    return is_adapted(module) and not module.disable_adapters and not module.merged


def lora_delta(module: Any) -> torch.Tensor | None:
    """What plain LoRA adds to the weight, in float32 and with no gradient."""
    if not (is_applied(module) and is_plain_lora(module)):
        return None
    delta = None
    for name in module.active_adapters:
        if name in module.lora_A:
            a, b = (half[name].weight.detach().float() for half in (module.lora_A, module.lora_B))
            with torch.autocast(a.device.type, enabled=False):
                own = b @ a * module.scaling[name]
            delta = own if delta is None else delta + own
    return delta

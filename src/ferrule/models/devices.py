"""Puts a loaded model on its devices. transformers would go by the weights' expanded sizes."""

from __future__ import annotations

from typing import Any

import torch
from transformers import PreTrainedModel

from ferrule.core import extras

OPTIONS = ("device_map", "max_memory", "offload_folder", "offload_buffers")
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def place(
    model: PreTrainedModel,
    device_map: Any = None,
    max_memory: Any = None,
    offload_folder: Any = None,
    offload_buffers: bool = True,  # Codes and scales are buffers.
) -> None:
    if not isinstance(device_map, dict) and device_map not in _STRATEGIES:
        model.to(torch.get_default_device() if device_map is None else device_map)
        return
    accelerate = extras.require("accelerate", extra="models")
    if isinstance(device_map, str):
        whole = {"no_split_module_classes": [*(model._no_split_modules or ())]}
        if device_map != "sequential":
            spares_first = device_map == "balanced_low_0"
            max_memory = accelerate.utils.get_balanced_memory(
                model, max_memory, low_zero=spares_first, **whole
            )
        device_map = accelerate.infer_auto_device_map(
            model, max_memory, offload_buffers=offload_buffers, **whole
        )
    accelerate.dispatch_model(
        model,
        device_map,
        offload_dir=offload_folder,
        offload_buffers=offload_buffers,
        skip_keys=model._skip_keys_device_placement,
    )

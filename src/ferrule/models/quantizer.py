"""What a packed model tells transformers about itself, and keeps of the checkpoint it came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ferrule.checkpoint.files.json_io import Json
from ferrule.core.errors import Code, Error
from ferrule.nn.packed import PackedModule


@dataclass(frozen=True)
class Origin:
    """What a saved model takes over from its source."""

    name: str = "model"
    #: The tokenizer and other files, by their names in the checkpoint.
    companions: Mapping[Path, Path] = field(default_factory=dict)
    quantization: Json = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    cache_scales: Mapping[str, torch.Tensor] = field(default_factory=dict)


class Quantizer(HfQuantizer):
    """It is not registered, as transformers would then refuse `half()` and `float()`."""

    is_trainable = is_compileable = True

    def __init__(self, origin: Origin) -> None:
        super().__init__(QuantizationConfigMixin(quant_method="ferrule"))
        self.origin = origin

    def attach(self, model: PreTrainedModel) -> None:
        for module in model.modules():
            if isinstance(module, PreTrainedModel) and packed_modules(module):
                module.hf_quantizer = self

    def is_serializable(self) -> bool:
        return True  # So that the error below is reached.

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[None, Json]:
        if not getattr(model, "_hf_peft_config_loaded", False):  # Then only adapters are saved.
            raise Error(
                "the model's weights are packed; call ferrule.save_pretrained(model, folder)",
                code=Code.FAILED_PRECONDITION,
            )
        return None, {}

    def dequantize(self, model: PreTrainedModel, dtype: Any = None) -> PreTrainedModel:
        """In place. The expanded weights train, unless some parameter is frozen."""
        modules = dict.fromkeys(packed_modules(model).values())  # One may have several names.
        if any(buffer.is_meta for module in modules for buffer in module.buffers()):
            raise Error(
                "dequantize: the model is partly offloaded; load it without device_map",
                code=Code.FAILED_PRECONDITION,
            )
        # The base under an adapter is frozen, and must stay so.
        trains = all(parameter.requires_grad for parameter in model.parameters())
        for module in modules:
            module.unpack(requires_grad=trains)
        for module in model.modules():
            vars(module).pop("hf_quantizer", None)
        model.tie_weights()
        return model.to(dtype) if dtype else model


def packed_modules(model: torch.nn.Module) -> dict[str, PackedModule]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, PackedModule)}

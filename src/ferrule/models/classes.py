"""The config and the class of a checkpoint's model."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ferrule.checkpoint.files.configs import without_quantization
from ferrule.checkpoint.files.source import Source
from ferrule.core.errors import CheckpointError, Code, Error

#: For a config that names no class of transformers', the first of these that knows it is taken.
_AUTO_CLASSES = (
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",
    "AutoModel",
)


def read_config(source: Source, options: dict[str, Any]) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The plain model's config, and the options that were not settings of it."""
    options = dict(options)
    config = copy.deepcopy(options.pop("config", None))
    if not isinstance(config, PreTrainedConfig):
        if config is None and not source.config.get("model_type"):
            raise CheckpointError(
                f"{source.label} has no config.json with a model_type, so it is no transformers "
                "model; ferrule.checkpoint.open reads its weights",
                code=Code.FAILED_PRECONDITION,
            )
        location = str(source.folder) if config is None else config
        config, options = AutoConfig.from_pretrained(location, return_unused_kwargs=True, **options)
    for key in ("name_or_path", "trust_remote_code"):
        options.pop(key, None)
    _drop_quantization(config)
    return config, options


def resolve(
    config: PreTrainedConfig, wanted: Any, trust_remote_code: bool | None
) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The class, and the part of the config that it takes."""
    wanted = wanted or _default(config, trust_remote_code)
    if not isinstance(wanted, type):
        raise Error(
            f"auto_class is expected to be a class, but got {wanted!r:.80}; "
            "pass a recipe as recipe="
        )
    if not issubclass(wanted, PreTrainedModel):
        # An auto class has no public way to name its choice, except by building the model.
        auto: Any = wanted
        with torch.device("meta"):
            wanted = type(
                auto.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
            )
    is_text_only = wanted.config_class is config.sub_configs.get("text_config")
    return wanted, config.get_text_config() if is_text_only else config


def causal(source: Source, trust_remote_code: bool) -> tuple[type[PreTrainedModel], Any]:
    """As `resolve`, for a model that must predict the next token of a text."""
    config, _ = read_config(source, {"trust_remote_code": trust_remote_code})
    cls, config = resolve(config, None, trust_remote_code)
    if not cls.can_generate() or config.is_encoder_decoder:
        raise CheckpointError(
            f"{source.label} is a {cls.__name__}, which is no causal language model",
            code=Code.FAILED_PRECONDITION,
        )
    return cls, config


def _default(config: PreTrainedConfig, trust_remote_code: bool | None) -> Any:
    names = config.architectures or ()
    own = next(
        (found for name in names if _is_model(found := getattr(transformers, name, None))), None
    )
    remote = getattr(config, "auto_map", None) or {}
    if trust_remote_code or own is None:
        named = [auto for auto, path in remote.items() if str(path).rpartition(".")[2] in names]
        # Many repositories give one class both as AutoModel and under its task's longer name.
        for auto in sorted(named, key=len, reverse=True) or _AUTO_CLASSES:
            if auto in remote and auto.startswith("AutoModel"):
                return getattr(transformers, auto)
    autos = [getattr(transformers, name) for name in _AUTO_CLASSES]
    return own or next((auto for auto in autos if type(config) in auto._model_mapping), autos[-1])


def _is_model(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, PreTrainedModel)


def _drop_quantization(config: PreTrainedConfig) -> None:
    for key in vars(config).keys() - without_quantization(vars(config)).keys():
        delattr(config, key)
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            _drop_quantization(part)

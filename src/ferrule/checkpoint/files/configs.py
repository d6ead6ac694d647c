"""Where a checkpoint's files say how it is quantized, and the same files without that."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ferrule.checkpoint.files.json_io import Json
from ferrule.core.errors import CheckpointError, Code

_KEYS = ("quantization_config", "compression_config")
#: MLX's key in config.json, and Mistral's in params.json.
_SHORT_KEY = "quantization"


def quantization_in(config: Json, path: Path) -> Json:
    """The quantization config of config.json or params.json, however deep it lies."""
    short = config.get(_SHORT_KEY)
    if _is_mlx(short):
        return {**config[_SHORT_KEY], "quant_method": "mlx"}
    if _is_mistral(short):
        return _from_mistral(config[_SHORT_KEY], path)
    own = _own(config, path) or _own(text_config(config), path)
    if own:
        return {**own, "quant_method": "mlx"} if _is_mlx(own) else own
    found = [*_nested(config, path)]
    if any(other != found[0] for other in found):
        raise CheckpointError(
            f"the parts of the model in {path} have different quantization configs, "
            "and Ferrule reads one for the whole checkpoint",
            code=Code.UNIMPLEMENTED,
        )
    return found[0] if found else {}


def text_config(config: Json) -> Json:
    """The language model's part of a multimodal config, or else the whole."""
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def without_quantization(config: Json) -> Json:
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS and not (key == _SHORT_KEY and (_is_mlx(value) or _is_mistral(value)))
    }


def _own(config: Json, path: Path) -> Json:
    declared: object = next(filter(None, map(config.get, _KEYS)), {})
    if not isinstance(declared, dict):
        raise CheckpointError(f"quantization_config in {path} is not a JSON object")
    return declared


def _nested(config: Json, path: Path) -> Iterator[Json]:
    for part in config.values():
        if isinstance(part, dict):
            own = _own(part, path)
            yield from [own] if own else _nested(part, path)


def _is_mlx(value: object) -> bool:
    is_grouped = isinstance(value, dict) and {"bits", "group_size"} <= value.keys()
    return is_grouped and isinstance(value, dict) and "quant_method" not in value


def _is_mistral(value: object) -> bool:
    return isinstance(value, dict) and ("qformat_weight" in value or "quant_method" in value)


def _from_mistral(declared: Json, path: Path) -> Json:
    """Mistral's FP8 is the fp8 dialect under other names."""
    if "quant_method" in declared:
        return declared
    if declared["qformat_weight"] != "fp8_e4m3":
        raise CheckpointError(
            f"qformat_weight in {path} is {declared['qformat_weight']!r:.40}; "
            "Ferrule reads fp8_e4m3",
            code=Code.UNIMPLEMENTED,
        )
    block = [declared.get("block_size_out"), declared.get("block_size_in")]
    is_dynamic = declared.get("qscheme_act") in ("NO_SCALES", "BLOCK")
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic" if is_dynamic else "static",
        "weight_block_size": block if declared.get("qscheme_weight") == "BLOCK" else None,
    }

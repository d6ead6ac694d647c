"""The scales of a quantized KV cache. Every dialect stores a number that multiplies the codes."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ferrule.checkpoint.dialects import DEFAULT_DIALECT
from ferrule.checkpoint.dialects.base import Dialect
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.dialects.modelopt import ModelOpt
from ferrule.checkpoint.files.companions import MODELOPT_CONFIG
from ferrule.checkpoint.files.configs import text_config
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.model.families import Role
from ferrule.checkpoint.model.weight import Weight
from ferrule.core.errors import CheckpointError, Code

# On the attention module, on one of its projections as in ModelOpt, or as Mistral names it.
_SCALE = re.compile(
    r"(?P<attention>.*?)\.(?:(?:[qkv]|qkv)_proj\.)?"
    r"(?P<kind>[qkv]|kv)(?P<tail>_scale|_fake_quantizer\.qscale_act)"
)
# With these, a scale alone does not say what the cache holds.
_OFFSETS = (".k_bias", ".v_bias", ".k_zero_point", ".v_zero_point")
_FP8 = {"num_bits": 8, "type": "float", "dynamic": False}

# A layer's projection of keys, in an attention module under whose name vLLM looks for scales.
_KEYS = re.compile(
    r"(?P<attention>.*\.(?P<layer>\d{1,9})\.(self_attn|self_attention|attention|mixer))"
    r"\.(k_proj|qkv_proj|query_key_value|W_pack|wqkv)\.weight"
)


class Attention(NamedTuple):
    module: str
    layer: int
    keys: Weight


class CacheScale(NamedTuple):
    weight: Weight
    attention: str
    #: "k", "v" or "q", or "kv" for one that serves both.
    kind: str


def is_declared(model: Model) -> bool:
    """Whether the config quantizes the cache with stored scales."""
    scheme = declared_scheme(model)
    return bool(scheme) and not (isinstance(scheme, dict) and scheme.get("dynamic"))


def scales(model: Model) -> Iterator[CacheScale]:
    """Models also have learned vectors of such names, so an undeclared scale must be one number."""
    if model.dialect is None:
        return
    may_be_many = is_declared(model)
    for name, weight in model.weights.items():
        match = "scale" in name and _SCALE.fullmatch(name)
        if match and (weight.count == 1 or may_be_many):
            yield CacheScale(weight, match["attention"], match["kind"])


def scale_names(model: Model) -> list[str]:
    """The scales that are surely the cache's. vLLM fails on them in a model that is unquantized."""
    is_sure = is_declared(model)
    return [
        weight.name
        for weight, attention, kind in scales(model)
        if is_sure or weight.name != f"{attention}.{kind}_scale"
    ]


def renamed(weight: Weight, model: Model, dialect: Dialect) -> Weight:
    """A plain tensor as `dialect` stores it, which is as it was unless it is such a scale."""
    match = weight.count == 1 and _SCALE.fullmatch(weight.name)
    if not match or match["tail"] != "_scale" or model.dialect in (None, dialect):
        return weight
    name = scale_name(model, dialect, match["attention"], match["kind"])
    return replace(weight, data=replace(weight.data, name=name, shape=dialect.scalar_shape))


def scale_name(model: Model, dialect: Dialect, attention: str, kind: str) -> str:
    projection = f"{attention}.{kind}_proj"
    if isinstance(dialect, ModelOpt) and kind != "q" and f"{projection}.weight" in model.weights:
        return f"{projection}.{kind}_scale"
    return f"{attention}.{kind}_scale"


def attention_layers(model: Model) -> list[Attention]:
    """Those of the text model, which have a KV cache."""
    matches = filter(None, map(_KEYS.fullmatch, model.weights))
    return [
        Attention(match["attention"], int(match["layer"]), model.weights[match[0]])
        for match in matches
        if model.architecture.role(match[0]) is not Role.TOWER
        and not model.is_draft_layer(match[0])
    ]


def require_calibratable(model: Model, dialect: Dialect) -> None:
    """Refuses a model whose cache in a server would get other scales than its own."""
    config = text_config(model.source.config)
    layers = [attention.layer for attention in attention_layers(model)]
    if not dialect.holds_cache_scales:
        problem = f"the {dialect.name} dialect cannot declare them"
    elif config.get("kv_lora_rank"):
        problem = "it has latent attention, of which servers cache no keys and values"
    elif config.get("num_kv_shared_layers"):
        problem = "some of its layers read another layer's cache"
    elif not layers:
        problem = "it has no attention layers under names for which servers load scales"
    elif len({*layers}) < len(layers):
        problem = "it has several attention layers with one number"
    else:
        return
    raise CheckpointError(
        f"--kv-cache cannot make scales for {model.source.label}: {problem}",
        code=Code.UNIMPLEMENTED,
    )


def named_like(original: Model, model: Model) -> Model:
    """`original`, with each single scale under the name and in the shape that `model` gives it."""

    def singles(owner: Model) -> dict[tuple[str, ...], Weight]:
        matches = (_SCALE.fullmatch(name) for name in owner.weights if "scale" in name)
        found = {match.groups(): owner.weights[match[0]] for match in matches if match}
        return {key: weight for key, weight in found.items() if weight.count == 1}

    result, wanted = copy.copy(original), singles(model)
    result.weights = dict(original.weights)
    for key, weight in singles(original).items():
        if like := wanted.get(key):
            del result.weights[weight.name]
            result.weights[like.name] = replace(weight, name=like.name, shape=like.shape)
    return result


def declare(model: Model, dialect: Dialect, config: Json, side_files: dict[str, Json]) -> list[str]:
    """Adds the source's cache to the configs of a result in `dialect`, or returns a warning."""
    scheme = declared_scheme(model)
    if not scheme:
        return []
    if dialect is model.dialect and dialect.name == DEFAULT_DIALECT:
        config["kv_cache_scheme"] = scheme
    elif is_plain_fp8(model) and dialect.holds_cache_scales:
        declare_fp8(dialect, config, side_files)
    else:
        return ["the KV cache's scales are copied, but the new config does not use them"]
    return []


def declare_fp8(dialect: Dialect, config: Json, side_files: dict[str, Json]) -> None:
    if isinstance(dialect, ModelOpt):
        config["kv_cache_scheme"] = dict(_FP8)
        side_files[MODELOPT_CONFIG]["quantization"]["kv_cache_quant_algo"] = "FP8"
    else:
        config["kv_cache_scheme"] = {**_FP8, "strategy": "tensor", "symmetric": True}


def declared_scheme(model: Model) -> object:
    config = model.source.quantization
    return config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")


def is_plain_fp8(model: Model) -> bool:
    """Whether the cache is FP8 with one scale for each layer's keys, and one for its values."""
    scheme = declared_scheme(model)
    if isinstance(scheme, dict):
        is_fp8 = _FP8.items() <= {"dynamic": False, **scheme}.items()
    else:
        is_fp8 = str(scheme).upper() == "FP8"
    has_offsets = any(name.endswith(_OFFSETS) for name in model.weights)
    return is_fp8 and not has_offsets and all(scale.weight.count == 1 for scale in scales(model))

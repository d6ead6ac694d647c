"""NVIDIA ModelOpt, which vLLM, SGLang and TensorRT-LLM load. Its global scales multiply."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from ferrule.checkpoint.dialects.base import (
    Contents,
    Declaration,
    Dialect,
    Suffixes,
    malformed,
    strings,
    unquantized,
)
from ferrule.checkpoint.dialects.comfyui import LAYERS_KEY
from ferrule.checkpoint.dialects.patterns import parts_or_glob
from ferrule.checkpoint.files.companions import MODELOPT_CONFIG
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.files.source import Source
from ferrule.checkpoint.findings import UnreadableError
from ferrule.checkpoint.model.families import expert_layer, is_expert
from ferrule.checkpoint.model.weight import Packing
from ferrule.core.dtypes import UINT8
from ferrule.core.errors import CheckpointError, Code
from ferrule.quant.formats import (
    E4M3,
    E8M0,
    FP8,
    FP8_BLOCK,
    FP8_CHANNEL,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
)
from ferrule.quant.storage import SWIZZLE_TILE

_BLOCKS = [FP8_BLOCK, FP8_BLOCK._replace(scale=E8M0)]
_MIXED = "MIXED_PRECISION"
_ALGORITHMS = {
    "NVFP4": [NVFP4],
    "W4A16_NVFP4": [NVFP4],
    "FP8": [FP8],
    "FP8_PER_CHANNEL_PER_TOKEN": [FP8_CHANNEL],
    **dict.fromkeys(("FP8_PB_WO", "FP8_PB", "FP8_BLOCK_SCALES"), _BLOCKS),
    "MXFP8": [MXFP8],
    **{name: [MXFP4] for name in ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")},
    _MIXED: [NVFP4, FP8, FP8_CHANNEL, *_BLOCKS, MXFP8],
}
_CALIBRATED = ("NVFP4", "FP8")
WEIGHT_ONLY = ("W4A16_NVFP4", "FP8_PB_WO", "W4A16_MXFP4")
# Exporters and loaders disagree on which of these a module's name begins with.
_PREFIX = re.compile(r"^((model|language_model)\.)+")
# The families whose stacked experts are `[experts, in, out]`.
_TRANSPOSING_FAMILIES = (None, "gpt_oss", "llama4", "llama4_text")


class ModelOpt(Dialect):
    name = "modelopt"
    writes = (NVFP4,)
    wider = FP8
    holds_cache_scales = True
    spellings = (
        Suffixes("", "_scale", "_scale_2", "input_scale"),
        Suffixes("", "_weight_scale", "_weight_scale_2"),  # Stacked experts.
        Suffixes("", "_scale_inv"),  # Layers that were FP8 before the export.
        Suffixes("", ".scale"),
    )

    def recognizes(self, tensor: TensorInfo) -> bool:
        return tensor.name.endswith(("weight_scale_2", "_proj_weight_scale"))

    def needs_input_scale(self, format: Format) -> bool:
        return format == FP8

    def has_quantized_inputs(self, config: Json) -> Callable[[str], bool]:
        algorithm = algorithms(config)
        return lambda module: algorithm(module) not in WEIGHT_ONLY

    def settings(self, source: Source) -> Json:
        config = source.quantization or source.header_object("quantization_config")
        found = {"model_type": source.config.get("model_type")}
        # Only the step that can swizzle a file writes these keys to its header.
        marks = ("quantization_config", LAYERS_KEY)
        if any(key in shard.metadata for shard in source.shards for key in marks):
            found["scale_layout"] = _evident_layout(source.tensors)
        return {**found, **config} if config else {}

    def packing(self, data: TensorInfo, scale: TensorInfo, settings: Json) -> Packing:
        if len(data.shape) == 3 and scale.name.endswith("_weight_scale"):
            return Packing(transposed=_is_transposed(data, scale, settings.get("model_type")))
        layout = settings.get("scale_layout", "compact")
        if scale.dtype is not E4M3 or layout == "compact":
            return Packing()
        if layout != "swizzled":
            raise UnreadableError(
                "config",
                "is from ModelOpt's single-file export, which does not record whether it swizzled "
                'the scales; write {"quantization_config": {"quant_method": "modelopt", '
                '"scale_layout": "swizzled"}}, or "compact", to config.json beside the file',
            )
        return Packing(swizzled=True)

    def declaration(self, config: Json) -> Declaration:
        nested = config.get("quantization")
        config = nested if isinstance(nested, dict) else config
        overall = _read_algorithm(config)
        layers = _read_layers(config) if overall == _MIXED else {}
        algorithm = algorithms(config)
        used = [*dict.fromkeys(layers.values())] or [overall]
        is_calibrated = bool(config.get("quant_algo")) and not _has_only_weights(config)
        return Declaration(
            lambda module: _ALGORITHMS.get(algorithm(module) or "", []),
            [format for name in (*used, overall) for format in _ALGORITHMS[name]],
            any(name not in WEIGHT_ONLY for name in used),
            lambda module: is_calibrated and algorithm(module) in _CALIBRATED,
        )

    def config(self, contents: Contents) -> Json:
        return {
            "quant_method": self.name,
            **_algorithm(contents),
            "ignore": _excluded(contents),
        }

    def side_files(self, contents: Contents) -> dict[str, Json]:
        quantization = {
            **_algorithm(contents),
            "kv_cache_quant_algo": None,
            "exclude_modules": _excluded(contents),
        }
        return {MODELOPT_CONFIG: {"producer": {"name": "ferrule"}, "quantization": quantization}}


def algorithms(config: Json) -> Callable[[str], str | None]:
    """The `quant_algo` of each module, or None where it is declared unquantized."""
    nested = config.get("quantization")
    config = nested if isinstance(nested, dict) else config
    overall = _read_algorithm(config)
    skipped = parts_or_glob(strings(config, "ignore", "exclude_modules"))
    layers = _read_layers(config) if overall == _MIXED else {}

    def algorithm(module: str) -> str | None:
        if skipped(module):
            return None
        if not layers:
            return overall
        # Experts may be listed by their parent.
        name = _PREFIX.sub("", module)
        while name and name not in layers:
            name = name.rpartition(".")[0]
        return layers.get(name)

    return algorithm


def _read_algorithm(entry: Json) -> str:
    name = str(entry.get("quant_algo") or "NVFP4").upper()
    if name not in _ALGORITHMS:
        raise CheckpointError(
            f"quant_algo is {name}; Ferrule reads {', '.join(_ALGORITHMS)}",
            code=Code.UNIMPLEMENTED,
        )
    if _ALGORITHMS[name] == [NVFP4] and entry.get("group_size") not in (None, 16):
        raise malformed("group_size", entry["group_size"], "16 for NVFP4")
    return name


def _read_layers(config: Json) -> dict[str, str]:
    """The algorithm of each module of a mixed checkpoint. A module that is absent is plain."""
    layers = config.get("quantized_layers") or {}
    if not isinstance(layers, dict) or not all(isinstance(e, dict) for e in layers.values()):
        raise malformed("quantized_layers", layers, "an object of objects")
    return {
        _PREFIX.sub("", module): _read_algorithm(entry)
        for module, entry in layers.items()
        if entry.get("quant_algo")
    }


def _has_only_weights(config: Json) -> bool:
    """Whether the groups, which config.json has beside the algorithm, quantize no inputs."""
    groups = config.get("config_groups")
    if not isinstance(groups, dict) or not groups:
        return False
    return not any(isinstance(g, dict) and g.get("input_activations") for g in groups.values())


def _evident_layout(tensors: Mapping[str, TensorInfo]) -> str:
    """Swizzling pads all scales to whole tiles, which shows unless every matrix fills its tiles."""
    height, width = SWIZZLE_TILE
    layouts = set()
    for name, scale in tensors.items():
        data = tensors.get(name.removesuffix("_scale"))
        if data and data.dtype is UINT8 and len(data.shape) == len(scale.shape) == 2:
            if scale is not data and (scale.shape[0] % height or scale.shape[1] % width):
                layouts.add("compact")
            elif scale.shape[0] > data.shape[0]:
                layouts.add("swizzled")
    return layouts.pop() if len(layouts) == 1 else "unknown"


def _is_transposed(data: TensorInfo, scale: TensorInfo, family: object) -> bool:
    """Whether stacked experts were quantized as `[out, in]`, and then turned to `[in, out]`."""
    experts, rows, columns = data.shape
    if scale.dtype.bits == 8:
        return scale.dtype is E4M3 and scale.shape == (experts, rows // 8, columns)
    if scale.shape == (experts, columns) and rows != columns:
        return True
    has_no_blocks = scale.count in (1, experts) or scale.shape == (experts, columns)
    return has_no_blocks and family in _TRANSPOSING_FAMILIES


def _algorithm(contents: Contents) -> Json:
    def entry(module: str, format: Format) -> Json:
        if format == FP8:
            return {"quant_algo": "FP8"}
        # Plain NVFP4 quantizes activations too, and needs an input_scale.
        name = "NVFP4" if module in contents.calibrated_inputs else "W4A16_NVFP4"
        return {"quant_algo": name, "group_size": 16}

    layers = {module: entry(module, format) for module, format in contents.quantized.items()}
    first, *others = layers.values()
    if all(other == first for other in others):
        return first
    # ModelOpt lists a layer's experts by their parent.
    listed = {expert_layer(m) if is_expert(m) else m: entry for m, entry in layers.items()}
    return {"quant_algo": _MIXED, "quantized_layers": listed}


def _excluded(contents: Contents) -> list[str]:
    # vLLM also excludes any module that merely contains an entry, as `mlp.gate_up_proj` contains
    # a router's `mlp.gate`. A one-letter character class keeps such an entry to its own module.
    siblings = {
        module[:end]
        for module in contents.quantized
        for end in range(module.rfind("."), len(module))
    }
    return [f"{m[:-1]}[{m[-1]}]" if m in siblings else m for m in unquantized(contents)]

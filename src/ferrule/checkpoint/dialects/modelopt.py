"""NVIDIA ModelOpt, which vLLM, SGLang and TensorRT-LLM load. Its global scales multiply."""

from __future__ import annotations

from ferrule.checkpoint.dialects.base import (
    Contents,
    Declaration,
    Dialect,
    Suffixes,
    malformed,
    strings,
    unquantized,
)
from ferrule.checkpoint.dialects.patterns import parts_or_glob
from ferrule.checkpoint.files.companions import MODELOPT_CONFIG
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.core.errors import CheckpointError, Code
from ferrule.quant.formats import FP8, FP8_BLOCK, FP8_CHANNEL, MXFP8, NVFP4

_ALGORITHMS = {
    "NVFP4": [NVFP4],
    "W4A16_NVFP4": [NVFP4],
    "FP8": [FP8],
    "FP8_PER_CHANNEL_PER_TOKEN": [FP8_CHANNEL],
    "FP8_PB_WO": [FP8_BLOCK],
    "MXFP8": [MXFP8],
    "MIXED_PRECISION": [NVFP4, FP8, FP8_CHANNEL, FP8_BLOCK, MXFP8],
}


class ModelOpt(Dialect):
    name = "modelopt"
    writes = (NVFP4,)
    spellings = (Suffixes("", "_scale", "_scale_2", "input_scale"),)

    def recognizes(self, tensor: TensorInfo) -> bool:
        return tensor.name.endswith("weight_scale_2")

    def declaration(self, config: Json) -> Declaration:
        nested = config.get("quantization")
        config = nested if isinstance(nested, dict) else config
        algorithm = str(config.get("quant_algo") or "NVFP4").upper()
        if algorithm not in _ALGORITHMS:
            raise CheckpointError(
                f"quant_algo is {algorithm}; Ferrule reads {', '.join(_ALGORITHMS)}",
                code=Code.UNIMPLEMENTED,
            )
        formats = _ALGORITHMS[algorithm]
        if formats == [NVFP4] and config.get("group_size") not in (None, 16):
            raise malformed("group_size", config["group_size"], "16 for NVFP4")
        skipped = parts_or_glob(strings(config, "ignore", "exclude_modules"))
        inputs = algorithm not in ("W4A16_NVFP4", "FP8_PB_WO")
        return Declaration(lambda module: [] if skipped(module) else formats, formats, inputs)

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


def _algorithm(contents: Contents) -> Json:
    # Plain NVFP4 quantizes activations too, and needs an input_scale for every module.
    name = "NVFP4" if contents.calibrated_inputs else "W4A16_NVFP4"
    return {"quant_algo": name, "group_size": 16}


def _excluded(contents: Contents) -> list[str]:
    # vLLM also excludes any module that merely contains an entry, as `mlp.gate_up_proj` contains
    # a router's `mlp.gate`. A one-letter character class keeps such an entry to its own module.
    siblings = {
        module[:end]
        for module in contents.quantized
        for end in range(module.rfind("."), len(module))
    }
    return [f"{m[:-1]}[{m[-1]}]" if m in siblings else m for m in unquantized(contents)]

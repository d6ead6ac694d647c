"""`quant_method: "fp8"`, as DeepSeek and Qwen publish. Its `weight_scale_inv` multiplies."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.checkpoint.dialects.base import (
    Contents,
    Declaration,
    Dialect,
    Suffixes,
    block_of,
    strings,
    unquantized,
)
from ferrule.checkpoint.dialects.patterns import parts_or_glob
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.files.source import Source
from ferrule.checkpoint.model.families import is_expert
from ferrule.core.dtypes import DType
from ferrule.quant.formats import E2M1, E4M3, E8M0, FLOAT32, FP8, FP8_BLOCK, MXFP4, Format


class Fp8(Dialect):
    name = "fp8"
    writes: Sequence[Format] = (FP8_BLOCK,)
    # The last two are DeepSeek's own code's, which V4 is published in, and Mistral's.
    spellings = tuple(
        Suffixes("", scale) for scale in ("_scale_inv", "_scale", ".scale", ".qscale_weight")
    )
    always_quantizes_inputs = True

    def nearest(self, format: Format) -> Format:
        keeps_block = format.has_2d_blocks and format.element == E4M3
        return Format(E4M3, format.block, FLOAT32) if keeps_block else FP8_BLOCK

    def recognizes(self, tensor: TensorInfo) -> bool:
        return super().recognizes(tensor) or tensor.name.endswith(".qscale_weight")

    def settings(self, source: Source) -> Json:
        # DeepSeek-V4 says outside its quantization_config that the experts are MXFP4.
        default = "fp4" if source.config.get("model_type") == "deepseek_v4" else None
        experts = source.config.get("expert_dtype", default)
        return source.quantization and {"expert_dtype": experts, **source.quantization}

    def element(self, data: TensorInfo, declared: Sequence[Format]) -> DType:
        is_packed = data.dtype.name == "int8" and MXFP4 in declared
        return E2M1 if is_packed else super().element(data, declared)

    def declaration(self, config: Json) -> Declaration:
        skipped = parts_or_glob(strings(config, "modules_to_not_convert", "ignored_layers"))
        formats = self._formats(config)
        experts = [MXFP4, *formats] if config.get("expert_dtype") == "fp4" else formats

        def declared(module: str) -> list[Format]:
            if skipped(module):
                return []
            return experts if is_expert(module) else formats

        is_static = config.get("activation_scheme") == "static"
        return Declaration(declared, experts, True, lambda module: is_static)

    def _formats(self, config: Json) -> list[Format]:
        if "weight_block_size" not in config:
            return [FP8_BLOCK, FP8]  # transformers' default, and vLLM's.
        if config["weight_block_size"] is None:
            return [FP8]
        block = block_of(config["weight_block_size"], "weight_block_size")
        return [Format(E4M3, block, FLOAT32), Format(E4M3, block, E8M0)]

    def config(self, contents: Contents) -> Json:
        skipped = unquantized(contents)
        return {
            "quant_method": self.name,
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(next(iter(contents.quantized.values())).block),
            "modules_to_not_convert": skipped,
            "ignored_layers": skipped,  # vLLM's name for it.
        }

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
from ferrule.quant.formats import E4M3, E8M0, FLOAT32, FP8, FP8_BLOCK, Format


class Fp8(Dialect):
    name = "fp8"
    writes: Sequence[Format] = (FP8_BLOCK,)
    spellings = (Suffixes("", "_scale_inv"), Suffixes("", "_scale"))
    always_quantizes_inputs = True

    def nearest(self, format: Format) -> Format:
        keeps_block = format.has_2d_blocks and format.element == E4M3
        return Format(E4M3, format.block, FLOAT32) if keeps_block else FP8_BLOCK

    def declaration(self, config: Json) -> Declaration:
        skipped = parts_or_glob(strings(config, "modules_to_not_convert", "ignored_layers"))
        formats = self._formats(config)
        return Declaration(lambda module: [] if skipped(module) else formats, formats, True)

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

"""`quant_method: "mxfp4"`, gpt-oss's: only the experts, stacked, as `_blocks` and `_scales`."""

from __future__ import annotations

from ferrule.checkpoint.dialects.base import (
    Contents,
    Declaration,
    Dialect,
    ReadOnlyDialect,
    Suffixes,
    strings,
    unquantized,
)
from ferrule.checkpoint.dialects.patterns import parts_or_glob
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.files.source import Source
from ferrule.checkpoint.model.families import stack_layer
from ferrule.quant.formats import MXFP4


class Mxfp4(Dialect):
    name = "mxfp4"
    writes = (MXFP4,)
    spellings = (Suffixes("_blocks", "_scales"),)
    stacks_experts = True

    def recognizes(self, tensor: TensorInfo) -> bool:
        return tensor.dtype.name == "uint8" and tensor.name.endswith("_blocks")

    def declaration(self, config: Json) -> Declaration:
        skipped = parts_or_glob(strings(config, "modules_to_not_convert"))
        return Declaration(lambda module: [] if skipped(module) else [MXFP4], [MXFP4])

    def config(self, contents: Contents) -> Json:
        # transformers asks about the module that holds a layer's two stacks.
        layers = {*map(stack_layer, contents.dense_stacks)} - {
            *map(stack_layer, contents.quantized)
        }
        skipped = sorted({*unquantized(contents), *layers})
        return {"quant_method": self.name, "modules_to_not_convert": skipped}


class GptOssOriginal(ReadOnlyDialect):
    """The same bytes for OpenAI's own code, whose config is silent on them.

    There the unquantized experts are `[experts, out, in]`, so nothing is transposed.
    """

    name = "gpt-oss"
    spellings = (Suffixes(".blocks", ".scales"),)

    def recognizes(self, tensor: TensorInfo) -> bool:
        return tensor.dtype.name == "uint8" and tensor.name.endswith("weight.blocks")

    def settings(self, source: Source) -> Json:
        return {"quant_method": self.name}

    def declaration(self, config: Json) -> Declaration:
        return Declaration(lambda module: [MXFP4], [MXFP4])

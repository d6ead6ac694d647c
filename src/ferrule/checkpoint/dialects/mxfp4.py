"""`quant_method: "mxfp4"`, gpt-oss's: only the experts, stacked, as `_blocks` and `_scales`."""

from __future__ import annotations

from ferrule.checkpoint.dialects.base import (
    Contents,
    Declaration,
    Dialect,
    Suffixes,
    strings,
    unquantized,
)
from ferrule.checkpoint.dialects.patterns import parts_or_glob
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.safetensors import TensorInfo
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
        return {"quant_method": self.name, "modules_to_not_convert": unquantized(contents)}

"""`quant_method: "mxfp8"`: the fp8 dialect with a byte of exponent for every 32 values."""

from __future__ import annotations

from ferrule.checkpoint.dialects.base import Contents
from ferrule.checkpoint.dialects.fp8 import Fp8
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.quant.formats import MXFP8, Format


class Mxfp8(Fp8):
    name = "mxfp8"
    writes = (MXFP8,)

    def nearest(self, format: Format) -> Format:
        return MXFP8

    def recognizes(self, tensor: TensorInfo) -> bool:
        return tensor.dtype.bits == 8 and super().recognizes(tensor)

    def _formats(self, config: Json) -> list[Format]:
        return super()._formats({"weight_block_size": [1, 32], **config})[::-1]

    def config(self, contents: Contents) -> Json:
        return {**super().config(contents), "scale_fmt": "ue8m0"}

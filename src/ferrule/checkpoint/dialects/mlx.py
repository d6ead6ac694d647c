"""MLX's mxfp4, nvfp4 and mxfp8 modes: codes in uint32 words, the first in the lowest bits."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.checkpoint.dialects.base import Declaration, ReadOnlyDialect, Suffixes, malformed
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.model.weight import Packing
from ferrule.core.dtypes import DType
from ferrule.core.errors import CheckpointError, Code
from ferrule.quant.formats import MXFP4, MXFP8, NVFP4, Format

_MODES = {format.name: format for format in (MXFP4, NVFP4, MXFP8)}


class Mlx(ReadOnlyDialect):
    name = "mlx"
    spellings = (Suffixes("", ".scales", ".global_scale"),)
    has_untyped_scales = True
    may_omit_global_scale = True

    def recognizes(self, tensor: TensorInfo) -> bool:
        """Never: MXFP8 and an NVFP4 matrix of half its width can only be told apart by a config."""
        return False

    def declaration(self, config: Json) -> Declaration:
        default = _format(config, "the model")
        layers = {
            module: [_format(entry, module)] if entry else []
            for module, entry in config.items()
            if isinstance(entry, dict) or entry is False
        }
        return Declaration(lambda module: layers.get(module, [default]), [default])

    def element(self, data: TensorInfo, declared: Sequence[Format]) -> DType:
        return declared[0].element if data.dtype.name == "uint32" else data.dtype

    def packing(self, data: TensorInfo, scale: TensorInfo, settings: Json) -> Packing:
        return Packing(holds_amax=True)


def _format(entry: Json, subject: str) -> Format:
    mode = str(entry.get("mode", "affine"))
    if mode not in _MODES:
        raise CheckpointError(
            f"{subject} is quantized in MLX's {mode:.40} mode; Ferrule reads {', '.join(_MODES)}",
            code=Code.UNIMPLEMENTED,
        )
    format = _MODES[mode]
    for key, expected in (("bits", format.element.bits), ("group_size", format.block[1])):
        if entry.get(key) not in (None, expected):
            raise malformed(key, entry[key], f"{expected} for {mode}")
    return format

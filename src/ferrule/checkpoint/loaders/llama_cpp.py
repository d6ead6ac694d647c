"""What llama.cpp's converter to GGUF accepts."""

from __future__ import annotations

from collections.abc import Iterator

from ferrule.checkpoint.dialects.compressed_tensors import CompressedTensors
from ferrule.checkpoint.loaders.base import Description, Limitation, Loader
from ferrule.quant.formats import FP8_CHANNEL, NVFP4

_REMEDY = "quantize with --recipe nvfp4 alone, which it keeps in four bits"


class LlamaCpp(Loader):
    name = title = "llama.cpp"
    dialects = ("compressed-tensors", "modelopt", "fp8", "mxfp4")

    def checkpoint_limitations(self, checkpoint: Description) -> Iterator[Limitation]:
        if not isinstance(checkpoint.dialect, CompressedTensors):
            return
        formats = checkpoint.dialect.declaration(checkpoint.config).all_formats
        if len(formats) > 1 and {*formats} != {NVFP4}:
            reason = "llama.cpp refuses a config with several groups, unless all are nvfp4"
            yield Limitation(reason, remedy=_REMEDY)
        elif formats and not (formats[0] in (NVFP4, FP8_CHANNEL) or formats[0].has_2d_blocks):
            reason = f"llama.cpp refuses {formats[0].name} in the {checkpoint.dialect.name} dialect"
            yield Limitation(reason, remedy=_REMEDY)

    def cautions(self, checkpoint: Description) -> Iterator[str]:
        if any(w.format and not w.format.is_packed for w in checkpoint.weights):
            yield "llama.cpp's converter expands FP8 weights; it keeps nvfp4 in four bits"

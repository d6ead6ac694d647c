"""The on-disk conventions of quantized checkpoints, one module each."""

from __future__ import annotations

from ferrule.checkpoint.dialects.base import Dialect
from ferrule.checkpoint.dialects.comfyui import LAYERS_KEY, ComfyUI
from ferrule.checkpoint.dialects.compressed_tensors import CompressedTensors
from ferrule.checkpoint.dialects.fp8 import Fp8
from ferrule.checkpoint.dialects.mlx import Mlx
from ferrule.checkpoint.dialects.modelopt import ModelOpt
from ferrule.checkpoint.dialects.mxfp4 import GptOssOriginal, Mxfp4
from ferrule.checkpoint.dialects.mxfp8 import Mxfp8
from ferrule.checkpoint.files.source import Source
from ferrule.core.errors import CheckpointError, Code

#: Where no config says which, the last that recognizes a tensor is taken.
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (CompressedTensors(), Fp8(), Mxfp8(), ModelOpt(), Mxfp4())
}
_COMFYUI, _GPT_OSS = ComfyUI(), GptOssOriginal()
_READ_ONLY: dict[str, Dialect] = {dialect.name: dialect for dialect in (_COMFYUI, _GPT_OSS, Mlx())}
DEFAULT_DIALECT = CompressedTensors.name
_ALIASES = {
    "compressed_tensors": DEFAULT_DIALECT,
    "sparseml": DEFAULT_DIALECT,
    **dict.fromkeys(("modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), ModelOpt.name),
}


def named(name: str) -> Dialect:
    found = DIALECTS.get(_ALIASES.get(name.lower(), name.lower()))
    if name.lower() in _READ_ONLY:
        raise CheckpointError(
            f"Ferrule only reads the {name} dialect; it writes {', '.join(DIALECTS)}",
            code=Code.UNIMPLEMENTED,
        )
    if found is None:
        raise CheckpointError(
            f"{name!r} is not a dialect that Ferrule knows; there are {', '.join(DIALECTS)}",
            code=Code.UNIMPLEMENTED,
        )
    return found


def detect(source: Source) -> Dialect | None:
    """The dialect that the config names, or else the one that the tensors are named in."""
    tensors = source.tensors.values()
    config = source.quantization or source.header_object("quantization_config")
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
    # These two mark their tensors, which outranks a config that was left beside them. They are
    # never made from compressed-tensors, so there it is the marks that were left.
    for marked in (_COMFYUI, _GPT_OSS):
        if method != DEFAULT_DIALECT and any(map(marked.recognizes, tensors)):
            return marked
    if method:
        try:
            return _READ_ONLY.get(str(method)) or named(str(method))
        except CheckpointError as error:
            raise CheckpointError(
                f"{source.label}: quant_method {error}", code=error.code
            ) from None
    if source.header_object(LAYERS_KEY).get("layers"):
        return _COMFYUI  # ModelOpt writes this list only beside a quantization_config.
    for dialect in reversed(DIALECTS.values()):
        if any(map(dialect.recognizes, tensors)):
            return dialect
    return None

"""ComfyUI's single files. They have ModelOpt's names and shapes, and other bytes.

Block scales are swizzled, and the first FP4 code is in the high nibble. Each layer's format is JSON
in a `.comfy_quant` tensor or in the header. Older files have FP8 with a `.scale_weight`.
"""

from __future__ import annotations

from ferrule.checkpoint.dialects.base import Declaration, ReadOnlyDialect, Suffixes, malformed
from ferrule.checkpoint.files.io import read_whole
from ferrule.checkpoint.files.json_io import Json, parse_object
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.files.source import Source
from ferrule.checkpoint.model.weight import Packing
from ferrule.core.dtypes import UINT8
from ferrule.core.errors import CheckpointError, Code
from ferrule.quant.formats import E5M2, FP8, MXFP8, NVFP4, Format

#: The key in a header's metadata that lists the quantized layers.
LAYERS_KEY = "_quantization_metadata"
MARKER = ".comfy_quant"
_OLD_SCALE = ".scale_weight"
_MAX_MARKER_BYTES = 1 << 16
_FORMATS = {
    "float8_e4m3fn": FP8,
    "float8_e5m2": FP8._replace(element=E5M2),
    "mxfp8": MXFP8,
    "nvfp4": NVFP4,
}
# Any other option, such as a rotation, may change what the codes mean.
_HARMLESS = ("format", "full_precision_matrix_mult", "group_size", "orig_dtype", "orig_shape")


class ComfyUI(ReadOnlyDialect):
    name = "comfyui"
    spellings = (Suffixes("", "_scale", "_scale_2"), Suffixes("", _OLD_SCALE))
    has_untyped_scales = True

    def recognizes(self, tensor: TensorInfo) -> bool:
        return is_marker(tensor.name)

    def settings(self, source: Source) -> Json:
        layers = {}
        for name, tensor in source.tensors.items():
            if name.endswith(MARKER):
                layers[name.removesuffix(MARKER)] = _read_marker(tensor)
            elif name.endswith(_OLD_SCALE):
                layers.setdefault(name.removesuffix(_OLD_SCALE), {"format": "float8_e4m3fn"})
        listed = source.header_object(LAYERS_KEY).get("layers", {})
        if not isinstance(listed, dict):
            raise CheckpointError(f"{source.label}: the layers of {LAYERS_KEY} are not an object")
        return {"layers": layers | listed}

    def declaration(self, config: Json) -> Declaration:
        layers = {module: _format(module, entry) for module, entry in config["layers"].items()}

        def declared(module: str) -> list[Format]:
            # The header may leave out a prefix such as `model.diffusion_model`.
            while module and module not in layers:
                module = module.partition(".")[2]
            return [layers[module]] if module in layers else []

        return Declaration(declared, [*dict.fromkeys(layers.values())])

    def packing(self, data: TensorInfo, scale: TensorInfo, settings: Json) -> Packing:
        return Packing(high_nibble_first=data.dtype is UINT8, swizzled=scale.dtype.bits == 8)


def is_marker(name: str) -> bool:
    """Whether it marks a layer, or in older files the whole model, as quantized."""
    return name.endswith((MARKER, ".scaled_fp8")) or name == "scaled_fp8"


def _read_marker(tensor: TensorInfo) -> Json:
    what = f"{tensor.name} in {tensor.path}"
    if tensor.size > _MAX_MARKER_BYTES:
        raise CheckpointError(f"{what} is too large to describe a layer")
    return parse_object(read_whole(tensor).tobytes(), what)


def _format(module: str, entry: object) -> Format:
    options = entry if isinstance(entry, dict) else {"format": entry}
    name = str(options.get("format"))
    unknown = [key for key, value in options.items() if value and key not in _HARMLESS]
    if name not in _FORMATS or unknown:
        form = f"{name:.40} with {unknown[0]:.40}" if unknown else f"{name:.40}"
        raise CheckpointError(
            f"{module} is marked as {form}; of ComfyUI's formats Ferrule reads plain "
            f"{', '.join(_FORMATS)}",
            code=Code.UNIMPLEMENTED,
        )
    format = _FORMATS[name]
    if format.has_blocks and options.get("group_size") not in (None, format.block[1]):
        raise malformed("group_size", options["group_size"], f"{format.block[1]} for {name}")
    return format

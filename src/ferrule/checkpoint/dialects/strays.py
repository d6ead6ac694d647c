"""Tensors that belong to no weight that was read, and that are no plain weights either."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.findings import Finding
from ferrule.quant.formats import E8M0

WEIGHT = re.compile(r"(.*\.)?(weight|\w+_proj)", re.DOTALL)
_SCALE = re.compile(
    r"(weight|gate_up_proj|down_proj)(_weight)?_(scale|scales|scale_inv|scale_2|global_scale)"
    r"|qscale_weight"
)
# The last part of a name that only one kind of quantization uses.
_FOREIGN = {
    **dict.fromkeys(("qweight", "qzeros"), "GPTQ, AWQ or SVDQuant"),
    **dict.fromkeys(("SCB", "quant_map", "bitsandbytes__nf4", "bitsandbytes__fp4"), "bitsandbytes"),
    "W_q": "HQQ",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "_weight_qdata": "torchao",
}
_CODE_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32")
_HINT = re.compile(r"scale|absmax|codebook")


def strays(tensors: Mapping[str, TensorInfo]) -> Iterator[Finding]:
    """Faults among `tensors`, which would otherwise all be taken for unquantized."""
    parts = {name: name.rpartition(".") for name in tensors}
    scales = {module: name for name, (module, _, leaf) in parts.items() if _HINT.search(leaf)}
    for name, tensor in tensors.items():
        module, _, leaf = parts[name]
        is_narrow = tensor.dtype.bits <= 8 and bool(tensor.dtype.exponent_bits)
        may_be_codes = len(tensor.shape) > 1 and (is_narrow or tensor.dtype.name in _CODE_TYPES)
        # A model may have a parameter of this name of its own, but not beside a weight.
        is_comfy_scale = leaf == "scale_weight" and f"{module}.weight" in tensors
        if leaf in _FOREIGN:
            message = f"is quantized by {_FOREIGN[leaf]}, which Ferrule does not read"
            yield Finding("error", "config", name, message)
        elif (
            _SCALE.fullmatch(leaf)
            or is_comfy_scale
            or (tensor.dtype is E8M0 and _HINT.search(leaf))
        ):
            message = "is a scale with no quantized weight that it could belong to"
            yield Finding("error", "scale", name, message)
        elif may_be_codes and module and module in scales and not _HINT.search(leaf):
            message = (
                f"is {tensor.dtype} beside {scales[module]}, so it is quantized, "
                "in a form that no config names or that Ferrule does not read"
            )
            yield Finding("error", "config", name, message)
        elif is_narrow and WEIGHT.fullmatch(name):
            yield Finding("error", "scale", name, f"is {tensor.dtype}, and has no scale")

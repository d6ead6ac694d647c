"""Tensors that belong to no weight that was read, and that are no plain weights either."""

from __future__ import annotations

import re
from collections import defaultdict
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
_BARE_HINT = re.compile(r"(scale|absmax|codebook)s?")
_CODES = re.compile(r"weight|_proj|kernel|code|pack|quant|block|data|(^|_)(q|q?w\d?)($|_)", re.I)
_BUFFER = re.compile(r"mask|bias")


def strays(tensors: Mapping[str, TensorInfo]) -> Iterator[Finding]:
    """Faults among `tensors`, which would otherwise all be taken for unquantized."""
    parts = {name: name.rpartition(".") for name in tensors}
    scales: dict[str, list[TensorInfo]] = defaultdict(list)
    for name, (module, _, leaf) in parts.items():
        if module and _HINT.search(leaf):
            scales[module].append(tensors[name])
    for name, tensor in tensors.items():
        module, _, leaf = parts[name]
        is_narrow = tensor.dtype.bits <= 8 and bool(tensor.dtype.exponent_bits)
        may_be_codes = len(tensor.shape) > 1 and (is_narrow or tensor.dtype.name in _CODE_TYPES)
        beside = scales.get(module, ()) if may_be_codes and not _HINT.search(leaf) else ()
        scale = next((s for s in beside if is_narrow or _may_scale(s, tensor)), None)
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
        elif scale:
            message = (
                f"is {tensor.dtype} beside {scale.name}, so it is quantized, "
                "in a form that no config names or that Ferrule does not read"
            )
            yield Finding("error", "config", name, message)
        elif is_narrow and WEIGHT.fullmatch(name):
            yield Finding("error", "scale", name, f"is {tensor.dtype}, and has no scale")


def _may_scale(scale: TensorInfo, integers: TensorInfo) -> bool:
    """Plain models have masks and tables of integers too, and parameters such as `logit_scale`."""
    leaf, scale_leaf = (tensor.name.rpartition(".")[2] for tensor in (integers, scale))
    if scale_leaf.startswith(f"{leaf}_") or scale_leaf.endswith(f"_{leaf}"):
        return True
    if _BUFFER.search(leaf):
        return False
    is_grid = len(scale.shape) > 1 or bool(_BARE_HINT.fullmatch(scale_leaf))
    return bool(_CODES.search(leaf)) or (is_grid and scale.count > 1)

"""How a checkpoint's loaders quantize the inputs of its quantized layers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from ferrule.checkpoint.dialects import modelopt
from ferrule.checkpoint.dialects.compressed_tensors import CompressedTensors, input_activations
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.model.weight import Weight
from ferrule.core.errors import CheckpointError, Code
from ferrule.quant import formats
from ferrule.quant.formats import E2M1, E4M3, E8M0, Format
from ferrule.quant.recipes import MX, NVFP4, Blockwise, Current, Recipe


class Inputs(NamedTuple):
    recipe: Recipe
    #: Whether the scale of the whole input is the stored one.
    is_static: bool = False


def declared_inputs(model: Model) -> Callable[[Weight], Inputs | None]:
    """Answers for each quantized weight of `model`."""
    dialect, declaration = model.dialect, model.declaration
    if not (dialect and declaration and declaration.quantizes_inputs):
        return lambda weight: None
    config = dialect.settings(model.source)
    if isinstance(dialect, CompressedTensors):
        return _by_groups(config)
    algorithm = modelopt.algorithms(config) if isinstance(dialect, modelopt.ModelOpt) else None

    def inputs(weight: Weight) -> Inputs | None:
        format, name = weight.format, algorithm(weight.module) if algorithm else ""
        assert format is not None
        is_static = declaration.has_static_inputs(weight.module)
        if algorithm is None:
            return Inputs(Current(E4M3), True) if is_static else Inputs(_fp8_inputs(format, config))
        if name in modelopt.WEIGHT_ONLY:
            return None
        if format in (formats.NVFP4, formats.FP8):
            return (
                Inputs(NVFP4() if format.is_packed else Current(E4M3), True) if is_static else None
            )
        if name == "W4A8_MXFP4_FP8":
            return Inputs(Current(E4M3), weight.input_scale is not None)
        return Inputs(MX(E2M1) if format.is_packed else _fp8_inputs(format, config))

    return inputs


def _fp8_inputs(format: Format, config: Json) -> Recipe:
    """Their blocks are as wide as the weight's. DeepSeek's FP4 experts go by the FP8 layers."""
    if format == formats.MXFP8:
        return MX(E4M3)
    width = formats.FP8_BLOCK.block[1] if format.is_packed else format.block[1]
    pow2 = format.scale is E8M0 or config.get("scale_fmt") == "ue8m0"
    return _blockwise(width or None, pow2)


@functools.cache
def _blockwise(width: int | None, pow2: bool) -> Recipe:
    return Blockwise(E4M3, (1, width), pow2=pow2)


def _by_groups(config: Json) -> Callable[[Weight], Inputs | None]:
    entry_of = input_activations(config)

    def inputs(weight: Weight) -> Inputs | None:
        entry = entry_of(weight.module)
        return None if entry is None else _read_entry(entry, weight.module)

    return inputs


def _read_entry(entry: Json, module: str) -> Inputs:
    bits, size = entry.get("num_bits", 8), entry.get("group_size")
    strategy = entry.get("strategy") or ("group" if size else "tensor")
    is_static = entry.get("dynamic", False) in (False, "local")
    if entry.get("type") == "float" and entry.get("symmetric", True) and bits in (4, 8):
        if bits == 4 and size == 16:
            return Inputs(NVFP4(), is_static)
        if bits == 8 and strategy == "tensor":
            return Inputs(Current(E4M3), is_static)
        if size == 32 and not is_static and "uint8" in str(entry.get("scale_dtype", "uint8")):
            return Inputs(MX(E2M1 if bits == 4 else E4M3, "threshold"))
        if bits == 8 and not is_static and strategy in ("token", "group"):
            return Inputs(_blockwise(size if strategy == "group" else None, False))
    raise CheckpointError(
        f"the inputs of {module} are declared as {entry!r:.200}, which is no recipe of Ferrule's",
        code=Code.UNIMPLEMENTED,
    )

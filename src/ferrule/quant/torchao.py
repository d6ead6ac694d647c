"""To and from torchao's `MXTensor` and `NVFP4Tensor`.

torchao's blocks follow the axis that is innermost in memory, so a colwise matrix here is the
transposed view of a rowwise one there.
"""

from __future__ import annotations

from typing import Any, Final

from ferrule.core.errors import Code, DeviceError, Error, ShapeError
from ferrule.core.extras import require
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant.formats import E2M1, E2M3, E3M2, E4M3
from ferrule.quant.ops.relayout import relayout
from ferrule.quant.recipes import MX, NVFP4, Recipe
from ferrule.quant.spec import QuantizedSpec
from ferrule.quant.storage import SWIZZLE_TILE

#: torchao's names for the types that PyTorch lacks.
_FP6: Final = {E2M3: "fp6_e2m3", E3M2: "fp6_e3m2"}
#: torchao shows each tile of swizzled scales as a matrix of this shape.
_TILE: Final = (32, 16)


def _modules() -> tuple[Any, Any, Any]:
    package = "torchao.prototype.mx_formats"
    mx, nvfp4 = (require(f"{package}.{n}_tensor", extra="torchao") for n in ("mx", "nvfp4"))
    return require("torch", extra="torch"), mx, nvfp4


def _check_storage(caller: str, data: Tensor, scale: Tensor) -> None:
    adapter_for(data).check_storage(data, f"{caller}: data")
    adapter_for(scale).check_storage(scale, f"{caller}: scale")


def to_torchao(spec: QuantizedSpec, data: Tensor, scale: Tensor, tensor_scale: Tensor) -> Any:
    format, storage, shape = spec.format, spec.storage, spec.shape_of(data)
    if not format.has_byte_scales:
        raise Error(f"to_torchao: the recipe is expected to be MX or NVFP4, but got {spec.label}")
    torch, mx, nvfp4 = _modules()
    if not isinstance(data, torch.Tensor):
        found = adapter_for(data).name
        raise DeviceError(f"to_torchao: data is expected to be a torch array, but is {found}'s")
    if len(shape) < 2 or (storage.colwise and len(shape) > 2):
        raise ShapeError(f"to_torchao: a {storage.layout} tensor of shape {shape} must be a matrix")
    _check_storage("to_torchao", data, scale)
    lines = shape[::-1] if storage.colwise else shape
    # torchao swizzles a stack of matrices only where each fills its tiles.
    whole_tiles = len(shape) == 2 or (lines[-2] % SWIZZLE_TILE[0] == 0 and spec.axis == -1)
    swizzled = storage.swizzled and whole_tiles
    options = (spec, "swizzled" if swizzled else "compact")
    _, scale = adapter_for(data).untraced(relayout, options, (data, scale))
    data, scale = (part.detach().view(torch.uint8) for part in (data, scale))
    if swizzled:
        blocks = lines[-1] // format.block[1]
        tiles = (-(-lines[-2] // SWIZZLE_TILE[0]), -(-blocks // SWIZZLE_TILE[1]))
        scale = scale.reshape(*lines[:-2], tiles[0] * _TILE[0], tiles[1] * _TILE[1])
    if storage.colwise and not storage.transposed:
        data, scale = data.t(), scale if swizzled else scale.t()
    data, scale = data.contiguous(), scale.contiguous()
    if storage.colwise:
        data, scale = data.t(), scale.t()
    dtype = spec.dtype.to("torch")
    if format.has_tensor_scale:
        factor = _as_factor(spec.tensor_scale_kind, tensor_scale).detach()
        factor = factor.reshape(() if factor.numel() == 1 else (-1, 1, 1))
        scale = scale.view(torch.float8_e4m3fn)
        return nvfp4.NVFP4Tensor(data, scale, 16, dtype, factor, is_swizzled_scales=swizzled)
    element = _FP6.get(format.element) or format.element.to("torch")
    data = data.view(element) if format.element.bits == 8 else data
    scale, preference = scale.view(torch.float8_e8m0fnu), mx.KernelPreference.EMULATED
    return mx.MXTensor(data, scale, element, 32, dtype, preference, None, swizzled)


def _as_factor(kind: str, tensor_scale: Tensor) -> Tensor:
    """torchao holds the number that multiplies NVFP4's block scales."""
    if kind == "amax":
        return tensor_scale / (E2M1.max * E4M3.max)
    return tensor_scale if kind == "global_scale" else 1 / tensor_scale


def parts_of(tensor: Any) -> dict[str, Any]:
    """The arguments of `Quantized.from_parts`."""
    _, mx, nvfp4 = _modules()
    recipe: Recipe
    global_scale = None
    if isinstance(tensor, mx.MXTensor):
        elements = {theirs: ours for ours, theirs in _FP6.items()}
        recipe = MX(elements.get(tensor.elem_dtype, tensor.elem_dtype))
    elif isinstance(tensor, nvfp4.NVFP4Tensor):
        recipe = NVFP4()
        global_scale = 1.0 if tensor.per_tensor_scale is None else tensor.per_tensor_scale
    else:
        raise Error(
            "from_torchao: the argument is expected to be an MXTensor or an NVFP4Tensor, "
            f"but got {type(tensor).__name__}"
        )
    width = recipe._format.block[1]
    if tensor.block_size != width:
        raise Error(f"from_torchao: block_size is expected to be {width}, not {tensor.block_size}")
    data, scale, swizzled = tensor.qdata, tensor.scale, tensor.is_swizzled_scales
    _check_storage("from_torchao", data, scale)
    colwise = data.ndim > 1 and data.stride(-2) < data.stride(-1)
    if colwise and data.ndim > 2:
        raise Error(
            "from_torchao: a transposed tensor must be a matrix; transpose it back first",
            code=Code.UNIMPLEMENTED,
        )
    if colwise:
        data, scale = data.t(), scale.t()
    scale = scale.reshape(-1) if swizzled else scale.reshape(*data.shape[:-1], scale.shape[-1])
    if colwise and not recipe._format.is_packed:
        data, scale = data.t().contiguous(), scale if swizzled else scale.t().contiguous()
    return {
        "data": data,
        "scale": scale,
        "recipe": recipe,
        "layout": "colwise" if colwise else "rowwise",
        "scale_layout": "swizzled" if swizzled else "compact",
        "dtype": tensor.orig_dtype,
        "global_scale": global_scale,
    }

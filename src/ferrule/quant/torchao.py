"""To and from torchao's `MXTensor` and `NVFP4Tensor`.

torchao's blocks follow the axis that is innermost in memory, so a colwise matrix here is the
transposed view of a rowwise one there.
"""

from __future__ import annotations

from typing import Any, Final

from ferrule.core.adapters import adapter_for
from ferrule.core.errors import Code, DeviceError, Error, ShapeError
from ferrule.core.extras import require
from ferrule.quant.arrays import check_storage
from ferrule.quant.form import form_of
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import MX, NVFP4, Recipe
from ferrule.quant.scheme import E2M1, E2M3, E3M2, SWIZZLE_TILE

#: torchao's names for the types that PyTorch lacks.
_FP6: Final = {E2M3: "fp6_e2m3", E3M2: "fp6_e3m2"}
#: torchao shows each tile of swizzled scales as a matrix of this shape.
_TILE: Final = (32, 16)


def _modules() -> tuple[Any, Any, Any]:
    package = "torchao.prototype.mx_formats"
    mx, nvfp4 = (require(f"{package}.{n}_tensor", extra="torchao") for n in ("mx", "nvfp4"))
    return require("torch", extra="torch"), mx, nvfp4


def _check_parts(caller: str, data: Any, scale: Any) -> None:
    check_storage(adapter_for(data), data, f"{caller}: data")
    check_storage(adapter_for(scale), scale, f"{caller}: scale")


def to_torchao(q: Quantized) -> Any:
    form, shape = form_of(q._key), q.shape
    if not form.scheme.has_byte_scales:
        raise Error(f"to_torchao: the recipe is expected to be MX or NVFP4, but got {form.label}")
    if (found := adapter_for(q.data).name) != "torch":
        raise DeviceError(f"to_torchao: data is expected to be a torch array, but is {found}'s")
    if len(shape) < 2 or (form.side.colwise and len(shape) > 2):
        raise ShapeError(f"to_torchao: a {q.layout} tensor of shape {shape} must be a matrix")
    torch, mx, nvfp4 = _modules()
    _check_parts("to_torchao", q.data, q.scale)
    lines = shape[::-1] if form.side.colwise else shape
    # torchao swizzles a stack of matrices only where each fills its tiles.
    whole_tiles = len(shape) == 2 or (lines[-2] % SWIZZLE_TILE[0] == 0 and form.axis == -1)
    swizzled = q.scale_layout == "swizzled" and whole_tiles
    q = q.with_scale_layout("swizzled" if swizzled else "compact")
    data, scale = (part.detach().view(torch.uint8) for part in (q.data, q.scale))
    if swizzled:
        blocks = lines[-1] // form.scheme.block[1]
        tiles = (-(-lines[-2] // SWIZZLE_TILE[0]), -(-blocks // SWIZZLE_TILE[1]))
        scale = scale.reshape(*lines[:-2], tiles[0] * _TILE[0], tiles[1] * _TILE[1])
    if form.side.colwise and not form.side.transposed:
        data, scale = data.t(), scale if swizzled else scale.t()
    data, scale = data.contiguous(), scale.contiguous()
    if form.side.colwise:
        data, scale = data.t(), scale.t()
    dtype = q.dtype.to("torch")
    if form.scheme.kind == "nvfp4":
        scale, factor = scale.view(torch.float8_e4m3fn), _factor(q).detach().reshape(())
        return nvfp4.NVFP4Tensor(data, scale, 16, dtype, factor, is_swizzled_scales=swizzled)
    element = _FP6.get(form.element.name) or form.element.to("torch")
    data = data.view(element) if form.element.bits == 8 else data
    scale, preference = scale.view(torch.float8_e8m0fnu), mx.KernelPreference.EMULATED
    return mx.MXTensor(data, scale, element, 32, dtype, preference, None, swizzled)


def _factor(q: Quantized) -> Any:
    """torchao holds the number that multiplies NVFP4's block scales."""
    if q.amax is not None:
        return q.amax / 2688
    return q.global_scale if q.global_divisor is None else 1 / q.global_divisor


def from_torchao(tensor: Any) -> Quantized:
    _, mx, nvfp4 = _modules()
    recipe: Recipe
    options: dict[str, Any] = {}
    if isinstance(tensor, mx.MXTensor):
        names = {theirs: ours for ours, theirs in _FP6.items()}
        recipe, width = MX(names.get(tensor.elem_dtype, tensor.elem_dtype)), 32
    elif isinstance(tensor, nvfp4.NVFP4Tensor):
        recipe, width, factor = NVFP4(), 16, tensor.per_tensor_scale
        options["global_scale"] = 1.0 if factor is None else factor
    else:
        raise Error(
            "from_torchao: the argument is expected to be an MXTensor or an NVFP4Tensor, "
            f"but got {type(tensor).__name__}"
        )
    if tensor.block_size != width:
        raise Error(f"from_torchao: block_size is expected to be {width}, not {tensor.block_size}")
    data, scale, swizzled = tensor.qdata, tensor.scale, tensor.is_swizzled_scales
    _check_parts("from_torchao", data, scale)
    colwise = data.ndim > 1 and data.stride(-2) < data.stride(-1)
    if colwise and data.ndim > 2:
        raise Error(
            "from_torchao: a transposed tensor must be a matrix; transpose it back first",
            code=Code.UNIMPLEMENTED,
        )
    if colwise:
        data, scale = data.t(), scale.t()
    scale = scale.reshape(-1) if swizzled else scale.reshape(*data.shape[:-1], scale.shape[-1])
    if colwise and recipe.element.name != E2M1:
        data, scale = data.t().contiguous(), scale if swizzled else scale.t().contiguous()
    return Quantized.from_parts(
        data,
        scale,
        recipe,
        layout="colwise" if colwise else "rowwise",
        scale_layout="swizzled" if swizzled else "compact",
        dtype=tensor.orig_dtype,
        **options,
    )

"""Checks arrays that were quantized elsewhere."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ferrule.core.dtypes import UINT8, DType, DTypeLike
from ferrule.core.errors import DeviceError, DTypeError, Error, ShapeError, either
from ferrule.kernels.adapter import Adapter, Tensor, adapter_for
from ferrule.quant import arrays
from ferrule.quant.formats import FLOAT_TYPES
from ferrule.quant.options import cache_by_options, choose_dtype
from ferrule.quant.recipes import Recipe, label_of, resolve_single
from ferrule.quant.spec import QuantizedSpec, make_spec
from ferrule.signature.binding import Shape

_TENSOR_SCALE_KINDS = ("amax", "global_scale", "global_divisor")


def check(
    recipe: Recipe | str,
    layout: object,
    scale_layout: object,
    flatten_axis: object,
    dtype: DTypeLike,
    data: Tensor,
    scale: Tensor,
    *tensor_scales: float | Tensor,
) -> tuple[QuantizedSpec, Tensor, Tensor, Tensor]:
    """The fields of a `Quantized`."""
    adapter = adapter_for(data)
    pairs = zip(_TENSOR_SCALE_KINDS, tensor_scales, strict=True)
    given = {kind: value for kind, value in pairs if value is not None}
    spec = _spec(recipe, layout, scale_layout, flatten_axis, dtype, len(data.shape), tuple(given))
    stack = tuple(data.shape[:1]) if _is_stack(spec, data, scale, given.values()) else ()
    if stack:
        spec = _spec(recipe, layout, scale_layout, -1, dtype, 2, tuple(given))
    format, kind = spec.format, spec.tensor_scale_kind
    data = _typed(adapter, data, format.element, "data")
    shape = spec.storage.input_shape(arrays.shape_of(data, format.element)[len(stack) :], spec.axis)
    spec.check_blocks("from_parts: the tensor in data", shape)
    if (scale is None) != (format.scale is None):
        raise Error(f"from_parts: {spec.label} {'needs a' if scale is None else 'has no'} scale")
    if format.has_one_scale:
        scale = _numbers(data, scale, stack, "scale")
    elif format.scale is not None:
        scale = arrays.to_framework_of(data, scale, "from_parts: scale")
        if format.has_byte_scales:
            scale = _typed(adapter, scale, format.scale, "scale")
        else:
            scale = arrays.as_float32(scale, "from_parts: dtype of scale")
        scale = _shaped(adapter, spec, stack, shape, scale)
    tensor_scale = _numbers(data, given[kind], stack, kind) if kind else None
    _check_device(adapter, data, scale, "scale")
    _check_device(adapter, data, tensor_scale, kind)
    return spec, data, scale, tensor_scale


@cache_by_options
def _spec(
    recipe: Recipe | str,
    layout: object,
    scale_layout: object,
    flatten_axis: object,
    dtype: DTypeLike,
    rank: int,
    given: tuple[str, ...],
) -> QuantizedSpec:
    recipe = resolve_single(recipe)
    if recipe._format.has_tensor_scale:
        if len(given) != 1:
            raise Error(
                f"from_parts: {label_of(recipe)} needs exactly one of amax=, global_scale= and "
                f"global_divisor=, but got {' and '.join(given) or 'none'}"
            )
    elif extra := [kind for kind in given if kind != "amax" or not recipe._format.needs_amax]:
        raise Error(f"from_parts: {label_of(recipe)} has no {either(extra)}")
    original = choose_dtype("from_parts: dtype", dtype, FLOAT_TYPES)
    options = (layout, scale_layout, flatten_axis, rank, original, "".join(given))
    return make_spec("from_parts", recipe, *options)


def _is_stack(spec: QuantizedSpec, data: Tensor, scale: Tensor, numbers: Iterable[Tensor]) -> bool:
    """Whether the scales have an axis that only those of a stack have."""
    if len(data.shape) != 3 or spec.axis != -1:
        return False
    storage, rank = spec.storage, len(getattr(scale, "shape", ()))
    if (storage.swizzled and rank == 2) or (storage.has_scale_matrix and rank == 3):
        return True
    numbers = [scale] if spec.format.has_one_scale else numbers
    return any(math.prod(getattr(number, "shape", ())) != 1 for number in numbers)


def _numbers(data: Tensor, value: float | Tensor, stack: Shape, name: str) -> Tensor:
    """One float32 for the tensor, or for each matrix of a stack."""
    what = f"from_parts: {name}"
    if not stack:
        return arrays.one_float(data, value, what)
    shape = tuple(getattr(value, "shape", ()))
    if shape[:1] != stack or math.prod(shape) != stack[0]:
        raise ShapeError(
            f"{what} is expected to hold one value, or one for each of the {stack[0]} matrices, "
            f"but has the shape {shape}"
        )
    values = arrays.as_float32(arrays.to_framework_of(data, value, what), what)
    return adapter_for(data).reshape(values, (*stack, 1))


def _typed(adapter: Adapter, array: Tensor, element: DType, name: str) -> Tensor:
    """`array` in the type in which the framework's kernels return `element`."""
    found = adapter.describe(array).dtype
    if found is not element and found is not UINT8:
        raise DTypeError(
            f"from_parts: dtype of {name} is expected to be {element} or uint8, but got {found}"
        )
    return adapter.as_stored(array, element)


def _shaped(
    adapter: Adapter, spec: QuantizedSpec, stack: Shape, shape: Shape, scale: Tensor
) -> Tensor:
    storage = spec.storage
    wanted = (*stack, *storage.scale_shape(shape, spec.axis))
    found = tuple(adapter.describe(scale).shape)
    if found == wanted:
        return scale
    if stack or found != storage.matrix_scale_shape(shape, spec.axis):
        raise ShapeError(
            f"from_parts: shape of scale is expected to be {wanted}, but got {found}: data holds a "
            f"{storage.layout} {spec.label} tensor of shape {(*stack, *shape)}, with "
            f"{storage.scale_layout} scales"
        )
    return adapter.reshape(scale, wanted)


def _check_device(adapter: Adapter, data: Tensor, part: Tensor, name: str) -> None:
    if part is None:
        return
    wanted, found = adapter.describe(data).device, adapter.describe(part).device
    if wanted is not None and found is not None and wanted != found:
        raise DeviceError(
            f"from_parts: device of {name} is expected to be {wanted}, but got {found} "
            "(fixed by data)"
        )

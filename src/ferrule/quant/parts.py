"""Checks arrays that were quantized elsewhere."""

from __future__ import annotations

from typing import Any

from ferrule.core.adapters import Adapter, adapter_for
from ferrule.core.dtypes import UINT8, DType, byte_carried, lanes
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import DeviceError, DTypeError, Error, ShapeError, either
from ferrule.quant import arrays, shapes
from ferrule.quant.form import Form, check_blocks, make_form
from ferrule.quant.recipes import label_of, scheme_of
from ferrule.quant.scheme import WIDE
from ferrule.quant.static import choose_dtype, constant, refuse, static


@static
def _form(
    given: tuple[str, ...],
    rank: int,
    recipe: str,
    layout: Any,
    scale_layout: Any,
    flatten_axis: Any,
    dtype: Any,
) -> tuple[Form, str]:
    """The form, and the name of its scales' type."""
    scheme, label = scheme_of(recipe), label_of(recipe)
    if scheme.kind == "nvfp4":
        if len(given) != 1:
            raise Error(
                f"from_parts: {label} needs exactly one of amax=, global_scale= and "
                f"global_divisor=, but got {' and '.join(given) or 'none'}"
            )
    elif extra := [n for n in given if n != "amax" or scheme.kind not in ("current", "delayed")]:
        raise Error(f"from_parts: {label} has no {either(extra)}")
    dtype = choose_dtype("from_parts: dtype", dtype, WIDE)
    options = (layout, scale_layout, flatten_axis, rank, dtype, "".join(given))
    return make_form("from_parts", recipe, *options), scheme.stored_scale


def checked(
    data: Any, scale: Any, tensors: dict[str, Any], options: tuple[Any, ...]
) -> tuple[str, Any, Any, Any]:
    """The fields of a `Quantized`."""
    adapter = adapter_for(data, "from_parts: data")
    given = tuple([name for name, value in tensors.items() if value is not None])
    form, scale_dtype = _form(given, len(data.shape), *options)
    # By name: Dynamo cannot guard a type that it first met inside the form.
    element = find_dtype(form.scheme.element)
    data = _typed(adapter, data, element, "data")
    shape = shapes.input_shape(form.side, arrays.shape_of(data, element), form.axis)
    check_blocks("from_parts: the tensor in data", form, shape)
    if (scale is None) != (form.scheme.kind == "cast"):
        refuse(Error, f"from_parts: {form.label} {'needs a' if scale is None else 'has no'} scale")
    if form.scheme.has_blocks:
        scale = arrays.beside(data, scale, "from_parts: scale")
        if form.scheme.has_byte_scales:
            scale = _typed(adapter, scale, find_dtype(scale_dtype), "scale")
        else:
            scale = arrays.as_float32(scale, "from_parts: dtype of scale")
        scale = _shaped(adapter, form, shape, scale)
    elif scale is not None:
        scale = arrays.one_float(data, scale, "from_parts: scale")
    tensor = None
    if form.tensor:
        tensor = arrays.one_float(data, tensors[form.tensor], f"from_parts: {form.tensor}")
    _check_device(adapter, data, scale, "scale")
    _check_device(adapter, data, tensor, form.tensor)
    return form.key, data, scale, tensor


def _typed(adapter: Adapter, array: Any, element: DType, name: str) -> Any:
    found = adapter.describe(array).dtype
    if found is not element and found is not UINT8:
        refuse(
            DTypeError,
            f"from_parts: dtype of {name} is expected to be {element} or uint8, but got {found}",
        )
    # NumPy's FP4 has a byte for each code, which a kernel would pack again at every call.
    unpacked = found is element and lanes(element) > 1 and adapter.name == "numpy"
    if unpacked or (found is UINT8 and not (adapter.name == "numpy" and byte_carried(element))):
        return adapter.bitcast(array, element)
    return array


def _shaped(adapter: Adapter, form: Form, shape: shapes.Shape, scale: Any) -> Any:
    wanted = shapes.stored_scale_shape(form.scheme, form.side, shape, form.axis)
    found = tuple(adapter.describe(scale).shape)
    if found == wanted:
        return scale
    if found != shapes.matrix_scale_shape(form.side, shape, form.axis):
        wanted, found, shape = constant((wanted, found, shape))
        refuse(
            ShapeError,
            f"from_parts: shape of scale is expected to be {wanted}, but got {found}: data holds a "
            f"{form.layout} {form.label} tensor of shape {shape}, with {form.scale_layout} scales",
        )
    return adapter.reshape(scale, wanted)


def _check_device(adapter: Adapter, data: Any, part: Any, name: str) -> None:
    if part is None:
        return
    wanted, found = adapter.describe(data).device, adapter.describe(part).device
    if wanted is not None and found is not None and wanted != found:
        refuse(
            DeviceError,
            f"from_parts: device of {name} is expected to be {wanted}, but got {found} "
            "(fixed by data)",
        )

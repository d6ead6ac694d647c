"""Small steps on the arrays of any framework, traced or not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.core.adapters import Adapter, adapter_for, adapter_of_class
from ferrule.core.dtypes import UINT8, DType, lanes
from ferrule.core.errors import DeviceError, DTypeError, Error, ShapeError
from ferrule.quant.shapes import Shape
from ferrule.quant.static import refuse


def shape_of(array: Any, element: DType) -> Shape:
    """Counts elements, also where bytes carry them."""
    adapter = adapter_of_class(type(array))
    if adapter is None:  # What jax.eval_shape leaves in place of an array.
        return tuple(array.shape)
    spec = adapter.describe(array)
    shape = tuple(spec.shape)
    if spec.dtype is element or not shape or shape[-1] is None:
        return shape
    return (*shape[:-1], shape[-1] * lanes(element))


def reshape(adapter: Adapter, array: Any, shape: Sequence[Any], element: DType = UINT8) -> Any:
    """`shape` counts elements, also where bytes carry them."""
    spec = adapter.describe(array)
    if lanes(element) > 1 and spec.dtype is UINT8:
        shape = (*shape[:-1], shape[-1] // lanes(element))
    return array if len(shape) == len(spec.shape) <= 2 else adapter.reshape(array, shape)


def check_contiguous(adapter: Adapter, array: Any, what: str) -> None:
    """Reshaping any other array would copy it, and what is written to the copy would be lost."""
    if adapter_for(array, what).name != adapter.name:
        raise DeviceError(f"{what} is expected to be a {adapter.name} array")
    if adapter.name in ("numpy", "raw"):
        contiguous = getattr(array, "bits", array).flags.c_contiguous
    else:
        contiguous = adapter.name == "jax" or array.is_contiguous()
    if not contiguous:
        raise ShapeError(f"{what} is written, so it is expected to be contiguous")


def check_storage(adapter: Adapter, array: Any, what: str) -> None:
    """For an array that the framework copies before a kernel has checked it."""
    if adapter.name == "torch":
        adapter.check_storage(array, what)  # type: ignore[attr-defined]


def on_host(array: Any) -> np.ndarray[Any, Any]:
    """Float32 as it is, and anything else as bytes."""
    adapter = adapter_for(array)
    array = adapter.stop_gradient(array)
    if adapter.describe(array).dtype.bits <= 8:
        array = adapter.bitcast(array, UINT8)
    return adapter.to_numpy(array)


def beside(like: Any, array: Any, what: str) -> Any:
    """`array` in the framework of `like`. Only NumPy's arrays are moved there."""
    adapter, found = adapter_for(like), adapter_for(array, what)
    if found.name == adapter.name:
        return array
    if found.name != "numpy":
        refuse(
            DeviceError,
            f"{what} is expected to be a {adapter.name} array, but got a {found.name} array; "
            "ferrule.to converts between frameworks",
        )
    return adapter.from_numpy(np.array(array), like)


def snapshot(array: Any) -> Any:
    """A float32 array that later writes to `array` do not change."""
    adapter = adapter_for(array)
    if adapter.name in ("numpy", "raw"):
        return adapter.from_numpy(adapter.to_numpy(array).copy())
    return array if adapter.name == "jax" else array.clone()


def as_float32(array: Any, what: str) -> Any:
    """Widens bfloat16 and float16, which is exact."""
    adapter = adapter_for(array, what)
    check_storage(adapter, array, what)
    found = adapter.describe(array).dtype.name
    if found == "float32":
        return array
    if found not in ("bfloat16", "float16"):
        refuse(
            DTypeError, f"{what} is expected to be float32, bfloat16 or float16, but got {found}"
        )
    if adapter.name != "raw":
        return array.float() if adapter.name == "torch" else array.astype("float32")
    if found == "float16":
        return adapter.from_numpy(array.bits.view(np.float16).astype(np.float32))
    return adapter.from_numpy((array.bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32))


def _single(array: Any, what: str) -> Any:
    adapter = adapter_for(array, what)
    shape = tuple(adapter.describe(array).shape)
    if any(size != 1 for size in shape):
        refuse(ShapeError, f"{what} is expected to hold one value, but has the shape {shape}")
    return array if len(shape) == 1 else adapter.reshape(array, (1,))


def _filled(like: Any, value: Any, dtype: str) -> Any:
    adapter = adapter_for(like)
    if adapter.name != "torch":
        return adapter.from_numpy(np.array([value], dtype), like)
    import torch

    # A fill needs no transfer to the device, and leaves the value symbolic under torch.compile.
    return like.new_full((1,), value, dtype=getattr(torch, dtype))


def one_float(like: Any, value: Any, what: str) -> Any:
    """A magnitude, given as a number or an array, as float32[1] beside `like`."""
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        if not value >= 0:
            refuse(Error, f"{what} is expected to be 0 or more, but got {value}")
        return _filled(like, value, "float32")
    return _single(as_float32(beside(like, value, what), what), what)


def one_seed(like: Any, value: Any, what: str) -> Any:
    """A seed, given as a number or an array, as one integer beside `like`."""
    if isinstance(value, np.integer):
        value = int(value) % 2 ** (8 * value.itemsize)
    if isinstance(value, int) and not isinstance(value, bool):
        if not 0 <= value < 2**64:
            refuse(Error, f"{what} is expected to be from 0 to 2**64 - 1, but got {value}")
        # JAX lacks 64 bits by default, and not every framework has unsigned types.
        half, carrier = (2**31, "int32") if value < 2**32 else (2**63, "int64")
        return _filled(like, value if value < half else value - half - half, carrier)
    return _single(beside(like, value, what), what)

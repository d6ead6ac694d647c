"""Brings a call's arrays and numbers into the form that the kernels take, in any framework."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from ferrule.core.dtypes import UINT8, DType, DTypeLike, lanes
from ferrule.core.errors import DeviceError, DTypeError, Error, ShapeError, either
from ferrule.core.tracing import number_kind
from ferrule.kernels.adapter import Adapter, Tensor, adapter_for, adapter_of_class
from ferrule.quant.formats import FLOAT32, FLOAT_TYPES
from ferrule.quant.options import cache_by_options, choose_dtype
from ferrule.signature.binding import Shape


def shape_of(array: Tensor, element: DType) -> Shape:
    """Counts elements, also where bytes carry them."""
    adapter = adapter_of_class(type(array))
    if adapter is None:  # What jax.eval_shape leaves in place of an array.
        return tuple(array.shape)
    spec = adapter.describe(array)
    shape = tuple(spec.shape)
    if spec.dtype is element or not shape or shape[-1] is None:
        return shape
    return (*shape[:-1], shape[-1] * lanes(element))


def reshape(adapter: Adapter, array: Tensor, shape: Shape, element: DType = UINT8) -> Tensor:
    """`shape` counts elements, also where bytes carry them."""
    spec = adapter.describe(array)
    if lanes(element) > 1 and spec.dtype is UINT8:
        shape = (*shape[:-1], shape[-1] // lanes(element))
    return array if len(shape) == len(spec.shape) <= 2 else adapter.reshape(array, shape)


def check_contiguous(adapter: Adapter, array: Tensor, what: str) -> None:
    """Reshaping any other array would copy it, and what is written to the copy would be lost."""
    if adapter_for(array, what) is not adapter:
        raise DeviceError(f"{what} is expected to be a {adapter.name} array")
    if not adapter.is_contiguous(array):
        raise ShapeError(f"{what} is written, so it is expected to be contiguous")


def on_host(array: Tensor) -> npt.NDArray[np.uint8 | np.float32]:
    """Float32 as it is, and anything else as bytes."""
    adapter = adapter_for(array)
    array = adapter.stop_gradient(array)
    if adapter.describe(array).dtype.bits <= 8:
        array = adapter.bitcast(array, UINT8)
    return adapter.to_numpy(array)


def to_framework_of(like: Tensor, array: Tensor, what: str) -> Tensor:
    """`array` in the framework of `like`. Only NumPy's arrays are moved there."""
    adapter = adapter_for(like)
    if isinstance(array, (np.ndarray, np.generic)) and adapter_for(array) is not adapter:
        return adapter.from_numpy(np.array(array), like)
    found = adapter_for(array, what)
    if found is not adapter:
        raise DeviceError(
            f"{what} is expected to be a {adapter.name} array, but got a {found.name} array; "
            "ferrule.to converts between frameworks"
        )
    return array


@cache_by_options
def float_type(what: str, dtype: DTypeLike) -> DType:
    return choose_dtype(what, dtype, FLOAT_TYPES)


def as_float32(array: Tensor, what: str) -> Tensor:
    """Widens bfloat16 and float16, which is exact."""
    adapter = adapter_for(array, what)
    adapter.check_storage(array, what)
    found = adapter.describe(array).dtype
    if found not in FLOAT_TYPES:
        raise DTypeError(f"{what} is expected to be {either(FLOAT_TYPES)}, but got {found}")
    return array if found is FLOAT32 else adapter.astype(array, FLOAT32)


def one_float(like: Tensor, value: float | Tensor, what: str) -> Tensor:
    """A magnitude, given as a number or an array, as float32[1] in the framework of `like`."""
    if isinstance(value, np.floating):  # Such as x.max(), which is checked as any number is.
        value = float(value)
    if number_kind(value) in (int, float):
        if not value >= 0:
            raise Error(f"{what} is expected to be 0 or more, but got {value}")
        return adapter_for(like).scalar(value, FLOAT32, like)
    return _one_value(as_float32(to_framework_of(like, value, what), what), what)


def one_seed(like: Tensor, value: int | Tensor, what: str) -> Tensor:
    """A seed, given as a number or an array, as one integer in the framework of `like`."""
    if isinstance(value, np.integer):
        value = int(value) % 2 ** (8 * value.itemsize)
    if number_kind(value) is not int:
        seed = adapter_for(value, what).as_seed(value)
        return _one_value(to_framework_of(like, seed, what), what)
    if not 0 <= value < 2**64:
        raise Error(f"{what} is expected to be from 0 to 2**64 - 1, but got {value}")
    # JAX lacks 64 bits by default, and not every framework has unsigned types.
    half, carrier = (2**31, "int32") if value < 2**32 else (2**63, "int64")
    signed = value if value < half else value - half - half
    return adapter_for(like).scalar(signed, DType[carrier], like)


def vary_seed(seed: Tensor, stream: int | Tensor) -> Tensor:
    """Another seed for each `stream`. It differs in its upper bits, as seeds often count steps."""
    adapter = adapter_for(seed)
    signed = DType[f"int{adapter.describe(seed).dtype.bits}"]
    return adapter.bitcast(seed, signed) ^ (stream % 2**15 << 16)


def _one_value(array: Tensor, what: str) -> Tensor:
    adapter = adapter_for(array, what)
    shape = tuple(adapter.describe(array).shape)
    if any(size != 1 for size in shape):
        raise ShapeError(f"{what} is expected to hold one value, but has the shape {shape}")
    return array if len(shape) == 1 else adapter.reshape(array, (1,))

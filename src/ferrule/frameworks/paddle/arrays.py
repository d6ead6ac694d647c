"""Paddle's tensors, and the values that stand for them while it traces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import paddle

from ferrule.core import devices
from ferrule.core.adapters import ArraySpec
from ferrule.core.dtypes import UINT8, DType, byte_carried
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import DTypeError
from ferrule.core.native import make_host
from ferrule.frameworks import numpy as plain
from ferrule.frameworks.exchange import to
from ferrule.frameworks.exchange.paddle import CPU_PLACE, SIGNED, TYPES, check_dense, clone


def stored_type(element: DType) -> Any:
    """The Paddle type that holds `element`."""
    return TYPES.get(UINT8 if byte_carried(element) else element) or element.to("paddle")


def is_differentiable(array: Any) -> bool:
    element = find_dtype(array.dtype)
    return element.mantissa_bits > 0 or element.name.startswith("complex")


def copy(array: Any) -> Any:
    """A contiguous copy with no history."""
    return clone(array.detach())


def _allocate(shape: tuple[int, ...], element: DType, device_type: int, index: int) -> Any:
    device = devices.from_dlpack(device_type, index)
    place = CPU_PLACE if device.type == "cpu" else _accelerator(device)
    kind = stored_type(element)
    array = paddle._C_ops.empty(list(shape), SIGNED.get(kind, kind), place)
    return array.view(kind) if kind in SIGNED else array


def _accelerator(device: devices.Device) -> Any:
    # A ROCm build of Paddle tells DLPack that its GPU is CUDA's.
    return paddle.CUDAPlace(device.index) if device.type == "cuda" else device.to("paddle")


# Outputs come from Paddle's allocator, and the call advises huge pages for them. Memory adopted
# through DLPack would deadlock in Paddle's table of deleters if the caller imported it again.
HOST: Final = make_host(paddle.Tensor, holds=TYPES, copy=copy, allocate=_allocate)


def describe(array: Any) -> ArraySpec:
    check_dense(array)
    shape = tuple(None if size < 0 else size for size in array.shape)
    if isinstance(array, paddle.pir.Value):
        return ArraySpec(find_dtype(array.dtype), shape)
    device = devices.device(array.place)
    return ArraySpec(
        find_dtype(array.dtype), shape, devices.CPU if device.type == "cuda_host" else device
    )


def reshape(array: Any, shape: Sequence[Any]) -> Any:
    if array.dtype in SIGNED:
        return reshape(array.view(SIGNED[array.dtype]), shape).view(array.dtype)
    if paddle.in_dynamic_mode() and 0 in array.shape:
        # Paddle would read a size of 0 as "keep this axis".
        return paddle._C_ops.empty(list(shape), array.dtype, array.place)
    return paddle.reshape(array, [-1 if size is None else size for size in shape])


def transpose(array: Any, axes: Sequence[int]) -> Any:
    if array.dtype in SIGNED:
        return transpose(array.view(SIGNED[array.dtype]), axes).view(array.dtype)
    return paddle.transpose(array, list(axes))


def bitcast(array: Any, dtype: DType) -> Any:
    kind = stored_type(dtype)
    if find_dtype(array.dtype).itemsize != dtype.itemsize:
        raise DTypeError(f"{find_dtype(array.dtype)} and {dtype} differ in width")
    return array if array.dtype == kind else paddle.view(array.detach(), kind)


def stop_gradient(array: Any) -> Any:
    return array if array.stop_gradient else array.detach()


def to_numpy(array: Any) -> np.ndarray[Any, Any]:
    return to(array, "numpy")  # type: ignore[no-any-return]


def from_numpy(array: np.ndarray[Any, Any], like: Any = None) -> Any:
    element = find_dtype(array.dtype)
    array = plain.to_numpy(array)
    if byte_carried(element):
        array = array.view(np.uint8)
    if not paddle.in_dynamic_mode():
        # Constants pass through Python's numbers, and integers keep every bit on that way.
        bits = array.view(f"{'u' if array.itemsize == 1 else 'i'}{array.itemsize}")
        return bitcast(paddle.assign(bits), element)
    tensor = to(array, "paddle")
    return tensor if like is None or like.place.is_cpu_place() else tensor.to(like.place)

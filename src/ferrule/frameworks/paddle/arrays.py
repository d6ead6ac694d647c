"""Paddle's tensors, and the values that stand for them while it traces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
import paddle

from ferrule.core import devices
from ferrule.core.dtypes import UINT8, DType, byte_carried
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import DTypeError
from ferrule.core.native import make_bridge
from ferrule.frameworks.exchange import to
from ferrule.frameworks.numpy.adapter import ADAPTER as NUMPY
from ferrule.frameworks.paddle import compat, graph
from ferrule.frameworks.paddle.exchange import (
    CPU_PLACE,
    SIGNED,
    TYPES,
    as_signed,
    check_dense,
    clone,
    on_signed,
)
from ferrule.kernels.dispatch import Dispatcher
from ferrule.signature.binding import ArraySpec


def stored_type(element: DType) -> Any:
    """The Paddle type that holds `element`."""
    return TYPES.get(UINT8 if byte_carried(element) else element) or element.to("paddle")


def is_differentiable(kind: Any) -> bool:
    element = find_dtype(kind)
    return element.mantissa_bits > 0 or element.name.startswith("complex")


def copy(array: Any) -> Any:
    """A contiguous copy with no history."""
    return clone(array.detach())


def _allocate(shape: tuple[int, ...], element: DType, device_type: int, index: int) -> Any:
    device = devices.from_dlpack(device_type, index)
    place = CPU_PLACE if device.type == "cpu" else _accelerator(device)
    kind = stored_type(element)
    array = compat.empty(list(shape), SIGNED.get(kind, kind), place)
    return array.view(kind) if kind in SIGNED else array


def _accelerator(device: devices.Device) -> Any:
    # A ROCm build of Paddle tells DLPack that its GPU is CUDA's.
    return paddle.CUDAPlace(device.index) if device.type == "cuda" else device.to("paddle")


# Outputs come from Paddle's allocator, and the call advises huge pages for them. Memory adopted
# through DLPack would deadlock in Paddle's table of deleters if the caller imported it again.
BRIDGE: Final = make_bridge(paddle.Tensor, holds=TYPES, copy=copy, allocate=_allocate)


def describe(array: Any) -> ArraySpec:
    check_dense(array)
    shape = tuple(None if size < 0 else size for size in array.shape)
    if isinstance(array, paddle.pir.Value):
        return ArraySpec(find_dtype(array.dtype), shape)
    device = devices.device(array.place)
    return ArraySpec(
        find_dtype(array.dtype), shape, devices.CPU if device.type == "cuda_host" else device
    )


DISPATCH: Final = Dispatcher("paddle", describe, BRIDGE)


def reshape(array: Any, shape: Sequence[Any]) -> Any:
    sizes = [-1 if size is None else size for size in shape]
    if 0 in sizes:
        # Paddle would read a size of 0 as "keep this axis".
        return _moved(
            lambda x: on_signed(lambda y: _empty_like(y, sizes), x), array, array.dtype, sizes
        )
    if _needs_operator(array):
        return _moved(lambda x: reshape(x, sizes), array, array.dtype, sizes)
    return on_signed(lambda x: paddle.reshape(x, sizes), array)


def bitcast(array: Any, dtype: DType) -> Any:
    kind = stored_type(dtype)
    if find_dtype(array.dtype).itemsize != dtype.itemsize:
        raise DTypeError(f"{find_dtype(array.dtype)} and {dtype} differ in width")
    if array.dtype == kind:
        return array
    return _moved(lambda x: as_signed(x.detach()).view(kind), array, kind, list(array.shape))


def _empty_like(array: Any, shape: list[int]) -> Any:
    return compat.empty(shape, array.dtype, array.place)


def _needs_operator(array: Any) -> bool:
    return not paddle.in_dynamic_mode() and array.dtype in SIGNED


def _moved(function: Callable[[Any], Any], array: Any, kind: Any, shape: list[int]) -> Any:
    """Applies what only dynamic mode can do. In a graph, a result must not be a view."""
    if paddle.in_dynamic_mode():
        return function(array)
    return graph.operator("view", lambda x: [copy(function(x))], [array], [(kind, shape)])[0]


def from_numpy(array: np.ndarray[Any, Any], like: Any = None) -> Any:
    element = find_dtype(array.dtype)
    array = NUMPY.to_numpy(array)
    if byte_carried(element):
        array = array.view(np.uint8)
    if not paddle.in_dynamic_mode():
        # Paddle's own constants pass through Python's numbers, and lack some types.
        kept, meta = array.copy(), (stored_type(element), list(array.shape))
        return graph.operator("constant", lambda: [_on_current_device(kept)], [], [meta])[0]
    tensor = to(array, "paddle")
    return tensor if like is None or like.place.is_cpu_place() else tensor.to(like.place)


def _on_current_device(array: np.ndarray[Any, Any]) -> Any:
    tensor, place = to(array, "paddle", copy=True), paddle.device.get_device()
    return tensor if place == "cpu" else tensor.to(place)

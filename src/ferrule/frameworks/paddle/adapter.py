"""The adapter for Paddle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, TypeVar

import numpy.typing as npt
import paddle

from ferrule.core.devices import device as find_device
from ferrule.core.dtypes import DType
from ferrule.frameworks.exchange import to
from ferrule.frameworks.paddle import arrays, compat, eager, static
from ferrule.kernels.adapter import Adapter, Tensor
from ferrule.kernels.autocast import cast_arguments
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import ArraySpec, Shape

_T = TypeVar("_T")

compat.keep_tracers_out_of_ferrule()
compat.walk_into_nodes()


def _call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = eager.call if paddle.in_dynamic_mode() else static.call
    if kernel._autocast and kwargs.get("out") is None and paddle.is_autocast_enabled():
        values = cast_arguments(ADAPTER, kernel, arrays.DISPATCH.arrange(kernel, args, kwargs)[0])
        with paddle.amp.auto_cast(enable=False):
            return call(kernel, tuple(values), {})
    return call(kernel, args, kwargs)


class PaddleAdapter(Adapter):
    """It registers nothing: Paddle learns of a kernel when it traces a call."""

    name = "paddle"
    namespace = paddle

    def call(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return compat.unsimulated(_call, kernel, args, kwargs)

    def untraced(
        self, function: Callable[..., _T], options: tuple[Any, ...], operands: tuple[Any, ...]
    ) -> _T:
        return compat.unsimulated(function, *options, *operands)  # type: ignore[no-any-return]

    def describe(self, array: Tensor) -> ArraySpec:
        return arrays.describe(array)

    def is_contiguous(self, array: Tensor) -> bool:
        return bool(array.is_contiguous())

    def device_of(self, array: Tensor) -> Any:
        return array.place

    def to_device(self, array: Tensor, device: Any) -> Tensor:
        wanted = find_device(device, "paddle")
        return array if find_device(array) == wanted else array.to(wanted.to("paddle"))

    def reshape(self, array: Tensor, shape: Shape) -> Tensor:
        return arrays.reshape(array, shape)

    def bitcast(self, array: Tensor, dtype: DType) -> Tensor:
        return arrays.bitcast(array, dtype)

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def to_numpy(self, array: Tensor) -> npt.NDArray[Any]:
        values: npt.NDArray[Any] = to(array, "numpy")
        return values

    def from_numpy(self, array: npt.NDArray[Any], like: Tensor = None) -> Tensor:
        return arrays.from_numpy(array, like)

    def is_traced(self, array: Tensor) -> bool:
        return not paddle.in_dynamic_mode()

    def autocast_type(self, array: Tensor) -> Any:
        is_cast = array.dtype in (paddle.float32, paddle.bfloat16, paddle.float16)
        is_on = is_cast and paddle.is_autocast_enabled()
        return getattr(paddle, paddle.get_autocast_dtype()) if is_on else None

    def needs_gradient(self, array: Tensor) -> bool:
        return not array.stop_gradient

    def stop_gradient(self, array: Tensor) -> Tensor:
        return array if array.stop_gradient else array.detach()

    def straight_through(self, array: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        result = function(self.stop_gradient(array))
        if array.stop_gradient or not paddle.is_grad_enabled():
            return result
        attach = eager.straight_through if paddle.in_dynamic_mode() else static.straight_through
        return attach(array, self.stop_gradient(result))


ADAPTER: Final = PaddleAdapter()

"""The adapter for `RawArray`."""

from __future__ import annotations

from typing import Any, Final

import numpy as np
import numpy.typing as npt

from ferrule.core.devices import CPU
from ferrule.core.dtypes import DTYPES, DType, lanes
from ferrule.core.memory import RawArray, contiguous_copy, stored_shape
from ferrule.core.native import make_bridge
from ferrule.frameworks.numpy.adapter import ADAPTER as NUMPY
from ferrule.kernels.adapter import Adapter
from ferrule.kernels.dispatch import Dispatcher
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import ArraySpec, Shape


class RawAdapter(Adapter):
    name = "raw"

    def call(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = kernel._plan.call(BRIDGE, args, kwargs)
        if result is not NotImplemented:
            return result
        return _DISPATCH.run(kernel, *_DISPATCH.arrange(kernel, args, kwargs))

    def describe(self, array: RawArray) -> ArraySpec:
        return ArraySpec(array.dtype, array.shape, CPU)

    def is_contiguous(self, array: RawArray) -> bool:
        return array.bits.flags.c_contiguous

    def reshape(self, array: RawArray, shape: Shape) -> RawArray:
        return RawArray(array.bits.reshape(stored_shape(tuple(shape), array.dtype)), array.dtype)

    def bitcast(self, array: RawArray, dtype: DType) -> RawArray:
        return RawArray(array.bits, dtype)

    def astype(self, array: RawArray, dtype: DType) -> RawArray:
        return RawArray.from_float32(array.to_float32(), dtype)

    def copy(self, array: RawArray) -> RawArray:
        return RawArray(contiguous_copy(array.bits), array.dtype)

    def to_numpy(self, array: RawArray) -> npt.NDArray[Any]:
        return array.bits.view(np.uint8 if lanes(array.dtype) > 1 else array.dtype.to("numpy"))

    def from_numpy(self, array: npt.NDArray[Any], like: object = None) -> RawArray:
        return RawArray(NUMPY.to_numpy(array), array.dtype)


ADAPTER: Final = RawAdapter()
BRIDGE: Final = make_bridge(RawArray, holds=DTYPES, copy=ADAPTER.copy)
_DISPATCH: Final = Dispatcher("raw", ADAPTER.describe, BRIDGE)

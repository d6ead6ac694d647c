"""RawArrays: NumPy's bytes under Ferrule's own dtypes."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Final, cast

import numpy as np

from ferrule.core.adapters import Adapter, ArraySpec
from ferrule.core.devices import CPU
from ferrule.core.dtypes import DTYPES, DType, lanes
from ferrule.core.native import make_host
from ferrule.core.operation import Operation
from ferrule.core.packing import stored_shape
from ferrule.core.raw import RawArray
from ferrule.frameworks import numpy as plain

name = "raw"
_SELF: Final = cast(Adapter, sys.modules[__name__])
_HOST: Final = make_host(
    RawArray, holds=DTYPES, copy=lambda x: RawArray(plain.contiguous_copy(x.bits), x.dtype)
)


def describe(array: RawArray) -> ArraySpec:
    return ArraySpec(array.dtype, array.shape, CPU)


def call(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = operation.plan.call(_HOST, args, kwargs)
    if result is not NotImplemented:
        return result
    return operation.run(_SELF, _HOST, *operation.arrange(_SELF, args, kwargs))


register = plain.register
stop_gradient = plain.stop_gradient
straight_through = plain.straight_through


def reshape(array: RawArray, shape: Sequence[Any]) -> RawArray:
    return RawArray(array.bits.reshape(stored_shape(tuple(shape), array.dtype)), array.dtype)


def transpose(array: RawArray, axes: Sequence[int]) -> RawArray:
    return RawArray(array.bits.transpose(axes), array.dtype)


def bitcast(array: RawArray, dtype: DType) -> RawArray:
    return RawArray(array.bits, dtype)


def to_numpy(array: RawArray) -> np.ndarray[Any, Any]:
    return array.bits.view(np.uint8 if lanes(array.dtype) > 1 else array.dtype.to("numpy"))


def from_numpy(array: np.ndarray[Any, Any], like: Any = None) -> RawArray:
    return RawArray(plain.to_numpy(array), array.dtype)

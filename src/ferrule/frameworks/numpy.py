"""NumPy, with ml_dtypes for the types that it lacks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, Final, cast

import numpy as np

from ferrule.core.adapters import Adapter, ArraySpec
from ferrule.core.devices import CPU
from ferrule.core.dtypes import DTYPES, DType, lanes
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import DTypeError
from ferrule.core.native import make_host
from ferrule.core.operation import Operation, bare
from ferrule.core.packing import pack

name = "numpy"
_SELF: Final = cast(Adapter, sys.modules[__name__])


def contiguous_copy(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A copy in row-major order and native byte order."""
    return array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), "C")


HOST: Final = make_host(np.ndarray, holds=DTYPES, copy=contiguous_copy)


def describe(array: Any) -> ArraySpec:
    if any(base.__name__ == "MaskedArray" for base in type(array).__mro__):
        raise DTypeError("a masked array would lose its mask; fill it first")
    return ArraySpec(find_dtype(array.dtype), array.shape, CPU)


def call(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values, out = operation.arrange(_SELF, args, kwargs)
    result = operation.plan.call(HOST, tuple(values), {"out": out})
    if result is not NotImplemented:
        return result
    operation.bind(_SELF, values, out)
    # What is left is a scalar or a subclass, such as a memory map. The caller gets its own back.
    written = [values[index] for index in operation.mut_positions] + list(out or ())
    for array in written:
        if isinstance(array, np.generic):
            raise DTypeError(f"{operation.label}: a NumPy scalar cannot be written; pass an array")
    for index in operation.array_positions:
        values[index] = None if values[index] is None else np.asarray(values[index])
    result = operation.run(_SELF, HOST, values, out and [np.asarray(array) for array in out])
    return bare([*written, *operation.results(result)[len(written) :]])


def register(operation: Operation) -> None:
    """NumPy has no compiler to tell."""


def reshape(array: Any, shape: Sequence[Any]) -> Any:
    return array.reshape(shape)


def transpose(array: Any, axes: Sequence[int]) -> Any:
    return array.transpose(axes)


def bitcast(array: Any, dtype: DType) -> Any:
    return to_numpy(array).view(np.uint8 if lanes(dtype) > 1 else dtype.to("numpy"))


def stop_gradient(array: Any) -> Any:
    return array


def straight_through(array: Any, function: Callable[[Any], Any]) -> Any:
    return function(array)


def to_numpy(array: Any) -> np.ndarray[Any, Any]:
    element = describe(array).dtype
    array = np.asarray(array if array.dtype.isnative else contiguous_copy(array))
    return pack(array.view(np.uint8), element) if lanes(element) > 1 else array


def from_numpy(array: np.ndarray[Any, Any], like: Any = None) -> Any:
    return array

"""The adapter for NumPy."""

from __future__ import annotations

from typing import Any, Final

import numpy as np
import numpy.typing as npt

from ferrule.core.devices import CPU
from ferrule.core.dtypes import DType, byte_carried, lanes
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import DTypeError
from ferrule.core.memory import contiguous_copy, pack
from ferrule.core.native import NUMPY_BRIDGE
from ferrule.kernels.adapter import Adapter
from ferrule.kernels.dispatch import Dispatcher, unpack, unwrap_single
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import ArraySpec, Shape
from ferrule.signature.nesting import arrays_in, map_arrays

_Array = npt.NDArray[Any]


class NumpyAdapter(Adapter):
    name = "numpy"

    def call(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not kernel._signature.starts_with_array:  # Or else the kernel has tried this.
            result = kernel._plan.call(NUMPY_BRIDGE, args, kwargs)
            if result is not NotImplemented:
                return result
        values, out = DISPATCH.arrange(kernel, args, kwargs)
        result = kernel._plan.call(NUMPY_BRIDGE, tuple(values), {"out": out})
        if result is not NotImplemented:
            return result
        DISPATCH.bind(kernel, values, out)

        # Scalars and subclasses, such as memory maps, remain. The caller gets its own back.
        signature = kernel.signature
        written = [values[index] for index in signature.mut_positions] + list(out or ())
        if any(isinstance(array, np.generic) for array in arrays_in(written)):
            raise DTypeError(
                f"{signature.short_name}: a NumPy scalar cannot be written; pass an array"
            )
        for index in signature.array_positions:
            (values[index],) = map_arrays(np.asarray, [values[index]])
        results = unpack(
            DISPATCH.run(kernel, values, out and map_arrays(np.asarray, out)),
            len(signature.results),
        )
        return unwrap_single([*written, *results[len(written) :]])

    def describe(self, array: _Array) -> ArraySpec:
        if any(base.__name__ == "MaskedArray" for base in type(array).__mro__):
            raise DTypeError("a masked array would lose its mask; fill it first")
        return ArraySpec(find_dtype(array.dtype), array.shape, CPU)

    def is_contiguous(self, array: _Array) -> bool:
        return array.flags.c_contiguous

    def reshape(self, array: _Array, shape: Shape) -> _Array:
        return array.reshape(shape)

    def bitcast(self, array: _Array, dtype: DType) -> _Array:
        return self.to_numpy(array).view(np.uint8 if lanes(dtype) > 1 else dtype.to("numpy"))

    def as_stored(self, array: _Array, element: DType) -> _Array:
        if not byte_carried(element):
            return super().as_stored(array, element)  # type: ignore[no-any-return]
        # ml_dtypes' FP4 has a byte for each code, which a kernel would pack again at every call.
        return self.to_numpy(array) if lanes(self.describe(array).dtype) > 1 else array

    def copy(self, array: _Array) -> _Array:
        return contiguous_copy(np.asarray(array))

    def to_numpy(self, array: _Array) -> _Array:
        element = self.describe(array).dtype
        array = np.asarray(array if array.dtype.isnative else contiguous_copy(array))
        return pack(array.view(np.uint8), element) if lanes(element) > 1 else array

    def from_numpy(self, array: _Array, like: object = None) -> _Array:
        return array


ADAPTER: Final = NumpyAdapter()
DISPATCH: Final = Dispatcher("numpy", ADAPTER.describe, NUMPY_BRIDGE)

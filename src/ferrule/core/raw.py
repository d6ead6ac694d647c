"""Arrays of any dtype without ml_dtypes, whose import takes longer than converting a model."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.core.dtypes import DType, lanes
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import DTypeError


class RawArray:
    """A NumPy array whose bytes mean `dtype`. Packed types have their last axis divided."""

    __slots__ = ("bits", "dtype")

    def __init__(self, bits: np.ndarray[Any, Any], dtype: Any) -> None:
        self.dtype: DType = find_dtype(dtype)
        if bits.itemsize != self.dtype.itemsize:
            raise DTypeError(f"an array of {bits.dtype} cannot hold the bits of {self.dtype}")
        self.bits = np.asarray(bits)

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape."""
        shape = self.bits.shape
        return (*shape[:-1], shape[-1] * lanes(self.dtype)) if shape else ()

    def __repr__(self) -> str:
        return f"RawArray({self.dtype}, shape={self.shape})"

"""NumPy arrays, and RawArrays as a source."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from ferrule.core.dtypes import DTYPES, lanes
from ferrule.core.errors import DTypeError
from ferrule.core.memory import RawArray, contiguous_copy
from ferrule.frameworks.exchange.dlpack import logical_shape
from ferrule.frameworks.exchange.relayout import Exchange, Needs, Strides
from ferrule.frameworks.exchange.view import Packing, View, may_copy, tidy_strides
from ferrule.frameworks.numpy.adapter import ADAPTER

_ARRAY: Final = np.ndarray
_NEEDS: Final = Needs(
    "numpy", dict.fromkeys(DTYPES, Packing.NONE), Strides.ANY, has_read_only=True, host_only=True
)


def read(x: Any, copy: bool | None) -> View:
    raw = isinstance(x, RawArray)
    element = x.dtype if raw else ADAPTER.describe(x).dtype
    private = isinstance(x, np.generic)
    if private:
        may_copy(copy, "it is a NumPy scalar")
    array = np.asarray(x.bits if raw else x)
    if not array.dtype.isnative:
        may_copy(copy, "its byte order is not this machine's", DTypeError)
        array, private = contiguous_copy(array), True
    packed = raw and lanes(element) > 1
    if packed:
        array = np.atleast_1d(array)
    return View(
        array,
        array.ctypes.data,
        element,
        logical_shape(array.shape, element) if packed else array.shape,
        tidy_strides(array.shape, array.strides, array.itemsize),
        Packing.ROWS if packed else Packing.NONE,
        read_only=not array.flags.writeable,
        private=private,
    )


def write(view: View) -> Any:
    return view.bits().view(view.dtype.to("numpy"))


EXCHANGE: Final = Exchange(_ARRAY, _NEEDS, read, write)

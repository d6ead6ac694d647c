"""TVM FFI tensors."""

from __future__ import annotations

from typing import Any, Final

import tvm_ffi

from ferrule.core.dtypes import DTYPES
from ferrule.frameworks.exchange import dlpack
from ferrule.frameworks.exchange.relayout import Exchange, Needs, Strides
from ferrule.frameworks.exchange.view import Packing, View

# TVM packs everything below a byte but uint1, which was once its bool.
_TYPES: Final = {
    d: Packing.FLAT if d.bits < 8 and d is not dlpack.UINT1 else Packing.NONE
    for d in DTYPES
    if d.to("tvm", default=None) is not None
}

_ARRAY: Final = tvm_ffi.Tensor
_NEEDS: Final = Needs("tvm", _TYPES, Strides.FORWARD)


def read(x: Any, copy: bool | None) -> View:
    try:
        padded = x.dtype == "uint1"
    except ValueError:  # It holds complex types without having names for them.
        padded = False
    return dlpack.ask(x, padded=padded)


def write(view: View) -> Any:
    return tvm_ffi.from_dlpack(view)


EXCHANGE: Final = Exchange(_ARRAY, _NEEDS, read, write)

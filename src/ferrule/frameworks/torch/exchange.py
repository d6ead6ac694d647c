"""PyTorch tensors."""

from __future__ import annotations

import dataclasses
from typing import Any, Final

import torch

from ferrule.core.devices import CPU
from ferrule.core.dtypes import DTYPES, UINT8, column
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import Code, DeviceError, Error, ShapeError
from ferrule.frameworks.exchange import dlpack
from ferrule.frameworks.exchange.relayout import Exchange, Needs, Strides
from ferrule.frameworks.exchange.view import Packing, View, may_copy
from ferrule.frameworks.torch.tensors import as_numpy_type, check_storage

_PACKINGS: Final = {"yes": Packing.NONE, "x2": Packing.ROWS}
_TYPES: Final = {d: _PACKINGS[column(d, "torch")] for d in DTYPES if column(d, "torch")}


def _check(view: View) -> None:
    if view.device is not CPU:
        kind = view.device.to("torch").type
        if not getattr(getattr(torch, kind, None), "is_available", bool)():
            raise DeviceError(f"torch finds no {view.device} here", code=Code.UNAVAILABLE)


_ARRAY: Final = torch.Tensor
_NEEDS: Final = Needs("torch", _TYPES, Strides.FORWARD, check=_check)


def clone(x: Any) -> Any:
    # torch cannot copy its integers below a byte.
    narrow = x.dtype.itemsize == 1 and not x.dtype.is_floating_point and not x.is_quantized
    return (
        x.view(torch.uint8).clone().view(x.dtype)
        if narrow and x.layout is torch.strided
        else x.clone()
    )


@dataclasses.dataclass(frozen=True)
class _CudaTensor:
    """torch exports a tensor, and orders a stream after its own, only on the current device."""

    tensor: Any

    def __dlpack__(self, **options: Any) -> object:
        with torch.cuda.device(self.tensor.get_device()):
            return self.tensor.__dlpack__(**options)


def read(x: Any, copy: bool | None) -> View:
    element = find_dtype(x.dtype)
    if x.layout is not torch.strided or x.is_nested:
        raise ShapeError("a sparse or nested tensor cannot be exchanged; make it dense first")
    if x.is_meta or type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Error(
            f"this {'meta tensor' if x.is_meta else type(x).__name__} has no memory of its own"
        )
    check_storage(x, "the tensor")
    x = x.detach()
    private = x.is_conj() or x.is_neg()
    if private:
        may_copy(copy, "torch has yet to apply a conjugation or a sign to it")
        x = x.resolve_conj().resolve_neg()
    view = dlpack.ask(_CudaTensor(x) if x.is_cuda else x)
    if view.device is CPU and not copy:
        # As for any NumPy view, torch then refuses a resize that would free the memory.
        as_numpy_type(x).numpy()
    view.dtype, view.private = element, private
    return view


def write(view: View) -> Any:
    if view.dtype.bits >= 8:
        return torch.from_dlpack(view)
    items = dataclasses.replace(
        view, owner=view, dtype=UINT8, shape=view.items, packing=Packing.NONE
    )
    return torch.from_dlpack(items).view(view.dtype.to("torch"))


EXCHANGE: Final = Exchange(_ARRAY, _NEEDS, read, write, clone)

"""Tensors as the core sees them: their types, shapes and devices, and how to make them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Final, cast

import numpy as np
import torch

from ferrule.core import devices
from ferrule.core.adapters import Adapter, ArraySpec
from ferrule.core.dtypes import DTYPES, UINT8, DType, byte_carried, column, lanes
from ferrule.core.errors import Code, DTypeError, Error, ShapeError
from ferrule.core.native import make_host
from ferrule.core.operation import Operation
from ferrule.core.packing import stored_shape
from ferrule.core.tracing import traced_as_constant
from ferrule.frameworks import numpy as numpy_adapter

ADAPTER: Final = cast(Adapter, sys.modules["ferrule.frameworks.torch"])

# torch names int4 and its kin, but has no defined storage for them.
_HELD: Final = {
    d: d.to("torch") for d in DTYPES if column(d, "torch") == ("yes" if lanes(d) == 1 else "x2")
}
ELEMENTS: Final = {held: element for element, held in _HELD.items()}
FP4: Final = DType["float4_e2m1fn"]
_INTEGERS: Final = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def stored_type(element: DType) -> torch.dtype:
    """The type of a tensor that holds `element`."""
    return _stored_type(element.name)


@traced_as_constant
def _stored_type(name: str) -> torch.dtype:
    element = DType[name]
    if element not in _HELD and not byte_carried(element):
        raise DTypeError(f"torch has no {element}")
    return _HELD.get(element, torch.uint8)


@traced_as_constant
def is_exporting() -> bool:
    """Asked outside the trace, because Dynamo in torch 2.11 answers True under compile too."""
    return bool(torch.compiler.is_exporting())


def is_sharded(tensor: torch.Tensor) -> bool:
    """By name, because importing DTensor takes most of a second."""
    return type(tensor).__name__ == "DTensor"


def check_storage(tensor: torch.Tensor, what: str) -> None:
    """Refuses a tensor that outlived its memory, as FSDP's do. torch would crash copying it."""
    if torch.compiler.is_dynamo_compiling() or tensor.is_meta or torch.jit.is_tracing():
        return
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return
    try:
        held = tensor.untyped_storage().nbytes()
        axes = zip(tensor.shape, tensor.stride(), strict=True)
    except RuntimeError:  # It is sparse, or a transform's wrapper, and has no storage of its own.
        return
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in axes)
    needed = (last + 1) * tensor.element_size()
    if tensor.numel() and held < needed:
        raise Error(
            f"{what} needs {needed} bytes of storage but has {held}: "
            "its storage was freed or shrunk",
            code=Code.FAILED_PRECONDITION,
        )


def check_arguments(operation: Operation, values: Sequence[Any]) -> None:
    """`check_storage` for each tensor of a call."""
    for parameter, value in zip(operation.signature.inputs, values, strict=False):
        if isinstance(value, torch.Tensor):
            check_storage(value, f"{operation.label}: {parameter.name}")


def arranged(operation: Operation, args: Sequence[Any]) -> list[Any]:
    """One value per argument from an operator's arguments, where None stands for the default."""
    pairs = zip(operation.signature.inputs, args, strict=False)
    given = {parameter.name: value for parameter, value in pairs if value is not None}
    return operation.arrange(ADAPTER, (), given)[0]


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits in a type that every operator takes, which float4 is not."""
    return tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    return as_integers(tensor).clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def empty(spec: ArraySpec, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(stored_shape(spec.shape, spec.dtype), dtype=stored_type(spec.dtype))


def zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(as_integers(tensor)).view(tensor.dtype)


_PLACES: Final[dict[tuple[int, int], torch.device]] = {}


def _allocate(shape: tuple[int, ...], element: DType, kind: int, index: int) -> torch.Tensor:
    place = _PLACES.get((kind, index))
    if place is None:
        place = _PLACES[kind, index] = devices.from_dlpack(kind, index).to("torch")
    return torch.empty(shape, dtype=stored_type(element), device=place)


HOST: Final = make_host(
    torch.Tensor, holds=_HELD, copy=contiguous_copy, allocate=_allocate, adopts_memory=True
)


@traced_as_constant
def _device(place: torch.device) -> tuple[str, int]:
    found = devices.Device("meta") if place.type == "meta" else devices.device(place)
    return found.type, found.index


def describe(array: torch.Tensor) -> ArraySpec:
    if array.dtype not in ELEMENTS:
        raise DTypeError(f"{array.dtype} is not supported; pass packed elements as uint8")
    # Dynamo may not read the layout in a backward pass. The call in its graph checks it later.
    if not torch.compiler.is_dynamo_compiling() and (
        array.layout != torch.strided or array.is_nested
    ):
        raise ShapeError("sparse, nested and opaque tensors are not supported; make it dense")
    element, shape = ELEMENTS[array.dtype], tuple(array.shape)
    if lanes(element) > 1 and shape:
        shape = (*shape[:-1], shape[-1] * lanes(element))
    return ArraySpec(element, shape, devices.Device(*_device(array.device)))


def reshape(array: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    if not torch.compiler.is_compiling() and not array.is_contiguous():
        check_storage(array, "a tensor")
    if array.dtype != torch.float4_e2m1fn_x2:
        return array.reshape(shape)
    stored = stored_shape(tuple(shape), ELEMENTS[array.dtype])
    return as_integers(array).reshape(stored).view(array.dtype)


def transpose(array: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    return array.permute(*axes)


def bitcast(array: torch.Tensor, dtype: DType) -> torch.Tensor:
    target = stored_type(dtype)
    if target == torch.float4_e2m1fn_x2 and is_exporting():
        target = torch.uint8  # torch.export cannot save FP4.
    return array if array.dtype == target else array.view(target)


def to_numpy(array: torch.Tensor) -> np.ndarray[Any, Any]:
    element = describe(array).dtype
    if is_sharded(array):
        from ferrule.frameworks.torch.sharding import gathered

        array = gathered(array.detach())
    check_storage(array, "a tensor")
    array = array.detach().resolve_conj().resolve_neg()
    bits: np.ndarray[Any, Any] = (
        array.view(_INTEGERS.get(element.itemsize, array.dtype)).cpu().numpy()
    )
    held: np.dtype[Any] = (UINT8 if lanes(element) > 1 else element).to("numpy")
    return bits.view(held)


def from_numpy(array: np.ndarray[Any, Any], like: Any = None) -> torch.Tensor:
    if like is not None and is_sharded(like):
        from ferrule.frameworks.torch.sharding import replicated

        return replicated(from_numpy(array, like.to_local()), like.device_mesh)
    place = "cpu" if like is None else like.device
    if torch.compiler.is_dynamo_compiling():
        return torch.from_numpy(array).to(place)
    if like is not None and not like.is_cpu and array.size == 1 and array.dtype.kind in "if":
        # A copy from the host would wait for the stream, which graph capture forbids.
        held = stored_type(numpy_adapter.describe(array).dtype)
        return torch.full(array.shape, array.item(), dtype=held, device=place)
    element = numpy_adapter.describe(array).dtype
    values = np.array(numpy_adapter.to_numpy(array), order="C")
    if values.dtype.isbuiltin == 1:
        return bitcast(torch.from_numpy(values).to(place), element)
    return bitcast(torch.from_numpy(values.view(f"i{element.itemsize}")).to(place), element)

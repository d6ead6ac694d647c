"""Tensors as the core sees them: their types, shapes and devices, and how to make them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Final

import numpy as np
import torch

from ferrule.core import devices
from ferrule.core.dtypes import DTYPES, DType, byte_carried, column, lanes
from ferrule.core.errors import Code, DTypeError, Error, ShapeError
from ferrule.core.memory import stored_shape
from ferrule.core.native import make_bridge
from ferrule.core.tracing import traced_as_constant
from ferrule.frameworks.numpy.adapter import ADAPTER as NUMPY
from ferrule.kernels.dispatch import Dispatcher
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import ArraySpec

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


def is_sharded(tensor: torch.Tensor) -> bool:
    """By name, because importing DTensor takes most of a second."""
    return type(tensor).__name__ == "DTensor"


def replicated(tensor: torch.Tensor, mesh: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def check_storage(tensor: torch.Tensor, what: str) -> None:
    """Refuses a tensor that outlived its memory, as FSDP's do. torch would crash copying it."""
    if tensor.is_meta or torch.jit.is_tracing():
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


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Those among a call's arguments, and in its lists."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def check_arguments(kernel: Kernel, values: Sequence[Any]) -> None:
    """`check_storage` for each tensor of a call."""
    for parameter, value in zip(kernel.signature.inputs, values, strict=False):
        for tensor in tensors_in([value]):
            check_storage(tensor, f"{kernel.signature.short_name}: {parameter.name}")


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[None]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits in a type that every operator takes, which float4 is not."""
    return tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor


def as_numpy_type(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits in a type that `.numpy()` takes, which bfloat16 and FP8 are not."""
    return tensor.view(_INTEGERS.get(tensor.dtype.itemsize, tensor.dtype))


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    return as_integers(tensor).clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def empty(spec: ArraySpec, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(stored_shape(spec.shape, spec.dtype), dtype=stored_type(spec.dtype))


def zeros(shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if dtype.itemsize > 1:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.zeros(shape, dtype=torch.uint8, device=device).view(dtype)


_PLACES: Final[dict[tuple[int, int], torch.device]] = {}


def _allocate(shape: tuple[int, ...], element: DType, kind: int, index: int) -> torch.Tensor:
    place = _PLACES.get((kind, index))
    if place is None:
        place = _PLACES[kind, index] = devices.from_dlpack(kind, index).to("torch")
    return torch.empty(shape, dtype=stored_type(element), device=place)


BRIDGE: Final = make_bridge(
    torch.Tensor, holds=_HELD, copy=contiguous_copy, allocate=_allocate, adopts_memory=True
)


@traced_as_constant
def _device(place: torch.device) -> tuple[str, int]:
    if place.type in ("cpu", "meta"):
        return place.type, 0
    found = devices.device(place)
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


DISPATCH: Final = Dispatcher("torch", describe, BRIDGE)


def bitcast(array: torch.Tensor, dtype: DType) -> torch.Tensor:
    target = stored_type(dtype)
    if target == torch.float4_e2m1fn_x2 and torch.compiler.is_exporting():
        target = torch.uint8  # torch.export cannot save FP4.
    return array if array.dtype == target else array.view(target)


def from_numpy(array: np.ndarray[Any, Any], like: Any = None) -> torch.Tensor:
    if like is not None and is_sharded(like):
        return replicated(from_numpy(array, like.to_local()), like.device_mesh)
    place = "cpu" if like is None else like.device
    if torch.compiler.is_dynamo_compiling():
        return torch.from_numpy(array).to(place)
    if like is not None and not like.is_cpu and array.size == 1 and array.dtype.kind in "if":
        # A copy from the host would wait for the stream, which graph capture forbids.
        held = stored_type(NUMPY.describe(array).dtype)
        return torch.full(array.shape, array.item(), dtype=held, device=place)
    element = NUMPY.describe(array).dtype
    values = np.array(NUMPY.to_numpy(array), order="C")
    if values.dtype.isbuiltin == 1:
        return bitcast(torch.from_numpy(values).to(place), element)
    return bitcast(torch.from_numpy(values.view(f"i{element.itemsize}")).to(place), element)

"""The adapter for PyTorch.

A plain eager call goes straight to native code; any other goes through `torch.ops`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from ferrule.core import cpu
from ferrule.core.devices import device as find_device
from ferrule.core.dtypes import UINT8, DType, lanes
from ferrule.core.errors import Error
from ferrule.core.memory import stored_shape
from ferrule.frameworks.torch import compat, gradients, operators, tensors
from ferrule.frameworks.torch.compat import is_observed
from ferrule.frameworks.torch.operators import OPEN_SLOTS
from ferrule.frameworks.torch.tensors import BRIDGE, DISPATCH, ELEMENTS, tensors_in
from ferrule.kernels.adapter import Adapter, Differentiable
from ferrule.kernels.autocast import cast_arguments
from ferrule.kernels.dispatch import unpack
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import ArraySpec, Shape
from ferrule.signature.sharding import ShardingRule

_T = TypeVar("_T")
_REAL: Final = frozenset(held for held in ELEMENTS if not held.is_complex)
_AUTOCAST: Final = (torch.float32, torch.bfloat16, torch.float16)


def _are_plain(values: Iterable[Any]) -> bool:
    """Whether each tensor means what its memory holds, and no more."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            if (value.requires_grad and is_grad_enabled()) or value.is_neg():
                return False
            # DLPack would pass off int4 and its kin as bytes.
            if value.dtype not in _REAL and (value.dtype not in ELEMENTS or value.is_conj()):
                return False
        elif kind is tuple or kind is list:
            if not _are_plain(value):
                return False
        elif kind is not float and isinstance(value, Tensor):
            return False
    return True


class TorchAdapter(Adapter):
    """The modules for Dynamo and DTensor take a second to import, so they wait until needed."""

    name = "torch"
    has_custom_gradients = True
    namespace = torch

    def call(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling():
            from ferrule.frameworks.torch import dynamo

            return dynamo.call(kernel._operator_name, args, kwargs)

        if kernel._autocast and kwargs.get("out") is None and compat.any_autocast():
            args = tuple(cast_arguments(self, kernel, DISPATCH.arrange(kernel, args, kwargs)[0]))
            kwargs = {}
        slots = OPEN_SLOTS.get(kernel)
        is_direct = not is_observed() and not (slots and compat.has_registered_kernel(slots))
        if is_direct and _are_plain(args) and (not kwargs or _are_plain(kwargs.values())):
            mutated = kernel._signature.mut_positions
            try:
                result = kernel._plan.call(BRIDGE, args, kwargs)
            except BaseException:
                # A kernel that fails may have written already.
                values, out = DISPATCH.arrange(kernel, args, kwargs)
                compat.increment_version(tensors_in([*(values[i] for i in mutated), out]))
                raise
            if result is not NotImplemented:
                if kwargs and kwargs.get("out") is not None:
                    compat.increment_version(tensors_in([result]))
                elif mutated:
                    results = unpack(result, len(kernel._signature.results))
                    compat.increment_version(tensors_in(results[: len(mutated)]))
                return result
        return operators.dispatch(kernel, args, kwargs)

    def register(self, kernel: Kernel) -> None:
        operators.operator_for(kernel)

    def describe(self, array: Tensor) -> ArraySpec:
        return tensors.describe(array)

    def is_contiguous(self, array: Tensor) -> bool:
        return bool(array.is_contiguous())

    def is_on_gpu(self, array: Tensor) -> bool:
        return bool(array.is_cuda)

    def device_of(self, array: Tensor) -> Any:
        return array.device

    def to_device(self, array: Tensor, device: Any) -> Tensor:
        if not isinstance(device, (str, int, torch.device)):
            device = find_device(device).to("torch")
        return array.to(device)

    def check_storage(self, array: Tensor, what: str) -> None:
        tensors.check_storage(array, what)

    def reshape(self, array: Tensor, shape: Shape) -> Tensor:
        if not torch.compiler.is_compiling() and not array.is_contiguous():
            tensors.check_storage(array, "a tensor")
        if array.dtype != torch.float4_e2m1fn_x2:
            return array.reshape(shape)
        stored = stored_shape(tuple(shape), ELEMENTS[array.dtype])
        return tensors.as_integers(array).reshape(stored).view(array.dtype)

    def bitcast(self, array: Tensor, dtype: DType) -> Tensor:
        return tensors.bitcast(array, dtype)

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def pad_rows(self, matrix: Tensor, count: int) -> Tensor:
        return torch.nn.functional.pad(matrix, (0, 0, 0, count))

    def split(self, array: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        return [*array.split([*sizes])]

    def unstack(self, array: Tensor) -> Sequence[Tensor]:
        return [*array.unbind()]

    def scalar(self, value: float, dtype: DType, like: Tensor) -> Tensor:
        # A fill needs no transfer to the device, and leaves the value symbolic under torch.compile.
        return like.new_full((1,), value, dtype=tensors.stored_type(dtype))

    def astype(self, array: Tensor, dtype: DType) -> Tensor:
        return array.to(tensors.stored_type(dtype))

    def to_numpy(self, array: Tensor) -> npt.NDArray[Any]:
        element, array = self.describe(array).dtype, self.gathered(array.detach())
        tensors.check_storage(array, "a tensor")
        array = array.resolve_conj().resolve_neg()
        bits: npt.NDArray[Any] = tensors.as_numpy_type(array).cpu().numpy()
        held: np.dtype[Any] = (UINT8 if lanes(element) > 1 else element).to("numpy")
        return bits.view(held)

    def from_numpy(self, array: npt.NDArray[Any], like: Tensor = None) -> Tensor:
        return tensors.from_numpy(array, like)

    def needs_gradient(self, array: Tensor) -> bool:
        return bool(array.requires_grad)

    def stop_gradient(self, array: Tensor) -> Tensor:
        return array.detach()

    def straight_through(self, array: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        result = function(array.detach())
        if self.is_sharded(array):
            from ferrule.frameworks.torch import sharding

            result = sharding.sharded_like(result, array)
        return gradients.straight_through(array, result)

    def custom_gradient(self, function: Differentiable, *inputs: Tensor | None) -> Tensor:
        if not is_observed() and _are_plain(inputs):
            return function.forward(*inputs)
        if any(map(tensors.is_sharded, inputs)):
            from ferrule.frameworks.torch import sharding

            # A gradient must be of its argument's kind.
            inputs = sharding.all_on_mesh(inputs)
        return gradients.custom_gradient(function, *inputs)

    def forbid_lost_gradient(
        self, array: Tensor, element: DType, reshaped: bool, message: str
    ) -> Tensor:
        # torch has no FP6, and reshapes FP4 only as bytes.
        as_integers = reshaped or tensors.stored_type(element) == torch.uint8
        if as_integers and array.requires_grad and is_grad_enabled():
            raise Error(message)
        return array

    def is_traced(self, array: Tensor) -> bool:
        return type(array) is not Tensor or bool(is_observed())

    def autocast_type(self, array: Tensor) -> Any:
        device = "cuda" if array.is_cuda else "cpu"
        is_cast = torch.is_autocast_enabled(device) and array.dtype in _AUTOCAST
        return torch.get_autocast_dtype(device) if is_cast else None

    def untraced(
        self, function: Callable[..., _T], options: tuple[Any, ...], operands: tuple[Any, ...]
    ) -> _T:
        if is_dynamo_compiling():
            from ferrule.frameworks.torch import dynamo

            return dynamo.untraced(function, options, operands)  # type: ignore[no-any-return]
        return function(*options, *operands)

    def uncompiled(self, function: Callable[..., _T]) -> Callable[..., _T]:
        return torch.compiler.disable(function)  # type: ignore[no-any-return]

    def error_for_tracer(self, error: Error) -> Error:
        if not compat.is_in_compilation():
            return error
        from ferrule.frameworks.torch import dynamo

        return dynamo.traceable(error)

    def is_sharded(self, array: Tensor) -> bool:
        return tensors.is_sharded(array)

    def run_on_shards(
        self,
        label: str,
        rule: ShardingRule,
        function: Callable[..., Sequence[Tensor]],
        operands: Sequence[Tensor],
        no_gradient: str,
    ) -> Sequence[Tensor]:
        """The kernels inside refuse a gradient themselves. Plain tensors count as replicated."""
        from ferrule.frameworks.torch import sharding

        return sharding.run_on_shards(label, rule, function, operands)

    has_own_ranks = is_sharded

    def gathered(self, array: Tensor) -> Tensor:
        if not self.is_sharded(array):
            return array
        from ferrule.frameworks.torch import sharding

        return sharding.gathered(array)


ADAPTER: Final = TorchAdapter()

if compat.EXTENSION_PATH:
    cpu.adopt_openmp(compat.EXTENSION_PATH)

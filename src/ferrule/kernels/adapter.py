"""What the rest of Ferrule asks of a framework."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from ferrule.core import frameworks
from ferrule.core.devices import device as find_device
from ferrule.core.dtypes import UINT8, DType
from ferrule.core.errors import DeviceError, Error, SignatureError
from ferrule.core.tracing import never_rewritten
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import ArraySpec, Shape
from ferrule.signature.sharding import ShardingRule

#: An array of any framework, or what stands for one in a trace. They share no base class.
Tensor: TypeAlias = Any
TensorT = TypeVar("TensorT")
_T = TypeVar("_T")


class Differentiable(abc.ABC):
    """A function of arrays with one result and a gradient of its own. It must be hashable.

    `needed` says which inputs need a gradient. An array that is absent is None.
    """

    @abc.abstractmethod
    def forward(self, *inputs: Tensor) -> Tensor: ...

    def forward_and_residuals(
        self, inputs: Sequence[Tensor], needed: Sequence[bool]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The result, and the new arrays that `backward` reads."""
        return self.forward(*inputs), ()

    @abc.abstractmethod
    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        """Which inputs `backward` reads."""

    @abc.abstractmethod
    def backward(
        self, inputs: Sequence[Tensor], cotangent: Tensor, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """One gradient for each input. The residuals follow the inputs in `inputs`."""


class Adapter(abc.ABC):
    """One framework. An adapter only translates: the checks are the same for all.

    The defaults suit a framework with no compiler, no gradients and one device.
    """

    name: ClassVar[str]
    has_custom_gradients: ClassVar[bool] = False
    #: Whether a call may have NumPy arrays beside its own.
    takes_numpy: ClassVar[bool] = False
    #: Its module of array functions, for those that the frameworks spell alike.
    namespace: ClassVar[Any] = np

    # Kernels.

    @abc.abstractmethod
    def call(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs or traces a kernel, with the arguments as its caller wrote them."""

    def register(self, kernel: Kernel) -> None:  # noqa: B027
        """Makes the kernel known to the framework's compiler."""

    # Arrays.

    @abc.abstractmethod
    def describe(self, array: Tensor) -> ArraySpec: ...

    @abc.abstractmethod
    def is_contiguous(self, array: Tensor) -> bool: ...

    def is_on_gpu(self, array: Tensor) -> bool:
        device = self.describe(array).device
        return device is not None and device.type == "cuda"

    def device_of(self, array: Tensor) -> Any:
        """As the framework names it."""
        return "cpu"

    def to_device(self, array: Tensor, device: Any) -> Tensor:
        """`device` is the framework's own, a `Device` or the name of one."""
        if find_device(device).type != "cpu":
            raise DeviceError(f"a {self.name} array cannot move to {device}; see ferrule.to")
        return array

    def check_storage(self, array: Tensor, what: str) -> None:  # noqa: B027
        """Refuses an array whose memory is gone, before the framework reads it."""

    @abc.abstractmethod
    def reshape(self, array: Tensor, shape: Shape) -> Tensor:
        """`shape` counts elements as `describe` does."""

    @abc.abstractmethod
    def bitcast(self, array: Tensor, dtype: DType) -> Tensor:
        """The same bytes as another type of that width, or packed elements to and from uint8.

        The result is uint8 where the framework lacks a type that uint8 may carry.
        """

    def as_stored(self, array: Tensor, element: DType) -> Tensor:
        """Codes or their bytes, in the type in which kernels return `element`."""
        return self.bitcast(array, element) if self.describe(array).dtype is UINT8 else array

    def astype(self, array: Tensor, dtype: DType) -> Tensor:
        """To float32, bfloat16 or float16."""
        return array.astype(dtype.to(self.name))

    @abc.abstractmethod
    def copy(self, array: Tensor) -> Tensor:
        """An array that later writes to `array` do not change."""

    def pad_rows(self, matrix: Tensor, count: int) -> Tensor:
        """With `count` more rows of zeros."""
        return self.namespace.pad(matrix, ((0, count), (0, 0)))

    def split(self, array: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """Along the first axis."""
        parts: Sequence[Tensor] = self.namespace.split(array, np.cumsum(sizes)[:-1].tolist())
        return parts

    def unstack(self, array: Tensor) -> Sequence[Tensor]:
        """Along the first axis."""
        return [part[0] for part in self.split(array, [1] * array.shape[0])]

    def scalar(self, value: float, dtype: DType, like: Tensor) -> Tensor:
        """An array of the one `value`, on the device of `like`."""
        return self.from_numpy(np.array([value], dtype.name), like)

    def as_seed(self, array: Tensor) -> Tensor:
        """`array`, or an integer drawn from it if it is the framework's kind of random key."""
        return array

    @abc.abstractmethod
    def to_numpy(self, array: Tensor) -> npt.NDArray[Any]:
        """The values on the host. Packed types come as uint8, with the last axis divided."""

    @abc.abstractmethod
    def from_numpy(self, array: npt.NDArray[Any], like: Tensor = None) -> Tensor:
        """The values in this framework, on the device of `like`."""

    # Gradients.

    def needs_gradient(self, array: Tensor) -> bool:
        """For frameworks that mark such arrays."""
        return False

    def stop_gradient(self, array: Tensor) -> Tensor:
        return array

    def straight_through(self, array: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function(array)`, of the same shape and type, with the gradient of the identity."""
        return function(array)

    def custom_gradient(self, function: Differentiable, *inputs: Tensor | None) -> Tensor:
        """`function.forward(*inputs)`, whose gradient is `function.backward`."""
        return function.forward(*inputs)

    def forbid_lost_gradient(
        self, array: Tensor, element: DType, reshaped: bool, message: str
    ) -> Tensor:
        """`array`, which is about to become codes alone.

        Raises `message` if it has a gradient and the codes travel as integers, where it would stop.
        """
        return array

    # Compilers.

    def is_traced(self, array: Tensor) -> bool:
        """Whether its values are unknown as yet."""
        return False

    def autocast_type(self, array: Tensor) -> Any:
        """The framework's dtype to which a matmul would cast `array` now, or None."""
        return None

    def untraced(
        self, function: Callable[..., _T], options: tuple[Any, ...], operands: tuple[Any, ...]
    ) -> _T:
        """`function(*options, *operands)`, hidden from a tracer that reads bytecode.

        `function` is defined at the top of a module, and the first operand is an array. Options are
        constants of a compiled graph, while numbers among the operands may change.
        """
        return function(*options, *operands)

    def uncompiled(self, function: Callable[..., _T]) -> Callable[..., _T]:
        """`function`, at which a tracer that reads bytecode breaks its graph."""
        return function

    def error_for_tracer(self, error: Error) -> Error:
        """`error`, in a class that the framework's tracer does not wrap."""
        return error

    # Several devices.

    def is_sharded(self, array: Tensor) -> bool:
        """Whether `array` may be spread over devices."""
        return False

    def run_on_shards(
        self,
        label: str,
        rule: ShardingRule,
        function: Callable[..., Sequence[Tensor]],
        operands: Sequence[Tensor],
        no_gradient: str,
    ) -> Sequence[Tensor]:
        """`function(*operands)` on each shard. Asking for its gradient raises `no_gradient`.

        Compilers cache by `function`, so equal calls must pass an equal one.
        """
        return function(*operands)

    def has_own_ranks(self, array: Tensor) -> bool:
        """Whether `array` stands for the shards of several processes, as a DTensor does."""
        return False

    def gathered(self, array: Tensor) -> Tensor:
        """The whole of such an array, on this rank."""
        return array


adapter_named: Callable[[str], Adapter] = frameworks.adapter_named
adapter_of_class: Callable[[type], Adapter | None] = frameworks.adapter_of_class


@never_rewritten
def adapter_for(array: Tensor, name: str = "the argument") -> Adapter:
    """The adapter of `array`'s framework. `name` is for the error when it is no array."""
    found = adapter_of_class(type(array))
    if found is None:
        raise SignatureError(
            f"{name} is expected to be a NumPy, PyTorch, JAX or Paddle array, "
            f"but got {type(array).__name__}"
        )
    return found

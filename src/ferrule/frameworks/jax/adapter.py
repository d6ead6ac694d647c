"""The adapter for JAX. Every call, eager or traced, is an XLA custom call into native code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from ferrule.core.devices import device as find_device
from ferrule.core.dtypes import UINT8, DType, lanes
from ferrule.core.errors import Code, DeviceError, Error
from ferrule.core.memory import contiguous_copy
from ferrule.frameworks.jax import arrays, gradients, programs, sharding
from ferrule.frameworks.jax.arrays import DISPATCH
from ferrule.frameworks.jax.autodiff import without_derivative
from ferrule.frameworks.jax.custom_call import Call
from ferrule.frameworks.jax.shard_map import vary_alike
from ferrule.frameworks.numpy.adapter import ADAPTER as NUMPY
from ferrule.kernels.adapter import Adapter, Differentiable
from ferrule.kernels.dispatch import unpack, unwrap_single
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import ArraySpec, Shape
from ferrule.signature.nesting import arrays_in
from ferrule.signature.sharding import ShardingRule

_T = TypeVar("_T")


class JaxAdapter(Adapter):
    """It registers nothing for a kernel: the one handler finds them all by name."""

    name = "jax"
    has_custom_gradients = takes_numpy = True
    namespace = jnp

    def call(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature = kernel.signature
        values, out = DISPATCH.arrange(kernel, args, kwargs)
        if out is not None:
            raise Error(
                f"{signature.short_name}: JAX arrays cannot be written, so out= is not supported",
                code=Code.UNIMPLEMENTED,
            )
        for index, parameter in zip(signature.mut_positions, signature.mutated, strict=True):
            given = args[index] if index < len(args) else kwargs.get(parameter.name)
            items = given if isinstance(given, (tuple, list)) else [given]
            if any(isinstance(item, np.ndarray) for item in items):
                raise DeviceError(
                    f"{signature.short_name}: {parameter.name} is written, so it is expected to be "
                    "a jax array like the others, but got a numpy array, which would not change"
                )
        operands = arrays_in([values[i] for i in signature.array_positions])
        try:
            returned = programs.run(Call.of(kernel, values), operands)
        except ValueError as error:
            if "incompatible devices" not in str(error):
                raise
            raise DeviceError(
                f"{signature.short_name}: the arrays are on different devices. {error}"
            ) from None
        if not signature.has_aux:
            return returned
        # Outside the compiled call, so that an eager one fails only if the derivative is used.
        results = [*unpack(returned, len(signature.results))]
        for index, result in enumerate(signature.results):
            guard = functools.partial(
                without_derivative, label=signature.short_name, name=result.name
            )
            results[index] = jax.tree.map(guard, results[index]) if result.aux else results[index]
        return unwrap_single(results)

    def untraced(
        self, function: Callable[..., _T], options: tuple[Any, ...], operands: tuple[Any, ...]
    ) -> _T:
        return function(*options, *map(arrays.unwrapped, operands))

    def as_seed(self, array: jax.Array) -> jax.Array:
        is_raw_key = (array.dtype, array.shape) == (np.uint32, (2,))
        is_key = is_raw_key or jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        return jax.random.bits(array, (1,), jnp.uint32) if is_key else array

    def describe(self, array: jax.Array) -> ArraySpec:
        return arrays.describe(array)

    def is_contiguous(self, array: jax.Array) -> bool:
        return True

    def is_on_gpu(self, array: jax.Array) -> bool:
        if self.is_traced(array):
            return bool(jax.default_backend() != "cpu")
        return any(device.platform != "cpu" for device in array.sharding.device_set)

    def device_of(self, array: jax.Array) -> Any:
        return array.device

    def to_device(self, array: jax.Array, device: Any) -> jax.Array:
        if not isinstance(device, jax.Device):
            device = find_device(device, "jax").to("jax")
        return jax.device_put(array, device)

    def is_traced(self, array: jax.Array) -> bool:
        return isinstance(array, jax.core.Tracer)

    def reshape(self, array: jax.Array, shape: Shape) -> jax.Array:
        return array.reshape(shape)

    def bitcast(self, array: jax.Array, dtype: DType) -> jax.Array:
        return arrays.bitcast(array, dtype)

    def copy(self, array: jax.Array) -> jax.Array:
        return array

    def to_numpy(self, array: jax.Array) -> npt.NDArray[Any]:
        is_packed = lanes(self.describe(array).dtype) > 1
        return np.asarray(self.bitcast(array, UINT8) if is_packed else array)

    def from_numpy(self, array: npt.NDArray[Any], like: jax.Array = None) -> jax.Array:
        """Not fixed to a device, so it follows `like` into any computation."""
        element = NUMPY.describe(array).dtype
        if arrays.held_as(element) is not element:
            return jnp.array(NUMPY.bitcast(array, UINT8))
        return jnp.array(contiguous_copy(array))

    def stop_gradient(self, array: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(array)

    def straight_through(
        self, array: jax.Array, function: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        values = arrays.sharded_like(function(self.stop_gradient(array)), array)
        return gradients.straight_through(*vary_alike([array, values]))

    def custom_gradient(self, function: Differentiable, *inputs: jax.Array | None) -> jax.Array:
        return gradients.custom_gradient(function, *inputs)

    def forbid_lost_gradient(
        self, array: jax.Array, element: DType, reshaped: bool, message: str
    ) -> jax.Array:
        is_integer = arrays.held_as(element) is UINT8
        return gradients.refuse_tangent(array, message) if is_integer else array

    def is_sharded(self, array: jax.Array) -> bool:
        return sharding.is_sharded(array)

    def run_on_shards(
        self,
        label: str,
        rule: ShardingRule,
        function: Callable[..., Sequence[jax.Array]],
        operands: Sequence[jax.Array],
        no_gradient: str,
    ) -> Sequence[jax.Array]:
        return sharding.run_on_shards(rule, function, no_gradient, list(operands))  # type: ignore[no-any-return]


ADAPTER: Final = JaxAdapter()

"""JAX arrays and tracers as the core sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ferrule.core.dtypes import UINT8, DType, byte_carried, column, lanes
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import DTypeError
from ferrule.core.memory import stored_shape
from ferrule.kernels.dispatch import Dispatcher
from ferrule.signature.binding import ArraySpec

#: Takes a call's operands, and returns its results.
Function: TypeAlias = Callable[..., tuple[Any, ...]]


def held_as(element: DType) -> DType:
    """The type of an array that holds `element`."""
    # JAX names the one-bit and six-bit types, but XLA cannot compute with their arrays.
    if not column(element, "xla") or element.bits == 1:
        if not byte_carried(element):
            raise DTypeError(f"jax has no {element}")
        return UINT8
    if jax.dtypes.canonicalize_dtype(element.to("jax")) != element.to("jax"):
        raise DTypeError(f"jax holds {element} only in x64 mode; turn on jax_enable_x64")
    return element


def struct_of(spec: ArraySpec) -> jax.ShapeDtypeStruct:
    held = held_as(spec.dtype)
    shape = spec.shape if held is spec.dtype else stored_shape(spec.shape, spec.dtype)
    return jax.ShapeDtypeStruct(shape, held.to("jax"))


def describe(array: jax.Array) -> ArraySpec:
    """Without a device: JAX places a computation, and refuses arrays that are fixed to two."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        raise DTypeError(f"{array.dtype} is not supported")
    return ArraySpec(find_dtype(array.dtype), tuple(array.shape))


def unwrapped(value: Any) -> Any:
    """The array in one of Flax's variables, or else `value`."""
    unwrap = None if isinstance(value, jax.Array) else getattr(type(value), "__jax_array__", None)
    return unwrap(value) if unwrap else value


def _constant(value: Any) -> jax.Array:
    """Floats are rounded to JAX's default width, as in its own functions."""
    held = jax.dtypes.canonicalize_dtype(find_dtype(value.dtype).to("numpy"))
    narrow = np.asarray(value).astype(held, copy=False)
    if held.kind in "iu" and not np.array_equal(narrow, value):
        raise DTypeError(f"a NumPy array does not fit {held}; turn on jax_enable_x64")
    return jnp.asarray(narrow)


def _convert(value: Any) -> Any:
    if not isinstance(value, jax.Array):
        if type(value) is np.ndarray or isinstance(value, np.generic):
            return _constant(value)
        value = unwrapped(value)
    if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(value) if is_key else value
    return value


DISPATCH: Final = Dispatcher("jax", describe, convert=_convert)


def bitcast(array: jax.Array, dtype: DType) -> jax.Array:
    source, target = describe(array).dtype, held_as(dtype)
    if source is target:
        return array
    if lanes(source) > 1:
        array = array.reshape(*stored_shape(array.shape, source), lanes(source))
        return bitcast(jax.lax.bitcast_convert_type(array, jnp.uint8), target)
    result = jax.lax.bitcast_convert_type(array, target.to("jax"))
    if lanes(target) == 1:
        return result
    return result.reshape(*array.shape[:-1], array.shape[-1] * lanes(target))


def sharded_like(array: Any, like: Any) -> Any:
    """`array` with the explicit sharding of `like`, as a gradient's type must have."""
    return sharded_as(array, jax.typeof(like))


def sharded_as(array: Any, aval: Any) -> Any:
    wanted = aval.sharding
    if not wanted.mesh.explicit_axes or jax.typeof(array).sharding == wanted:
        return array
    return jax.sharding.reshard(array, wanted)

"""JAX arrays and tracers as the core sees them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Final, cast

import jax
import jax.numpy as jnp
import numpy as np

from ferrule.core.adapters import Adapter, ArraySpec
from ferrule.core.dtypes import UINT8, DType, byte_carried, column, lanes
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import DTypeError
from ferrule.core.packing import stored_shape
from ferrule.frameworks import numpy as numpy_adapter

ADAPTER: Final = cast(Adapter, sys.modules["ferrule.frameworks.jax"])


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


def describe(array: Any) -> ArraySpec:
    """Without a device: JAX places a computation, and refuses arrays that are fixed to two."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        raise DTypeError(f"{array.dtype} is not supported; pass jax.random.key_data of a key")
    return ArraySpec(find_dtype(array.dtype), tuple(array.shape))


def reshape(array: Any, shape: Sequence[Any]) -> Any:
    return array.reshape(shape)


def transpose(array: Any, axes: Sequence[int]) -> Any:
    return array.transpose(axes)


def bitcast(array: Any, dtype: DType) -> Any:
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


def to_numpy(array: Any) -> np.ndarray[Any, Any]:
    return np.asarray(bitcast(array, UINT8) if lanes(describe(array).dtype) > 1 else array)


def from_numpy(array: np.ndarray[Any, Any], like: Any = None) -> Any:
    """Not fixed to a device, so it follows `like` into any computation."""
    element = numpy_adapter.describe(array).dtype
    if held_as(element) is not element:
        return jnp.array(numpy_adapter.bitcast(array, UINT8))
    return jnp.array(numpy_adapter.contiguous_copy(array))

"""JAX arrays."""

from __future__ import annotations

import functools
import math
from typing import Any, Final

import jax
import jax.numpy as jnp
import numpy as np

from ferrule.core.devices import CPU
from ferrule.core.dtypes import DTYPES, DType, column
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import Code, DTypeError, Error
from ferrule.core.memory import ALIGNMENT
from ferrule.frameworks.exchange import dlpack
from ferrule.frameworks.exchange.relayout import Exchange, Needs, Strides
from ferrule.frameworks.exchange.view import Packing, View, may_copy
from ferrule.frameworks.numpy import exchange as from_numpy

# XLA has numbers for the one-bit integers, but JAX cannot yet make arrays of them.
_TYPES: Final = {
    d: Packing.FLAT if d.bits < 8 else Packing.NONE
    for d in DTYPES
    if column(d, "xla") and d.bits > 1
}


def _lacks_cpu_backend(view: View) -> bool:
    """Whether it is host memory and JAX has no CPU backend, as under JAX_PLATFORMS=cuda."""
    if view.device is not CPU:
        return False
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        return True
    return False


def _check(view: View) -> str | None:
    kind = view.dtype.to("jax")
    if jax.dtypes.canonicalize_dtype(kind) != kind:
        raise DTypeError(
            f"jax would narrow {view.dtype} while x64 is off; "
            'call jax.config.update("jax_enable_x64", True), or cast the array first'
        )
    if _lacks_cpu_backend(view):
        return "it is on the host, and jax has no CPU backend here"
    view.device.to("jax")
    return f"JAX cannot import {view.dtype} without a copy" if view.dtype.bits < 8 else None


_ARRAY: Final = (jax.Array, jax.core.Tracer)
_NEEDS: Final = Needs("jax", _TYPES, Strides.PERMUTED, ALIGNMENT, has_read_only=True, check=_check)


def clone(x: Any) -> Any:
    # Waits, because `x` may share memory that its other owner is about to write.
    return jax.block_until_ready(jnp.copy(x))


def read(x: Any, copy: bool | None) -> View:
    if isinstance(x, jax.core.Tracer) or x.is_deleted():
        state = "is being traced" if isinstance(x, jax.core.Tracer) else "was deleted or donated"
        raise Error(f"a JAX array that {state} has no memory", code=Code.FAILED_PRECONDITION)
    element = find_dtype(x.dtype)
    if len(x.sharding.device_set) > 1:
        may_copy(copy, "it lies on several devices")
    elif element.bits < 8 and not element.mantissa_bits:
        # Its address is known, but nothing would keep a donation from freeing it.
        may_copy(copy, f"JAX cannot export {element} without a copy")
    else:
        view = dlpack.ask(x)
        view.read_only = view.immutable = True
        if view.device is not CPU:
            # JAX's own way to the host through DLPack needs its CPU backend.
            view.download = functools.partial(_download, x)
        return view
    return _download(x)


def _download(x: Any) -> View:
    # JAX keeps the host copy for later, so it stays read-only here.
    return from_numpy.read(np.asarray(x), None)


def _adopt(view: View) -> Any:
    if not _lacks_cpu_backend(view):
        return jax.dlpack.from_dlpack(view)
    # Waits, because the memory's owner may write to it once this returns.
    return jax.block_until_ready(jnp.array(from_numpy.write(view)))


def write(view: View) -> Any:
    if view.dtype.bits >= 8:
        return _adopt(view)
    packed = _adopt(view.as_bytes())
    return jax.block_until_ready(_from_bytes(packed, view.dtype, view.shape))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _from_bytes(packed: Any, element: DType, shape: tuple[int, ...]) -> Any:
    elements = jax.lax.bitcast_convert_type(packed, element.to("jax")).reshape(-1)
    return elements[: math.prod(shape)].reshape(shape)


EXCHANGE: Final = Exchange(_ARRAY, _NEEDS, read, write, clone)

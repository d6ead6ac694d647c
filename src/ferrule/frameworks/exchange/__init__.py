"""Arrays from one framework to another, by way of a `View` of their memory."""

from __future__ import annotations

import weakref
from typing import Any, Final, Literal, TypeVar, overload

import numpy.typing as npt

from ferrule.core import frameworks
from ferrule.core.errors import Error
from ferrule.core.tracing import never_rewritten
from ferrule.frameworks.exchange import dlpack
from ferrule.frameworks.exchange.relayout import Exchange, fit
from ferrule.frameworks.exchange.view import View
from ferrule.frameworks.pytrees import Node

__all__ = ["to"]

_Node = TypeVar("_Node", bound=Node)
_TARGETS: Final = frameworks.having("exchange")
#: The views that live results were made from, by a result's id and address.
_LENT: Final[weakref.WeakValueDictionary[tuple[int, int], View]] = weakref.WeakValueDictionary()


@overload
def to(  # type: ignore[overload-overlap]
    x: _Node, target: Literal["numpy", "torch", "jax", "paddle"], copy: bool | None = None
) -> _Node: ...


@overload
def to(x: object, target: Literal["numpy"], copy: bool | None = None) -> npt.NDArray[Any]: ...


@overload
def to(
    x: object, target: Literal["torch", "jax", "paddle", "tvm", "iree"], copy: bool | None = None
) -> Any: ...


@never_rewritten
def to(x: object, target: str, copy: bool | None = None) -> Any:
    """`x` as an array of "numpy", "torch", "jax", "paddle", "tvm" or "iree", bit for bit.

    `x` is an array of any of them, an IREE `HalBufferView`, any other DLPack producer, or a DLPack
    capsule. One that is already the target's comes back as it is. A `Quantized` or a `DelayedState`
    comes back as one that holds the target's arrays. IREE's arrays are on its "local-task" device.
    A type that the target lacks raises DTypeError, as a 64-bit type does for JAX while x64 is off.
    Gradients do not cross frameworks.

    `copy=None` shares memory when it can, `False` shares or raises, and `True` never shares.
    docs/exchange.md lists what needs a copy. Shared memory lives until its last view is gone, and
    any thread may drop that view. A torch tensor that was shared can no longer be resized. With
    `copy=False` read-only memory is shared too, and you must not write to it.

    Types below a byte are copied where the two sides store them differently. NumPy gives each
    element a byte. So does PyTorch, except that it packs FP4 in pairs along the last axis, which
    must be even. JAX, TVM FFI and IREE pack across the ends of rows, the first element in the
    lowest bits. JAX always copies these types in, and shares only FP4 out.

    GPU memory stays on its device, and the target's stream waits for the source's. Where it needs a
    copy, its own framework makes it. A JAX array on several devices, or of integers below a byte,
    arrives on the host. Without a CPU backend, JAX copies host memory to its default device.
    """
    if not isinstance(target, str) or target not in _TARGETS:
        raise Error(f"unknown target {target!r}; there are {', '.join(_TARGETS)}")
    if copy is not None and not isinstance(copy, bool):
        raise Error(f"copy is expected to be None, True or False, but got {copy!r}")
    if isinstance(x, Node):
        if target not in frameworks.having("adapter"):
            raise Error(f"a {type(x).__name__} cannot hold {target} arrays; convert its arrays")
        return x._mapped(lambda array: _array_to(array, target, copy))
    return _array_to(x, target, copy)


def _array_to(x: object, target: str, copy: bool | None) -> Any:
    cls: type = type(x)
    owner = frameworks.owner_of_array(cls)
    source, sink = _exchange(owner) if owner else None, _exchange(target)
    if source is sink:
        if not copy and isinstance(x, sink.array):
            return x
        if sink.clone:
            return sink.clone(x)

    view = source.read(x, copy) if source else dlpack.read(x, copy)
    # Holding the first owner, and not `x`, keeps endless trips back and forth from piling up.
    earlier = _LENT.get((id(x), view.address))
    if earlier is not None and earlier.covers(view):
        view.owner = earlier.owner
    view = fit(view, sink.needs, copy)
    result = sink.write(view)
    _LENT[id(result), view.address] = view
    return result


def _exchange(framework: str) -> Exchange:
    return frameworks.load(framework, "exchange").EXCHANGE  # type: ignore[no-any-return]

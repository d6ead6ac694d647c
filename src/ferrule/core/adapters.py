"""What the rest of Ferrule asks of a framework, and the lazy registry of those who answer."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Protocol

from ferrule.core.errors import Error, SignatureError
from ferrule.core.extras import require
from ferrule.core.tracing import (
    keep_paddles_tracers_out,
    never_rewritten,
    traceable_namespace,
    traced_as_constant,
)

if TYPE_CHECKING:
    import numpy as np

    from ferrule.core.devices import Device
    from ferrule.core.dtypes import DType
    from ferrule.core.operation import Operation

__all__ = ["Adapter", "ArraySpec", "adapter_for", "adapter_named", "traced_as_constant"]


class ArraySpec(NamedTuple):
    """An array without its values. `shape` counts logical elements, however they are packed."""

    dtype: DType
    shape: tuple[Any, ...]
    #: None while a tracer has not placed the array yet.
    device: Device | None = None


class Adapter(Protocol):
    """One framework. Adapters are modules, and they only translate: the checks are the core's."""

    name: str

    def describe(self, array: Any) -> ArraySpec: ...

    def call(self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs or traces a kernel, with the arguments as its caller wrote them."""

    def register(self, operation: Operation) -> None:
        """Makes the kernel known to the framework's compiler."""

    def reshape(self, array: Any, shape: Sequence[Any]) -> Any:
        """`shape` counts elements as `describe` does."""

    def transpose(self, array: Any, axes: Sequence[int]) -> Any: ...

    def bitcast(self, array: Any, dtype: DType) -> Any:
        """The same bytes as another type of that width, or packed elements to and from uint8.

        The result is uint8 where the framework lacks a type that uint8 may carry.
        """

    def stop_gradient(self, array: Any) -> Any: ...

    def straight_through(self, array: Any, function: Callable[[Any], Any]) -> Any:
        """`function(array)`, of the same shape and type, with the gradient of the identity."""

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        """The values on the host. Packed types come as uint8, with the last axis divided."""

    def from_numpy(self, array: np.ndarray[Any, Any], like: Any = None) -> Any:
        """The values in this framework, on the device of `like`."""


#: Each framework's adapter, and the array classes that it takes, as (package, class name).
_FRAMEWORKS: Final[dict[str, tuple[tuple[str, str], ...]]] = {
    "numpy": (("numpy", "ndarray"), ("numpy", "generic")),
    "raw": (("ferrule", "RawArray"),),
    "torch": (("torch", "Tensor"),),
    "jax": (("jax", "Array"), ("jax", "Tracer"), ("jaxlib", "ArrayImpl")),
    "paddle": (("paddle", "Tensor"), ("paddle", "Value")),
}
_NAME_OF_CLASS: Final[dict[type, str]] = {}
_LOADED: Final = traceable_namespace()


@traced_as_constant
def _load(name: str) -> str:
    if name not in _FRAMEWORKS:
        known = ", ".join(n for n in _FRAMEWORKS if n != "raw")
        raise Error(f"unknown framework {name!r}; there are {known}")
    if name != "raw":
        require(name, extra=name)
    if name == "paddle" and not hasattr(_LOADED, name):
        keep_paddles_tracers_out()
    setattr(_LOADED, name, importlib.import_module(f"ferrule.frameworks.{name}"))
    return name


@traced_as_constant
def _load_for_class(cls: type) -> str:
    try:
        return _NAME_OF_CLASS[cls]
    except KeyError:
        bases = {(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__}
    name = next((n for n, classes in _FRAMEWORKS.items() if bases.intersection(classes)), "")
    _NAME_OF_CLASS[cls] = name and _load(name)
    return name


def adapter_named(name: str) -> Adapter:
    """Imports the adapter, and with it the framework."""
    return getattr(_LOADED, _load(name))  # type: ignore[no-any-return]


@never_rewritten
def adapter_of_class(cls: type) -> Adapter | None:
    """The adapter for arrays of this class, or None. Classes are told by name, with no import."""
    name = _load_for_class(cls)
    return getattr(_LOADED, name) if name else None


@never_rewritten
def adapter_for(array: Any, name: str = "the argument") -> Adapter:
    """The adapter of `array`'s framework. `name` is for the error when it is no array."""
    found = adapter_of_class(type(array))
    if found is None:
        raise SignatureError(
            f"{name} is expected to be a NumPy, PyTorch, JAX or Paddle array, "
            f"but got {type(array).__name__}"
        )
    return found

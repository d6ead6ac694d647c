"""The one table of frameworks. Each has a package in `ferrule.frameworks`, loaded in parts.

A part is a module that is imported when it is first needed. Only `exchange` is required.

  Part         Holds                     For
  adapter      ADAPTER, an Adapter       Kernels and quantization
  exchange     EXCHANGE, an Exchange     ferrule.to
  naming       DTYPES and DEVICES        ferrule.dtype and ferrule.device
  driver       DRIVER, a Driver          testing.check
  collectives  connect, a Communicator   ferrule.distributed
  ddp          Hook                      ferrule.distributed.ddp_hook
  pytrees      register                  Passing a Quantized into compiled functions
  aliases      aliases and kernel_name   ferrule.kernel_name and ferrule.op_names

A new framework also needs an extra in pyproject.toml, its oldest version in `extras.py`, and its
name in `SYSTEMS` of `dtypes.py` and `devices.py` and in the overloads of `to`. If its arrays lack
DLPack's C exchange API, it needs a reader in native/call/.

The private names that Ferrule uses of a framework are in that package's `compat.py`, except the two
marks that `tracing.py` sets before any framework is loaded.
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any, Final, NamedTuple

from ferrule.core.errors import Error
from ferrule.core.extras import require
from ferrule.core.tracing import never_rewritten, traceable_namespace, traced_as_constant


class Framework(NamedTuple):
    #: What a program imports, and Ferrule's extra that installs it.
    module: str
    extra: str
    #: Its array classes as "package.Class". They are told by name, which needs no import.
    arrays: tuple[str, ...]
    #: The modules of its package that others ask for, as listed above.
    parts: tuple[str, ...]
    #: A module that is loaded wherever its compiler reads Ferrule's own bytecode.
    tracer: str | None = None


_COMMON: Final = ("adapter", "exchange", "naming", "driver")
FRAMEWORKS: Final = {
    "numpy": Framework(
        "numpy", "all", ("numpy.ndarray", "numpy.generic"), ("adapter", "exchange", "driver")
    ),
    "raw": Framework("numpy", "all", ("ferrule.RawArray",), ("adapter", "exchange")),
    "torch": Framework(
        "torch",
        "torch",
        ("torch.Tensor",),
        (*_COMMON, "collectives", "ddp", "pytrees"),
        "torch._dynamo",
    ),
    "jax": Framework(
        "jax",
        "jax",
        ("jax.Array", "jax.Tracer", "jaxlib.ArrayImpl", "jax.PRNGKeyArray", "flax.Variable"),
        (*_COMMON, "collectives", "pytrees"),
    ),
    "paddle": Framework(
        "paddle", "paddle", ("paddle.Tensor", "paddle.Value"), (*_COMMON, "aliases")
    ),
    "tvm": Framework("tvm_ffi", "all", ("tvm_ffi.Tensor",), ("exchange", "naming")),
    "iree": Framework(
        "iree.runtime", "iree", ("iree.DeviceArray", "iree.HalBufferView"), ("exchange", "naming")
    ),
}
_ADAPTERS: Final = traceable_namespace()
_ADAPTER_OF_CLASS: Final[dict[type, str]] = {}


def having(part: str) -> list[str]:
    """The frameworks that users can name and whose package has this module."""
    return [name for name, entry in FRAMEWORKS.items() if part in entry.parts and name != "raw"]


@functools.cache
def load(name: str, part: str) -> Any:
    """A module of a framework's package. Only `naming` works without the framework."""
    if part != "naming":
        require(FRAMEWORKS[name].module, extra=FRAMEWORKS[name].extra)
    return importlib.import_module(f"ferrule.frameworks.{name}.{part}")


@functools.lru_cache(maxsize=256)
def owner_of_array(cls: type) -> str | None:
    """The framework whose arrays are of this class."""
    bases = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__}
    return next((name for name, entry in FRAMEWORKS.items() if bases & {*entry.arrays}), None)


def owner_of_object(cls: type) -> str | None:
    """The framework that defines this class, such as that of a dtype or a device."""
    package = f"{cls.__module__.partition('.')[0]}."
    owners = (
        name
        for name in having("naming")
        if any(array.startswith(package) for array in FRAMEWORKS[name].arrays)
    )
    return next(owners, None)


@traced_as_constant
def _load_adapter(name: str) -> str:
    if name != "raw" and name not in having("adapter"):
        raise Error(f"unknown framework {name!r}; there are {', '.join(having('adapter'))}")
    setattr(_ADAPTERS, name, load(name, "adapter").ADAPTER)
    return name


@traced_as_constant
def _load_adapter_of_class(cls: type) -> str:
    if cls not in _ADAPTER_OF_CLASS:
        name = owner_of_array(cls)
        is_known = name is not None and "adapter" in FRAMEWORKS[name].parts
        _ADAPTER_OF_CLASS[cls] = _load_adapter(name) if name and is_known else ""
    return _ADAPTER_OF_CLASS[cls]


def adapter_named(name: str) -> Any:
    """Imports the adapter, and with it the framework. `kernels.adapter` has the typed versions."""
    return getattr(_ADAPTERS, _load_adapter(name))


@never_rewritten
def adapter_of_class(cls: type) -> Any:
    name = _load_adapter_of_class(cls)
    return getattr(_ADAPTERS, name) if name else None


def tracing_adapters() -> list[Any]:
    """The adapters of the frameworks that may be reading the caller's bytecode now."""
    return [
        adapter_named(name)
        for name, entry in FRAMEWORKS.items()
        if entry.tracer is not None and entry.tracer in sys.modules
    ]


def error_for_tracers(error: Error) -> Error:
    """`error`, in a class that an active tracer lets through."""
    for adapter in tracing_adapters():
        error = adapter.error_for_tracer(error)
    return error

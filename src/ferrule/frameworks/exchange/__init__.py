"""Arrays from one framework to another.

Each framework has a module here. Its `read` describes an array as a `View` of memory, its `NEEDS`
say what memory it can share, and its `write` makes an array from such a view.
"""

from __future__ import annotations

import functools
import importlib
import weakref
from typing import Any, Final

from ferrule.core.adapters import adapter_of_class
from ferrule.core.errors import Error
from ferrule.core.extras import require
from ferrule.core.tracing import never_rewritten
from ferrule.frameworks.exchange.fitting import fit
from ferrule.frameworks.exchange.view import View

__all__ = ["to"]

#: Each target's package, and the extra that installs it.
_TARGETS: Final = {
    "numpy": ("numpy", "all"),
    "torch": ("torch", "torch"),
    "jax": ("jax", "jax"),
    "paddle": ("paddle", "paddle"),
    "tvm": ("tvm_ffi", "all"),
    "iree": ("iree.runtime", "iree"),
}
_OTHER_CLASSES: Final = {
    ("tvm_ffi", "Tensor"): "tvm",
    ("iree", "DeviceArray"): "iree",
    ("iree", "HalBufferView"): "iree",
}
#: The views that live results were made from, by a result's id and address.
_LENT: Final[weakref.WeakValueDictionary[tuple[int, int], View]] = weakref.WeakValueDictionary()


@never_rewritten
def to(x: Any, target: str, copy: bool | None = None) -> Any:
    """`x` as an array of "numpy", "torch", "jax", "paddle", "tvm" or "iree", bit for bit.

    `x` is an array of any of them, any other DLPack producer, or a DLPack capsule. `copy=None`
    shares memory when it can, `False` shares or raises, and `True` never shares.
    """
    if not isinstance(target, str) or target not in _TARGETS:
        raise Error(f"unknown target {target!r}; there are {', '.join(_TARGETS)}")
    if copy is not None and not isinstance(copy, bool):
        raise Error(f"copy is expected to be None, True or False, but got {copy!r}")
    cls: type = type(x)
    source, sink = _module(_source_of(cls)), _module(target)
    if source is sink:
        if not copy and isinstance(x, sink.ARRAY):
            return x
        if hasattr(sink, "clone"):
            return sink.clone(x)
    view = source.read(x, copy)
    # Holding the first owner, and not `x`, keeps endless trips back and forth from piling up.
    earlier = _LENT.get((id(x), view.address))
    if earlier is not None and earlier.covers(view):
        view.owner = earlier.owner
    view = fit(view, sink.NEEDS, copy)
    result = sink.write(view)
    _LENT[id(result), view.address] = view
    return result


@functools.cache
def _module(name: str) -> Any:
    if name in _TARGETS:
        require(_TARGETS[name][0], extra=_TARGETS[name][1])
    return importlib.import_module(f"{__name__}.{name}")


@functools.lru_cache(maxsize=256)
def _source_of(cls: type) -> str:
    adapter = adapter_of_class(cls)
    if adapter is not None:
        return "numpy" if adapter.name == "raw" else adapter.name
    bases = ((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)
    return next((_OTHER_CLASSES[base] for base in bases if base in _OTHER_CLASSES), "dlpack")

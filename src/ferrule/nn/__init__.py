"""Modules that train in low precision or hold quantized weights, and converting a model to them.

`Linear` and `convert` are for PyTorch, and `dot_general` is for Flax. Each imports its framework
when it is first used.
"""

import importlib as _importlib
import typing as _typing

from ferrule.core import extras as _extras

if _typing.TYPE_CHECKING:
    from ferrule.nn.conversion import Report, convert
    from ferrule.nn.flax import dot_general
    from ferrule.nn.training import Linear

__all__ = ["Linear", "Report", "convert", "dot_general"]

#: The module of each name, and the framework that it needs.
_LAZY = {
    "Linear": ("training", "torch"),
    "Report": ("conversion", "torch"),
    "convert": ("conversion", "torch"),
    "dot_general": ("flax", "jax"),
}


def _import_lazily(name: str) -> _typing.Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ferrule.nn' has no attribute {name!r}")
    module, framework = _LAZY[name]
    _extras.require(framework, extra=framework)
    value = globals()[name] = getattr(_importlib.import_module(f"ferrule.nn.{module}"), name)
    return value


if not _typing.TYPE_CHECKING:
    __getattr__ = _import_lazily


def __dir__() -> list[str]:
    return __all__

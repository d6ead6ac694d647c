"""Tells the frameworks of Ferrule's classes, whichever is imported first."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, ClassVar, Final, Self

from ferrule.core import frameworks
from ferrule.core.errors import Error
from ferrule.kernels.adapter import Tensor


class Node:
    """An object that holds arrays, and passes into and out of compiled functions."""

    def _flatten(self) -> tuple[dict[str, Tensor], Any]:
        """Its arrays by attribute name, and a hashable context that holds all else."""
        raise NotImplementedError

    @classmethod
    def _unflatten(cls, context: Any, leaves: Sequence[Tensor]) -> Self:
        raise NotImplementedError

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        """With each array replaced by one of the same bits, in any framework or on any device."""
        arrays, context = self._flatten()
        return self._unflatten(context, [function(array) for array in arrays.values()])

    @staticmethod
    def _save_context(context: Any) -> Any:
        """Plain values for an exported program."""
        return context

    @staticmethod
    def _load_context(saved: Any) -> Any:
        return saved


#: For each framework that is installed but not imported yet, the classes that it has to learn of.
_WAITING: Final[dict[str, list[type]]] = {}


def register(*classes: type) -> None:
    """Makes each `Node` a pytree, and lets `torch.load` take all of `classes` as weights."""
    for name in frameworks.having("pytrees"):
        if sys.modules.get(name) is not None:
            importlib.import_module(name)  # Waits for another thread's import.
            _register_with(name, classes)
        elif name in _WAITING or (name not in sys.modules and importlib.util.find_spec(name)):
            _WAITING.setdefault(name, []).extend(classes)
            if _ImportHook not in sys.meta_path:
                sys.meta_path.insert(0, _ImportHook)


def _register_with(name: str, classes: Sequence[type]) -> None:
    """It may run inside the program's own import statement, so it must not raise."""
    array_class = frameworks.FRAMEWORKS[name].arrays[0].partition(".")[2]
    if not hasattr(sys.modules[name], array_class):
        return  # Some other module of that name.
    try:
        for cls in classes:
            frameworks.load(name, "pytrees").register(cls)
    except Error:
        pass  # The version is too old, which the first call will say.
    except Exception as error:
        import logging

        logging.getLogger("ferrule").warning(
            "ferrule: with this version of %s, do not pass a Quantized or a DelayedState into or "
            "out of a compiled function (%r)",
            name,
            error,
        )


class _ImportHook:
    """A finder that finds nothing itself. Python has no other way to hear of an import."""

    #: A finder that we ask may ask all others in turn. Python's import lock guards this.
    _asking: ClassVar[set[str]] = set()

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _WAITING or name in cls._asking:
            return None
        cls._asking.add(name)
        try:
            later: Any = itertools.dropwhile(lambda finder: finder is not cls, sys.meta_path)
            specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
            spec: ModuleSpec | None = next(filter(None, specs), None)
        finally:
            cls._asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a framework's loader until its module starts to run."""

    _loader: Any = None  # copy and pickle look for attributes before they restore this one.

    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register_with(module.__name__, _WAITING.pop(module.__name__, ()))
        if not _WAITING:
            # A new list, because another thread's import may be walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not _ImportHook]

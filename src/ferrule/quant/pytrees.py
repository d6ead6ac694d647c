"""Makes classes pytrees in each framework, at once or as soon as the program imports it."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Final

#: An object's arrays by attribute name, and a string that holds all else.
Flatten = Callable[[Any], tuple[dict[str, Any], str]]
Unflatten = Callable[[str, Sequence[Any]], Any]


class Node:
    """A base class, as Paddle's bytecode tracer cannot call the methods of a plain dataclass."""


def register(cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
    for name, tell in (("jax", _tell_jax), ("torch", _tell_torch), ("paddle", _tell_paddle)):
        action = functools.partial(tell, cls, flatten, unflatten)
        if sys.modules.get(name) is not None:
            action(importlib.import_module(name))  # Waits for another thread's import to end.
            continue
        _WAITING.setdefault(name, []).append(action)
        if _Watcher not in sys.meta_path:
            sys.meta_path.insert(0, _Watcher)


def _flatteners(flatten: Flatten, make_key: Callable[[str], Any]) -> tuple[Any, Any]:
    def plain(value: Any) -> tuple[list[Any], str]:
        leaves, context = flatten(value)
        return list(leaves.values()), context

    def keyed(value: Any) -> tuple[list[Any], str]:
        leaves, context = flatten(value)
        return [(make_key(name), leaf) for name, leaf in leaves.items()], context

    return plain, keyed


def _tell_jax(cls: type, flatten: Flatten, unflatten: Unflatten, jax: Any) -> None:
    plain, keyed = _flatteners(flatten, jax.tree_util.GetAttrKey)
    jax.tree_util.register_pytree_with_keys(cls, keyed, unflatten, plain)


def _tell_torch(cls: type, flatten: Flatten, unflatten: Unflatten, torch: Any) -> None:
    pytree = importlib.import_module("torch.utils._pytree")
    plain, keyed = _flatteners(flatten, pytree.GetAttrKey)
    pytree.register_pytree_node(
        cls,
        plain,
        lambda leaves, context: unflatten(context, list(leaves)),
        serialized_type_name=f"ferrule.{cls.__name__}",
        flatten_with_keys_fn=keyed,
    )
    torch.serialization.add_safe_globals([cls])


def _tell_paddle(cls: type, flatten: Flatten, unflatten: Unflatten, paddle: Any) -> None:
    """Paddle has no registry, so the three steps of its walk over nested values are extended.

    Without this, to_static would hand back the placeholders of its trace, whose use is a crash.
    """
    walker = importlib.import_module("paddle.utils.layers_utils")
    ours = {
        "is_sequence": lambda value: True,
        "_yield_value": lambda value: iter(flatten(value)[0].values()),
        "_sequence_like": lambda value, leaves: unflatten(flatten(value)[1], leaves),
    }

    def extended(theirs: Any, own: Any) -> Any:
        return lambda value, *rest: (own if type(value) is cls else theirs)(value, *rest)

    if all(hasattr(walker, name) for name in ours):
        for name, own in ours.items():
            setattr(walker, name, extended(getattr(walker, name), own))


_WAITING: Final[dict[str, list[Callable[[ModuleType], None]]]] = {}


class _Watcher:
    """A finder that finds nothing itself. Python has no other way to hear of an import."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _WAITING:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a framework's loader until its module starts to run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in _WAITING.pop(module.__name__, ()):
            action(module)

"""Makes classes pytrees in each framework, at once or as soon as the program imports it."""

from __future__ import annotations

import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, ClassVar, Final

#: An object's arrays by attribute name, and a string that holds all else.
Flatten = Callable[[Any], tuple[dict[str, Any], str]]
Unflatten = Callable[[str, Sequence[Any]], Any]


class Node:
    """A base class, as Paddle's bytecode tracer cannot call the methods of a plain dataclass."""


def register(cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
    for name, tell in (("jax", _tell_jax), ("torch", _tell_torch), ("paddle", _tell_paddle)):
        _WAITING.setdefault(name, []).append(functools.partial(tell, cls, flatten, unflatten))
        if sys.modules.get(name) is not None:
            _introduce(name, importlib.import_module(name))  # Waits for another thread's import.
        if name in _WAITING and _Watcher not in sys.meta_path:
            sys.meta_path.insert(0, _Watcher)


def _introduce(name: str, module: ModuleType) -> None:
    """It may run inside the program's own import statement, so it must not raise."""
    if not hasattr(module, "Array" if name == "jax" else "Tensor"):
        return  # Some other module of that name.
    for action in _WAITING.pop(name, ()):
        try:
            action(module)
        except Exception as error:
            import logging

            logging.getLogger("ferrule").warning(
                "ferrule: with this version of %s, do not pass a Quantized or a DelayedState "
                "into or out of a compiled function (%r)",
                name,
                error,
            )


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
        @functools.wraps(theirs)
        def step(*args: Any, **kwargs: Any) -> Any:
            return (own if args and type(args[0]) is cls else theirs)(*args, **kwargs)

        return step

    # All three or none, should a version lack one.
    vars(walker).update({name: extended(getattr(walker, name), own) for name, own in ours.items()})


_WAITING: Final[dict[str, list[Callable[[ModuleType], None]]]] = {}


class _Watcher:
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
            spec: Any = next(filter(None, specs), None)
        finally:
            cls._asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec  # type: ignore[no-any-return]


class _Loader:
    """Stands in for a framework's loader until its module starts to run."""

    _loader: Any = None  # copy and pickle look for attributes before they restore this one.

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _introduce(module.__name__, module)

"""A plain module is converted in place: it keeps its class, and gains another beside it."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import torch
from torch import nn


class Converted(nn.Module):
    #: What goes before the plain class's name.
    _prefix: ClassVar[str]
    _plain_class: ClassVar[type[nn.Module]]
    #: The attributes that the plain module lacks.
    _added: ClassVar[tuple[str, ...]]

    def _restore(self) -> None:
        """Makes it the plain module again."""
        for name in self._added:
            delattr(self, name)
        self.__class__ = self._plain_class

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "_joined_from" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        # Such a class has no name that pickle could find.
        return _empty, self._joined_from, self.__getstate__()


class Trainable(Converted):
    """It keeps the plain module's parameters, and rounds them in each forward pass."""

    #: The weights' type in the last eager call. A model may read a weight and never call its layer.
    _ran_in: torch.dtype | None

    def _note_call(self, dtype: torch.dtype) -> None:
        # Dynamo refuses a change of state inside a checkpointed region.
        if not torch.compiler.is_compiling():
            self._ran_in = dtype


def become(module: nn.Module, kind: type[Converted], *, keeps_forward: bool = False) -> None:
    """With `keeps_forward` its own `forward` stays, and reaches that of `kind` by `super()`."""
    plain: Any = type(module)
    added: Any = kind
    is_made_for_it = getattr(kind, "_plain_class", None) is plain
    module.__class__ = kind if is_made_for_it else _joined(added, plain, keeps_forward)


def plain_class(module: nn.Module) -> type[nn.Module]:
    return module._plain_class if isinstance(module, Converted) else type(module)


@functools.cache
def _joined(kind: Any, plain: type, keeps_forward: bool) -> type:
    bases = (plain, kind) if keeps_forward else (kind, plain)
    attributes = {"_plain_class": plain, "_joined_from": (kind, plain, keeps_forward)}
    return type(f"{kind._prefix}{plain.__name__}", bases, attributes)


def _empty(kind: Any, plain: type, keeps_forward: bool) -> object:
    return object.__new__(_joined(kind, plain, keeps_forward))

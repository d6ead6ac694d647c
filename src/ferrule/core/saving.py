"""Objects are saved under their public names, with a version, so that the code may move."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, Final, TypeVar

from ferrule.core.errors import Code, Error

_T = TypeVar("_T")

#: Version 1 recorded no version, and used the name of the defining module.
VERSION: Final = 2
#: What pickles may name, each with the name that version 1 gave it. Those names must stay.
SAVED: Final[dict[Any, str]] = {}


def saved_in(module: str) -> Callable[[_T], _T]:
    """Makes pickle name a class or a function by the public `module` that exports it."""

    def rename(definition: Any) -> Any:
        SAVED[definition] = f"{definition.__module__}.{definition.__qualname__}"
        if isinstance(definition, type):  # Others would look its annotations up in the new module.
            definition.__annotations__ = inspect.get_annotations(definition, eval_str=True)
        definition.__module__ = module
        return definition

    return rename


def answer_for(package: str, *old_modules: str) -> None:
    """Lets a public package stand in for modules under it that version 1's pickles name."""
    for name in old_modules:
        sys.modules[f"{package}.{name}"] = sys.modules[package]


def check_version(state: Mapping[str, Any], what: str) -> None:
    if state.get("version", 1) > VERSION:
        raise Error(
            f"this {what} was saved in format version {state['version']}, but this Ferrule reads "
            f"up to version {VERSION}; upgrade Ferrule",
            code=Code.INCOMPATIBLE,
        )

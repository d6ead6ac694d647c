"""Objects are saved under their public names, with a version, so that the code may move."""

from __future__ import annotations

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
        definition.__module__ = module
        return definition

    return rename


def check_version(state: Mapping[str, Any], what: str) -> None:
    if state.get("version", 1) > VERSION:
        raise Error(
            f"this {what} was saved in format version {state['version']}, but this Ferrule reads "
            f"up to version {VERSION}; upgrade Ferrule",
            code=Code.INCOMPATIBLE,
        )

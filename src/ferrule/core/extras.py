"""Optional dependencies."""

from __future__ import annotations

import importlib
from typing import Any

from ferrule.core.errors import Code, Error


def require(module: str, *, extra: str) -> Any:
    """Imports `module`, or raises an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The package is there, and one of its own imports is broken.
        raise Error(
            f'{module} is not installed; run `pip install ".[{extra}]"` in a clone of Ferrule',
            code=Code.UNAVAILABLE,
        ) from None

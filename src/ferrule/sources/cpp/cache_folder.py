"""Where compiled kernels are kept between runs."""

from __future__ import annotations

import os
from pathlib import Path

from ferrule.core.errors import Code, Error


def cache_folder(name: str) -> Path:
    """The folder `name` under FERRULE_CACHE_DIR or the user's cache, created if need be."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        root = Path(os.environ.get("FERRULE_CACHE_DIR") or f"{base}/ferrule").expanduser()
        folder = root.absolute() / name
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        raise unwritable(error) from None
    return folder


def unwritable(cause: Exception) -> Error:
    return Error(
        f"cannot write to the kernel cache: {cause}; set FERRULE_CACHE_DIR to a writable folder",
        code=Code.FAILED_PRECONDITION,
    )

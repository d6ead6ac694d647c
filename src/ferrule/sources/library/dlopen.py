"""Opens what a path holds now. Plain dlopen answers with whatever it once loaded from there."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Final

from ferrule.core import cpu
from ferrule.core.errors import Code, Error
from ferrule.core.forking import fork_safe_lock
from ferrule.sources.library.elf import check_library

_LOCK: Final = fork_safe_lock()
#: For each path, the files that were loaded from it: by device and inode, their size and time.
_LOADED: Final[dict[Path, dict[tuple[int, int], tuple[int, int]]]] = {}


def open_library(path: Path) -> tuple[ctypes.CDLL, str]:
    """The library, which stays loaded for good, and the name by which dlopen finds it again."""
    check_library(path)
    cpu.num_threads()  # Starts the pool that the library's loops use.
    real = path.resolve()
    with _LOCK:
        status = real.stat()
        identity, version = (status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns)
        files = _LOADED.setdefault(real, {})
        if files.get(identity, version) != version:
            raise Error(
                f"{path} was written over while it was loaded; restart Python, and in future "
                "delete the old file before putting a new one there",
                code=Code.FAILED_PRECONDITION,
            )
        # dlopen compares names first and inodes second, so each file gets a spelling of its own.
        number = [*files, identity].index(identity) + 1
        name = f"{real.parent}{os.sep}{'./' * number}{real.name}"
        try:
            library = ctypes.CDLL(name)
        except OSError as error:
            cause = str(error).removeprefix(f"{name}: ")
            raise Error(f"cannot load {path}: {cause}", code=Code.FAILED_PRECONDITION) from None
        files[identity] = version
    return library, name

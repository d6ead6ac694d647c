"""Tells whether native code wrote to some memory, even if it stored the values already there."""

from __future__ import annotations

import functools
import mmap
import tempfile
from typing import Any

import numpy as np


class WriteWatch:
    """`array` is a page-aligned copy of a non-empty array.

    A private mapping of a file follows changes to the file, except in pages that were written to.
    """

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        with tempfile.TemporaryFile() as file:
            file.write(array.tobytes())
            file.flush()
            self._file, self._private = (
                np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), np.uint8)
                for access in (mmap.ACCESS_WRITE, mmap.ACCESS_COPY)
            )
        self.array = self._private.view(array.dtype).reshape(array.shape)

    def written(self) -> bool:
        """Overwrites some of the array's values. Always true where watches do not work."""
        pages = slice(None, None, mmap.PAGESIZE)
        self._file[pages] = ~self._private[pages]
        return bool((self._file[pages] != self._private[pages]).any())


@functools.cache
def watches_work() -> bool:
    """POSIX leaves open whether a private mapping follows its file."""
    return not WriteWatch(np.zeros(1, np.uint8)).written()

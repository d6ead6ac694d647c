"""Tells whether a file is still the one that a job began to read."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from ferrule.core.errors import CheckpointError, Code


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    #: Unlike the time of modification, no copying tool can set this one back. A new mode or hard
    #: link moves it too, and so counts as a change.
    changed: int

    @classmethod
    def of(cls, file: Path | int) -> Stamp:
        status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def require(self, path: Path, descriptor: int | None = None) -> None:
        """Raises if the file has changed. After a read, this vouches for what was read."""
        if Stamp.of(path if descriptor is None else descriptor) != self:
            raise CheckpointError(
                f"{path} has changed since the checkpoint was opened; "
                "try again when nothing writes to it",
                code=Code.ABORTED,
            )

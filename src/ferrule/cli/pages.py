"""The HTML file of `--report`."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from ferrule.checkpoint.files.io import reporting, write_whole
from ferrule.cli.terminal import warn
from ferrule.core.errors import CheckpointError, Code


def require_html(page: Path) -> None:
    if page.is_file() and page.suffix.lower() not in (".html", ".htm"):
        raise CheckpointError(f"--report would overwrite {page}, which is no HTML file")


def require_writable(page: Path) -> None:
    """Fails before a long run, and not after it."""
    with reporting("write", page):
        if page.is_dir():
            raise CheckpointError(f"cannot write {page}: it is a folder")
        require_html(page)
        if page.exists() and not os.access(page, os.W_OK):
            message = f"cannot write {page}: Permission denied"
            raise CheckpointError(message, code=Code.PERMISSION_DENIED)
        if page.exists() and not page.is_file():  # A pipe or a device is written as it is.
            return
        folder = next(parent for parent in page.resolve().parents if parent.exists())
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:  # Its file name is of no use to the user.
            raise OSError(error.errno, error.strerror) from None


def write(page: Path, content: str) -> bool:
    """Returns whether it succeeded. It only prints its error, as the results are still wanted."""
    try:
        write_whole(page, content.encode())
    except CheckpointError as error:
        warn(f"error: {error}")
        return False
    return True

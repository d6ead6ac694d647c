"""Standard streams that are closed, full or gone."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ferrule.checkpoint.files.io import code_of
from ferrule.core.errors import Error

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class OutputError(Error):
    """Standard output takes no more."""

    #: Whether its reader has only seen enough, as in `ferrule dtypes | head`.
    is_closed_pipe = False


class _Diagnostics(io.FileIO):
    """A job must not fail because nobody can be told how it is going."""

    def write(self, data: ReadableBuffer, /) -> int:
        with contextlib.suppress(OSError):
            if count := super().write(data):
                return count
        return memoryview(data).nbytes


def prepare() -> None:
    # The next file to be opened would take a closed stream's number, and receive its messages.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    if sys.stdout is None:
        sys.stdout = io.TextIOWrapper(io.FileIO(os.devnull, "w"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
        if isinstance(sys.stdout.buffer, io.FileIO):
            # With PYTHONUNBUFFERED, the rest of a partial write would be lost without an error.
            sys.stdout = _lines(io.FileIO(1, "w", closefd=False), sys.stdout.encoding)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _lines(_Diagnostics(2, "w", closefd=False), sys.stdout.encoding)


@contextlib.contextmanager
def writing_output() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Python would try again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        failure = OutputError(
            f"cannot write standard output: {error.strerror}", code=code_of(error)
        )
        failure.is_closed_pipe = isinstance(error, BrokenPipeError)
        raise failure from None


def _lines(file: io.FileIO, encoding: str) -> io.TextIOWrapper:
    buffered = io.BufferedWriter(file)
    return io.TextIOWrapper(buffered, encoding, "backslashreplace", line_buffering=True)

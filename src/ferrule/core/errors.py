"""Ferrule's exceptions and their canonical codes."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any


class Code(enum.IntEnum):
    """Canonical status codes, numbered as in XLA and IREE. The last two are IREE's alone."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16
    DEFERRED = 17
    INCOMPATIBLE = 18


class Error(RuntimeError):
    """Every failure that Ferrule reports. It pickles with its attributes and its notes.

    `file` and `line` say where it arose in C++, or who called CUDA or NCCL from Python.
    """

    code: Code = Code.INVALID_ARGUMENT
    file: str | None = None
    line: int | None = None
    #: Whether the device context is lost, so that the process must restart.
    fatal: bool = False

    def __init__(self, message: str, *, code: Code | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = Code(code)

    def __reduce__(self) -> tuple[Any, ...]:
        # Skips __init__, so that subclasses with other arguments pickle too.
        return _restore, (type(self), self.args), self.__dict__


def _restore(cls: type[Error], args: tuple[Any, ...]) -> Error:
    error = cls.__new__(cls)
    error.args = args
    return error


class DTypeError(Error):
    """A type is wrong, unknown, or missing from a system."""


class ShapeError(Error):
    """A rank, size or memory layout is wrong."""


class DeviceError(Error):
    """A device or backend is wrong or unsupported, or arguments are not in one place."""


class SignatureError(Error):
    """A signature is malformed, or a call does not fit it."""

    #: Where the fault is in a malformed signature's line, counted from 1.
    column: int | None = None


class CheckpointError(Error):
    """A checkpoint cannot be read or written."""


def either(choices: Iterable[object]) -> str:
    """The choices as a message lists them: "a, b or c"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last

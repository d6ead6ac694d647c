"""Makes a fork wait while another thread is importing or registering something for Ferrule.

A child has only the thread that forked. It would inherit the other's locks held for good, and its
modules half run.
"""

from __future__ import annotations

import _imp
import contextlib
import functools
import importlib
import math
import os
import sys
import threading
import time
from types import FrameType
from typing import Final

_PACKAGE: Final = __file__.rsplit(os.sep, 2)[0] + os.sep
#: The other thread may be waiting for the one that forks, so the wait must end.
_TIMEOUT_SECONDS: Final = 30
_LOCKS: Final[list[threading.RLock]] = []


class _Fork(threading.local):
    def __init__(self) -> None:
        self.held = contextlib.ExitStack()
        self.deadline = math.inf


_FORK: Final = _Fork()


def fork_safe_lock() -> threading.RLock:
    """A lock that no other thread holds at a fork. It lasts for good, and is to be held briefly."""
    lock = threading.RLock()
    _LOCKS.append(lock)
    return lock


def _calls_of_other_threads() -> list[list[str]]:
    """For each thread inside Ferrule, the files of its frames up to the outermost of ours."""
    calls = []
    for thread, innermost in sys._current_frames().items():
        files: list[str] = []
        frame: FrameType | None = innermost
        while frame is not None:
            files.append(frame.f_code.co_filename)
            frame = frame.f_back
        while files and not files[-1].startswith(_PACKAGE):
            files.pop()
        if files and thread != threading.get_ident():
            calls.append(files)
    return calls


def _hold_other_threads(held: contextlib.ExitStack) -> bool:
    """Keeps them from starting to import or register. False if one is in the middle of that."""
    if not _calls_of_other_threads():
        return True
    _imp.acquire_lock()
    held.callback(_imp.release_lock)
    for lock in _LOCKS:
        if not lock.acquire(blocking=False):
            return False
        held.callback(lock.release)
    return not any("<frozen importlib._bootstrap>" in files for files in _calls_of_other_threads())


def _before_fork() -> None:
    _FORK.deadline = min(_FORK.deadline, time.monotonic() + _TIMEOUT_SECONDS)
    while not _hold_other_threads(_FORK.held) and time.monotonic() < _FORK.deadline:
        _FORK.held.close()
        time.sleep(0.001)


def _after_fork() -> None:
    _FORK.deadline = math.inf
    _FORK.held.close()


def _register() -> None:
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )


@functools.cache
def outrank_logging() -> None:
    """For use before a package's imports, which need a lock that logging's fork handler takes.

    Handlers run newest first, so ours is registered again. Importing logging is slow.
    """
    importlib.import_module("logging")
    _register()


_register()

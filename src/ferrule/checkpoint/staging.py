"""The hidden folder in which a result grows, until one rename makes it the destination."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ferrule.checkpoint.companions import CONFIG
from ferrule.checkpoint.files import reporting, sync
from ferrule.checkpoint.source import Location, Source
from ferrule.core.errors import CheckpointError, Code, Error

_SUFFIX = ".ferrule-partial"
# After these the same job may succeed, so what it has finished is worth keeping.
_PASSING = (Code.RESOURCE_EXHAUSTED, Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE, Code.ABORTED)


class Staging:
    def __init__(self, destination: Location, source: Source, *, overwrite: bool) -> None:
        self.label = os.fspath(destination)
        if not self.label or "\0" in self.label:
            raise CheckpointError(f"{self.label!r} is not the name of a folder")
        self._overwrite = overwrite
        with reporting("write", self.label):
            self.destination = path = Path(os.path.realpath(os.path.expanduser(self.label)))  # noqa: PTH111
            # A mounted volume, or the folder that a shell is in, cannot be replaced by a rename.
            self._is_inside = path.is_dir() and (
                os.path.ismount(path)
                or path == Path.cwd()
                or not os.access(path.parent, os.W_OK)
                or (path / _SUFFIX).is_dir()
            )
            self.root = (
                path / _SUFFIX if self._is_inside else path.parent / f".{path.name}{_SUFFIX}"
            )
            self.folder = self.root / "result"
            self._require_apart(source)
            self._require_vacant()

    @contextlib.contextmanager
    def held(self, job: str) -> Iterator[None]:
        """Owns the folder. What an interrupted run left in it stays, if that was the same `job`."""
        with reporting("write", self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            with (self.root / "lock").open("a") as lock:
                self._lock(lock.fileno())
                try:
                    self._resume(job)
                    yield
                except BaseException as error:
                    self._abandon(error)
                    raise
                shutil.rmtree(self.root, ignore_errors=True)

    def require_space(self, size: int) -> None:
        disk = os.statvfs(self.root)
        free = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
        if disk.f_blocks and size > free:
            raise CheckpointError(
                f"no space for {self.label}: it needs {size / 1e6:,.1f} MB more, "
                f"and {free / 1e6:,.1f} MB are free",
                code=Code.RESOURCE_EXHAUSTED,
            )

    def finished(self, name: str) -> Any:
        """What was recorded with the shard `name`, or None unless it is finished and untouched."""
        try:
            record = json.loads((self.root / f"{name}.json").read_bytes())
            return record["note"] if record["file"] == _identity(self.folder / name) else None
        except (OSError, ValueError):
            return None

    def finish(self, draft: Path, name: str, note: Any) -> None:
        sync(draft)
        record = {"file": _identity(draft), "note": note}
        (self.root / f"{name}.json").write_text(json.dumps(record))
        draft.rename(self.folder / name)

    def publish(self, others: Iterable[Path]) -> None:
        """`others` are the files besides the shards, which are on the disk already."""
        others = [*others]
        for path in (*others, *{self.folder, *(path.parent for path in others)}):
            sync(path)
        self._require_vacant()
        if self._is_inside:
            self._move_files()
        else:
            if self._occupants():
                self.destination.rename(self.root / "replaced")
            self.folder.rename(self.destination)
        sync(self.root.parent)

    def _move_files(self) -> None:
        # Without its config no loader takes the folder for a model, so that goes first and last.
        moving = self.root / "moving"
        moving.touch()
        (self.root / "replaced").mkdir()
        for path in sorted(self._occupants(), key=lambda path: path.name != CONFIG):
            path.rename(self.root / "replaced" / path.name)
        for path in sorted(self.folder.iterdir(), key=lambda path: path.name == CONFIG):
            path.rename(self.destination / path.name)
        moving.unlink()

    def _occupants(self) -> list[Path]:
        paths = self.destination.iterdir() if self.destination.is_dir() else ()
        return [path for path in paths if path.name not in (_SUFFIX, "lost+found")]

    def _require_apart(self, source: Source) -> None:
        origin = source.path.resolve()
        if self.destination.is_relative_to(origin):
            raise CheckpointError(
                f"{self.label} is the source or inside it; choose a folder outside {source.label}"
            )
        # The source may consist of links to files elsewhere.
        for path in (origin, source.folder.resolve(), *(s.path.resolve() for s in source.shards)):
            if path.is_relative_to(self.destination) or path.is_relative_to(self.root):
                raise CheckpointError(
                    f"{self.label} holds the source, {path}; choose another folder"
                )

    def _require_vacant(self) -> None:
        if self.destination.exists() and not self.destination.is_dir():
            raise CheckpointError(f"{self.label} exists and is no folder", code=Code.ALREADY_EXISTS)
        names = [path.name for path in self._occupants()]
        if not names or (self.root / "moving").exists():
            return
        if not self._overwrite:
            advice = "choose another folder, or replace it with --overwrite"
        elif ".git" in names or not any(name.endswith(".safetensors") for name in names):
            advice = "--overwrite replaces only a checkpoint, and never a Git repository"
        else:
            return
        raise CheckpointError(f"{self.label} already exists; {advice}", code=Code.ALREADY_EXISTS)

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_taken = os.fstat(descriptor).st_nlink == 0  # Its holder has just finished.
        except OSError as error:
            is_taken = error.errno == errno.EAGAIN  # Some network file systems have no locks.
        if is_taken:
            raise CheckpointError(f"another run is writing {self.label}", code=Code.ALREADY_EXISTS)

    def _resume(self, job: str) -> None:
        record = self.root / "job"
        is_same = record.exists() and record.read_bytes() == job.encode()
        self._tidy(keep_shards=is_same)
        self.folder.mkdir(exist_ok=True)
        if not is_same:
            record.write_text(job)

    def _tidy(self, *, keep_shards: bool) -> bool:
        """Removes all that is unfinished, and says whether anything is left."""
        shards = self.folder.glob("*.safetensors") if keep_shards else ()
        names = [path.name for path in shards if self.finished(path.name) is not None]
        kept = {self.root / name for name in ("lock", "job", "moving", "result")}
        kept |= {path for n in names for path in (self.folder / n, self.root / f"{n}.json")}
        for path in {*self.root.glob("*"), *self.folder.glob("*")} - kept:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        return bool(names) or (self.root / "moving").exists()

    def _abandon(self, error: BaseException) -> None:
        may_resume = not isinstance(error, Error) or error.code in _PASSING
        with contextlib.suppress(OSError):
            if (self.root / "replaced").exists() and not self.destination.exists():
                (self.root / "replaced").rename(self.destination)
            if not self._tidy(keep_shards=may_resume):
                shutil.rmtree(self.root)


def _identity(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]

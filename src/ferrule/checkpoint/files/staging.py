"""The hidden folder in which a result grows, until it is moved to the destination."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ferrule.checkpoint.files.io import reporting, sync
from ferrule.checkpoint.files.ownership import Replacement, plan_replacement
from ferrule.checkpoint.files.source import Location, Source
from ferrule.checkpoint.files.swap import PARTIAL, Swap, identity
from ferrule.core.errors import CheckpointError, Code, Error

# After these the same job may succeed, so what it has finished is worth keeping.
_RESUMABLE = (
    *(Code.RESOURCE_EXHAUSTED, Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE),
    *(Code.ABORTED, Code.ALREADY_EXISTS),
)


class Staging:
    def __init__(self, destination: Location, source: Source, *, overwrite: bool) -> None:
        self.label = os.fspath(destination)
        if not self.label or "\0" in self.label:
            raise CheckpointError(f"{self.label!r} is not the name of a folder")
        self._source, self._overwrite = source, overwrite
        with reporting("write", self.label):
            self.destination = Path(os.path.realpath(os.path.expanduser(self.label)))  # noqa: PTH111
            self.root = _root_of(self.destination)
            self._swap = Swap(self.root, self.destination)
            self.folder = self._swap.new
            #: A folder for work other than shards, which is kept and dropped as they are.
            self.store = self.root / "store"
            self._require_apart()
            self._require_available()

    def preview(self, names: Collection[Path]) -> list[str]:
        """The warnings that publishing the files `names` would give. It raises as that would."""
        with reporting("write", self.label):
            return self._replacement(names).warnings if self._swap.is_settled else []

    @contextlib.contextmanager
    def held(self, job: str, names: Collection[Path]) -> Iterator[None]:
        """Owns the folder. What an interrupted run left in it stays, if that was the same `job`."""
        with reporting("write", self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            lock = (self.root / "lock").open("a")
        with lock:
            self._lock(lock.fileno())
            try:
                with reporting("write", self.root):
                    self._swap.settle()
                    self._replacement(names)
                    self._resume(job)
                yield
            except BaseException as error:
                self._abandon(error)
                raise
            with contextlib.suppress(OSError):
                (self.root / "job").unlink()
            shutil.rmtree(self.root, ignore_errors=True)

    def require_space(self, size: int) -> None:
        with reporting("write", self.root):
            disk = os.statvfs(self.root)
        free = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
        if disk.f_blocks and size > free:
            raise CheckpointError(
                f"no space for {self.label}: it needs {size / 1e6:,.1f} MB more, "
                f"and {free / 1e6:,.1f} MB are free",
                code=Code.RESOURCE_EXHAUSTED,
            )

    def kept_bytes(self) -> int:
        """What an interrupted run has written already."""
        with reporting("read", self.root):
            return sum(p.stat().st_size for p in (*self.store.glob("*"), *self.folder.glob("*")))

    def finished(self, name: str) -> Any:
        """What was recorded with the shard `name`, or None unless it is finished and untouched."""
        try:
            record = json.loads((self.root / f"{name}.json").read_bytes())
            return record["note"] if record["file"] == identity(self.folder / name) else None
        except (OSError, ValueError):
            return None

    def finish(self, draft: Path, name: str, note: Any) -> None:
        sync(draft)
        record = self.root / f"{name}.json"
        with reporting("write", record):
            record.write_text(json.dumps({"file": identity(draft), "note": note}))
            draft.rename(self.folder / name)

    def publish(self, names: Collection[Path]) -> list[str]:
        """Moves the files `names` to the destination, and returns warnings."""
        with reporting("write", self.label):
            for path in {self.folder / part for name in names for part in (name, *name.parents)}:
                sync(path)
            replacement = self._replacement(names)
            self._swap.run(replacement.removed, {*names} - {*replacement.skipped})
        return replacement.warnings

    def _require_apart(self) -> None:
        source = self._source
        origin = source.path.resolve()
        if self.destination.is_relative_to(origin):
            raise CheckpointError(
                f"{self.label} is the source or inside it; choose a folder outside {source.label}"
            )
        # The source may consist of links to files elsewhere.
        for path in map(Path.resolve, (origin, source.folder, *source.stamps)):
            if path.is_relative_to(self.destination) or path.is_relative_to(self.root):
                raise CheckpointError(
                    f"{self.label} holds the source, {path}; choose another folder"
                )

    def _require_available(self) -> None:
        """Refuses a folder that was probably named by mistake."""
        if self.destination.exists() and not self.destination.is_dir():
            raise self._taken("it is not a folder")
        if self.root.is_symlink() or self.folder.is_symlink():
            raise CheckpointError(
                f"{self.root} is or holds a link; remove it", code=Code.ALREADY_EXISTS
            )
        # A job that has begun may go on beside the files that have come since.
        if self.root.exists() or not self.destination.exists():
            return
        names = [path.name for path in self.destination.iterdir() if path.name != "lost+found"]
        if names and not self._overwrite:
            raise self._taken()
        if names and not any(name.endswith(".safetensors") for name in names):
            raise self._taken("--overwrite replaces only a checkpoint, and it holds none")

    def _replacement(self, names: Collection[Path]) -> Replacement:
        if not self.destination.exists():
            return Replacement([], [], [])
        replacement = plan_replacement(self.destination, names, self._source.folder)
        if replacement.removed and not self._overwrite:
            raise self._taken()
        return replacement

    def _taken(
        self, advice: str = "choose another folder, or replace it with --overwrite"
    ) -> CheckpointError:
        return CheckpointError(f"{self.label} already exists; {advice}", code=Code.ALREADY_EXISTS)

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
        if not is_same:  # Half of a store must never pass for the earlier job's whole one.
            record.unlink(missing_ok=True)
        self._tidy(keep_shards=is_same)
        self.folder.mkdir(exist_ok=True)
        if not is_same:
            record.write_text(job)

    def _tidy(self, *, keep_shards: bool) -> bool:
        """Removes all that is unfinished, and says whether anything is left."""
        shards = self.folder.glob("*.safetensors") if keep_shards else ()
        names = [path.name for path in shards if self.finished(path.name) is not None]
        kept = {self.root / name for name in ("lock", "job", "result")}
        kept |= {path for n in names for path in (self.folder / n, self.root / f"{n}.json")}
        has_store = keep_shards and not self.store.is_symlink() and any(self.store.glob("*"))
        if has_store:
            kept.add(self.store)
        for path in {*self.root.glob("*"), *self.folder.glob("*")} - kept:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        return bool(names) or has_store

    def _abandon(self, error: BaseException) -> None:
        may_resume = not isinstance(error, Error) or error.code in _RESUMABLE
        # Nothing is removed unless the old checkpoint is back in its place, or wholly replaced.
        with contextlib.suppress(OSError, CheckpointError):
            self._swap.settle()
            if not may_resume:
                (self.root / "job").unlink(missing_ok=True)
            if not self._tidy(keep_shards=may_resume):
                shutil.rmtree(self.root)


def _root_of(destination: Path) -> Path:
    """Inside an existing folder, to share its file system and group. Beside a new one."""
    beside = destination.parent / f".{destination.name}{PARTIAL}"
    has_begun_beside = os.path.isdir(beside) and not os.path.ismount(destination)  # noqa: PTH112
    return destination / PARTIAL if destination.is_dir() and not has_begun_beside else beside

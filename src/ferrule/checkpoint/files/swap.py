"""Moves a result into its destination, in a way that can be undone until the last rename.

The old files are set aside first, so the two checkpoints never mix. Loaders need the config, so
the old one is the first to go and the new one is the last to arrive.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from ferrule.checkpoint.files.companions import CONFIG
from ferrule.checkpoint.files.io import sync
from ferrule.core.errors import CheckpointError, Code

#: The folder in a destination that holds the work of a job.
PARTIAL = ".ferrule-partial"
_JOURNAL = "journal"


class Swap:
    def __init__(self, root: Path, destination: Path) -> None:
        self._destination = destination
        self.new = root / "result"
        self._old = root / "replaced"
        self._journal = root / _JOURNAL

    def run(self, removed: Collection[Path], added: Collection[Path]) -> None:
        """Replaces the destination's files `removed` with the result's files `added`."""
        entries = {str(name): identity(self.new / name) for name in added}
        draft = self._journal.with_suffix(".draft")
        draft.write_text(json.dumps(entries))
        sync(draft)
        draft.rename(self._journal)
        sync(self._journal.parent)
        if self._destination.exists():
            _move(reversed(_config_last(removed)), self._destination, self._old)
            _move(_config_last(added), self.new, self._destination)
        else:
            self.new.rename(self._destination)
            sync(self._destination.parent)
        self.settle()

    def settle(self) -> None:
        """Ends a swap that was begun. Unless every new file has arrived, all go back.

        It deletes nothing, and what it leaves in the root folder is no longer needed.
        """
        entries = self._entries()
        arrived = [name for name in entries if not (self.new / name).exists()]
        if len(arrived) < len(entries):
            # A file that has been edited since is the user's now.
            ours = [name for name in arrived if identity(self._destination / name) == entries[name]]
            _move(ours, self._destination, self.new)
            self._restore()
        elif not entries or not all((self._destination / name).exists() for name in entries):
            self._restore()
        if self._old.exists():
            # Half of a deleted checkpoint must never be put back.
            self._old.rename(self._old.with_name(f"obsolete-{os.urandom(8).hex()}"))
        self._journal.unlink(missing_ok=True)

    @property
    def is_settled(self) -> bool:
        return not (self._journal.exists() or self._old.exists())

    def _entries(self) -> dict[Path, object]:
        try:
            entries = {Path(n): i for n, i in json.loads(self._journal.read_bytes()).items()}
        except (FileNotFoundError, ValueError, AttributeError):
            return {}
        return {n: i for n, i in entries.items() if i and not ({"..", "/"} & {*n.parts})}

    def _restore(self) -> None:
        paths = (path for path in self._old.rglob("*") if path.is_symlink() or not path.is_dir())
        names = _config_last(path.relative_to(self._old) for path in paths)
        for name in names:
            if os.path.lexists(self._destination / name):
                raise CheckpointError(
                    f"an interrupted run set {self._old / name} aside, and it cannot go back as "
                    f"{self._destination / name} exists; remove the one that you do not need",
                    code=Code.FAILED_PRECONDITION,
                )
        _move(names, self._old, self._destination)


def require_whole(folder: Path) -> None:
    """Refuses to read a folder that a job was killed in the middle of filling."""
    if os.path.lexists(folder / PARTIAL / _JOURNAL) and not (folder / CONFIG).exists():
        raise CheckpointError(
            f"{folder} is incomplete, as a job has not finished writing it; run that job again",
            code=Code.FAILED_PRECONDITION,
        )


def identity(path: Path) -> list[int] | None:
    """What a rename keeps and an edit changes. None if there is no such file."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        status = path.lstat()
        return [status.st_size, status.st_mtime_ns]
    return None


def _config_last(names: Iterable[Path]) -> list[Path]:
    return sorted(names, key=lambda name: (name == Path(CONFIG), name))


def _move(names: Iterable[Path], origin: Path, target: Path) -> None:
    folders = set()
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (origin / name).rename(target / name)
        folders |= {target / parent for parent in name.parents}
    for folder in folders:
        sync(folder)

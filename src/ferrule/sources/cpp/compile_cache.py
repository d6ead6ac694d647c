"""Compiles a source into a shared library, once for each content.

An entry of the cache is a folder named for the source, the command and the compiler. It lists the
headers that the last build read, and holds one library for each content that they have had.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Final

from ferrule.core.errors import Code, Error
from ferrule.core.forking import fork_safe_lock
from ferrule.sources.cpp.cache_folder import cache_folder, unwritable
from ferrule.sources.library.elf import check_library

_COMPILER_VARIABLES: Final = (
    *(
        "CPATH",
        "C_INCLUDE_PATH",
        "CPLUS_INCLUDE_PATH",
        "LIBRARY_PATH",
        "COMPILER_PATH",
        "GCC_EXEC_PREFIX",
    ),
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"),
)
_HEADER_LIST: Final = "headers"
_ATTEMPTS: Final = 3
#: Held while opening a file or a pipe that a forked child must not keep.
_OPENING: Final = fork_safe_lock()
_LOCK_FILES: Final[set[IO[bytes]]] = set()


def build(name: str, text: str, before: Sequence[str], after: Sequence[str]) -> Path:
    """The library that the command `before, file, after` makes of a file `name` holding `text`."""
    entry = cache_folder("cpp") / _digest([name, text, *_toolchain_identity(before, after)])
    if found := _find(entry):
        return found
    try:
        entry.mkdir(exist_ok=True)
        # Whoever waited here finds the winner's library.
        with _locked(entry / "lock"):
            for _ in range(_ATTEMPTS):
                if found := _find(entry) or _compile(entry / name, text, before, after):
                    return found
    except OSError as error:
        raise unwritable(error) from None
    raise Error(f"cannot compile {name}: its headers keep changing", code=Code.ABORTED)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Excludes other threads and processes. A killed process drops its lock."""
    with _OPENING:
        file = path.open("wb", buffering=0)
        _LOCK_FILES.add(file)
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
    finally:
        file.close()
        _LOCK_FILES.discard(file)


def _close_lock_files() -> None:
    """A child shares its parent's locks for as long as it has them open, and would await itself."""
    while _LOCK_FILES:
        _LOCK_FILES.pop().close()


os.register_at_fork(after_in_child=_close_lock_files)


def _digest(parts: Iterable[str | bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else part.encode(errors="surrogateescape")
        total.update(len(data).to_bytes(8, "little"))
        total.update(data)
    return total.hexdigest()[:32]


def _toolchain_identity(before: Sequence[str], after: Sequence[str]) -> Iterable[str | bytes]:
    yield repr((before, after, os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION")))
    yield repr([os.environ.get(name) for name in _COMPILER_VARIABLES])
    # A compiler is told by its file: asking for its version would start a process. The word after
    # a launcher such as ccache is one too.
    for program in filter(None, map(shutil.which, before[:2])):
        status = Path(program).stat()
        yield repr((os.path.realpath(program), status.st_size, status.st_mtime_ns))
    for flag in after:
        if not flag.startswith("-") and os.path.isfile(flag):  # noqa: PTH113
            yield Path(flag).read_bytes()
        if flag.endswith("=native"):
            yield os.uname().nodename  # A cache in a shared home folder serves many machines.


def _library_for(entry: Path, headers: Sequence[str]) -> Path:
    return entry / f"lib{_digest(Path(header).read_bytes() for header in headers)}.so"


def _find(entry: Path) -> Path | None:
    try:
        library = _library_for(entry, os.fsdecode((entry / _HEADER_LIST).read_bytes()).splitlines())
        check_library(library)
    except (OSError, Error):
        return None
    return library


def _compile(file: Path, text: str, before: Sequence[str], after: Sequence[str]) -> Path | None:
    """Returns None if a header changed meanwhile: the library may then be of either content."""
    import tempfile

    entry = file.parent
    file.write_text(text, encoding="utf-8", errors="surrogateescape")
    started = file.stat().st_mtime_ns
    # A TemporaryDirectory would also be removed by the exit of a child that was forked meanwhile.
    folder = tempfile.mkdtemp(dir=entry)
    try:
        output, rules = Path(folder, "library.so"), Path(folder, "rules.d")
        command = [*before, str(file), *after, "-MMD", "-MF", str(rules), "-o", str(output)]
        status, printed = _run(command)
        if status or not (output.exists() and rules.exists()):
            said = printed.strip() or f"the compiler made no library (status {status})"
            raise Error(
                f"cannot compile {file.name}:\n{said}\n\nThe command was: {shlex.join(command)}"
            )
        headers = [
            h for h in _prerequisites(rules) if Path(h).parent != entry and Path(h).is_file()
        ]
        library = _library_for(entry, headers)
        listing = Path(folder, _HEADER_LIST)
        listing.write_bytes(os.fsencode("\n".join(headers)))
        finished = listing.stat().st_mtime_ns
        if any(started < Path(header).stat().st_mtime_ns <= finished for header in headers):
            return None
        # Renamed into place, so that a reader with no lock never sees half a file.
        output.replace(library)
        listing.replace(entry / _HEADER_LIST)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return library


def _run(command: Sequence[str]) -> tuple[int, str]:
    """The exit status, and what the command printed."""
    import subprocess

    try:
        # A child that was forked now would hold the pipes open, and they would never end.
        with _OPENING:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
    except OSError as error:
        raise Error(f"cannot run {command[0]}: {error}", code=Code.UNAVAILABLE) from None
    with process:
        try:
            printed = process.communicate()[0]
        finally:
            process.kill()  # It is still running only after an interrupt.
    return process.returncode, printed.decode(errors="replace")


def _prerequisites(rules: Path) -> list[str]:
    """The files that a makefile rule depends on."""
    text = os.fsdecode(rules.read_bytes()).replace("\\\n", " ").partition(": ")[2]
    words = re.findall(r"(?:\\.|\S)+", text)
    return list(dict.fromkeys(re.sub(r"\\([ #])", r"\1", w).replace("$$", "$") for w in words))

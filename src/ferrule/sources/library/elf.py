"""Checks a file before dlopen sees it: the loader maps a cut-off library and dies of SIGBUS."""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import Final

from ferrule.core import native
from ferrule.core.errors import Code, Error

_MAGIC: Final = b"\x7fELF"
_HEADER: Final = struct.Struct("<32xQQ6xHHHHH")
_SEGMENT: Final = struct.Struct("<8xQ16xQ16x")  # Offset and size in the file.
_SECTION: Final = struct.Struct("<4xI56x")  # Type.
_SHARED_OBJECT, _STRING_TABLE, _EXTENDED_INDEX = 3, 3, 0xFFFF


def check_library(path: Path) -> None:
    """Raises unless `path` is a whole shared library for this machine."""
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise Error(f"{path} {problem}", code=Code.NOT_FOUND)
    try:
        with path.open("rb") as file:
            _check(path, file.fileno())
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", code=Code.PERMISSION_DENIED) from None


def _machine(header: bytes) -> bytes:
    """The word size, the byte order and the processor."""
    return header[4:6] + header[18:20]


def _check(path: Path, descriptor: int) -> None:
    file_size = os.fstat(descriptor).st_size
    damaged = Error(f"{path} is truncated or damaged ({file_size} bytes)", code=Code.DATA_LOSS)

    def read(offset: int, size: int) -> bytes:
        if offset + size > file_size:
            raise damaged
        return os.pread(descriptor, size, offset)

    if os.pread(descriptor, len(_MAGIC), 0) != _MAGIC:
        raise Error(f"{path} is not a shared library: it has no ELF header")
    header = read(0, _HEADER.size)
    # dlopen would say that such a file does not exist.
    with Path(native.extension.__file__).open("rb") as own:
        if _machine(header) != _machine(own.read(_HEADER.size)):
            message = f"{path} is built for another machine than this {os.uname().machine}"
            raise Error(message, code=Code.INCOMPATIBLE)
    if header[16] != _SHARED_OBJECT:
        raise Error(f"{path} is not a shared library: link it with -shared")
    segments_at, sections_at, segment_size, segments, _, sections, names_index = _HEADER.unpack(
        header
    )
    if segment_size != _SEGMENT.size or not segments:
        raise damaged
    table = read(segments_at, segments * _SEGMENT.size)
    if any(size and offset + size > file_size for offset, size in _SEGMENT.iter_unpack(table)):
        raise damaged
    # The section table comes last, so it also shows a download that left the rest as zeros.
    if sections and names_index not in (0, _EXTENDED_INDEX):
        types = [t for (t,) in _SECTION.iter_unpack(read(sections_at, sections * _SECTION.size))]
        if names_index >= sections or types[names_index] != _STRING_TABLE:
            raise damaged

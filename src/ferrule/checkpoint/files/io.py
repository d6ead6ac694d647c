"""Positioned reads and writes, from any thread. Nothing is mapped, so memory stays bounded."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.core.errors import CheckpointError, Code
from ferrule.core.memory import aligned_bytes

Array = NDArray[Any]

_COPY_BYTES = 1 << 20
_WRITE_BACK_BYTES = 1 << 18
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
_sync_file_range = ctypes.CDLL(None).sync_file_range
_sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
_CODES = {
    errno.ENOENT: Code.NOT_FOUND,
    errno.EACCES: Code.PERMISSION_DENIED,
    errno.EPERM: Code.PERMISSION_DENIED,
    errno.EROFS: Code.PERMISSION_DENIED,
    errno.ENOSPC: Code.RESOURCE_EXHAUSTED,
    errno.EDQUOT: Code.RESOURCE_EXHAUSTED,
    errno.EFBIG: Code.RESOURCE_EXHAUSTED,
}


@contextlib.contextmanager
def reporting(action: str, path: Path | str) -> Iterator[None]:
    """Turns the system's errors into ours."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"cannot {action} {error.filename or path}: {error.strerror or error}",
            code=code_of(error),
        ) from None


def code_of(error: OSError) -> Code:
    return _CODES.get(error.errno or 0, Code.UNAVAILABLE)


class Buffers:
    """One thread's working memory. Reusing it saves a page fault for every 4 KB."""

    def __init__(self) -> None:
        self._blocks: dict[str, Array] = {}

    def take(self, purpose: str, size: int) -> Array:
        """Bytes that stay valid until the same `purpose` is asked for again."""
        block = self._blocks.get(purpose)
        if block is None or block.size < size:
            block = self._blocks[purpose] = aligned_bytes(size)
        return block[:size]


def read_into(tensor: TensorInfo, start: int, out: Array) -> Array:
    """Fills the bytes `out` from byte `start` of `tensor`."""
    read_runs(tensor, start, 0, out[None])
    return out


def read_whole(tensor: TensorInfo) -> Array:
    return read_into(tensor, 0, aligned_bytes(tensor.size))


def read_runs(tensor: TensorInfo, start: int, stride: int, out: Array) -> Array:
    """Fills each row of the bytes `out`; in the file, the rows begin `stride` apart."""
    if tensor.content is not None:
        out[:] = np.ndarray(out.shape, np.uint8, tensor.content, start, (stride, 1))
        return out
    with _opened(tensor.path, os.O_RDONLY, "read") as descriptor:
        for index, row in enumerate(_joined(out, stride)):
            view, position = row.data, tensor.offset + start + index * stride
            while view:
                count = os.preadv(descriptor, [view], position)
                if not count:
                    raise CheckpointError(
                        f"{tensor.path} was truncated while {tensor.name!r} was being read",
                        code=Code.DATA_LOSS,
                    )
                view, position = view[count:], position + count
        if tensor.stamp:
            tensor.stamp.require(tensor.path, descriptor)
    return out


def write_from(tensor: TensorInfo, start: int, values: Array) -> None:
    write_runs(tensor, start, 0, values.reshape(1, -1))


def write_runs(tensor: TensorInfo, start: int, stride: int, values: Array) -> None:
    with _opened(tensor.path, os.O_WRONLY, "write") as descriptor:
        for index, row in enumerate(_joined(np.ascontiguousarray(values).view(np.uint8), stride)):
            view, position = row.data, tensor.offset + start + index * stride
            while view:
                count = os.pwrite(descriptor, view, position)
                if count >= _WRITE_BACK_BYTES:
                    # Starts the disk on these pages now, so the closing fsync has little to do.
                    _sync_file_range(descriptor, position, count, _START_WRITING)
                view, position = view[count:], position + count


def copy(origin: Path, target: Path) -> None:
    """Unlike `shutil.copyfile`, this knows which of the two files an error is about."""
    with (
        _opened(origin, os.O_RDONLY, "read") as descriptor,
        reporting("write", target),
        target.open("wb") as file,
    ):
        while True:
            with reporting("read", origin):
                chunk = os.read(descriptor, _COPY_BYTES)
            if not chunk:
                return
            file.write(chunk)


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file that appears whole or not at all. An existing one keeps its mode and group."""
    try:
        if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
            path.write_bytes(content)
            return
        target = Path(os.path.realpath(path))
        if target.exists() and not os.access(target, os.W_OK):  # A rename would ignore its mode.
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".ferrule-{os.urandom(8).hex()}")
        try:
            with draft.open("xb") as file:
                if target.exists():
                    before = target.stat()
                    with contextlib.suppress(PermissionError):
                        os.fchown(file.fileno(), -1, before.st_gid)
                    os.fchmod(file.fileno(), before.st_mode & 0o777)
                file.write(content)
            sync(draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:  # Its file name may be the draft's.
        raise CheckpointError(
            f"cannot write {path}: {error.strerror}", code=code_of(error)
        ) from None


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    with _opened(path, os.O_RDONLY, "write") as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync.
                raise


def _joined(rows: Array, stride: int) -> Array:
    """Rows that touch in the file take one system call."""
    return rows.reshape(1, -1) if rows.shape[1] == stride else rows


@contextlib.contextmanager
def _opened(path: Path, flags: int, action: str) -> Iterator[int]:
    with reporting(action, path):
        descriptor = os.open(path, flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

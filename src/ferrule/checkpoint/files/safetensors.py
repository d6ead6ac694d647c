"""The header of a safetensors file: distrusted when read, laid out when written."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

from ferrule.checkpoint.files.json_io import MAX_BYTES, parse_object
from ferrule.checkpoint.files.magic import PEEK_BYTES, identify
from ferrule.checkpoint.files.stamps import Stamp
from ferrule.core.dtypes import DType, dtype
from ferrule.core.errors import CheckpointError, Code, DTypeError

_LENGTH_BYTES = 8
_MAX_NAME = 2048
_MAX_RANK = 32
_MAX_ELEMENTS = 1 << 48


@dataclass(frozen=True)
class TensorInfo:
    """A tensor in a file. One that is still to be written gets its place from `lay_out`."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    path: Path = Path()
    offset: int = 0
    #: The version of the file whose header gave `offset`.
    stamp: Stamp | None = None
    #: Its bytes, if it is in memory and in no file.
    content: Any = field(default=None, compare=False, repr=False)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.count * self.dtype.bits // 8


@dataclass(frozen=True)
class Shard:
    path: Path
    size: int
    tensors: Mapping[str, TensorInfo]
    metadata: Mapping[str, str]


def read_shard(path: Path, stamp: Stamp) -> Shard:
    with path.open("rb") as file:
        try:
            return parse_shard(file, stamp.size, path, stamp)
        finally:
            stamp.require(path, file.fileno())


def parse_shard(file: BinaryIO, size: int, path: Path, stamp: Stamp | None = None) -> Shard:
    """Reads the header of `file`, whose tensors must fill the rest of its `size` bytes exactly."""
    start = file.read(PEEK_BYTES)
    if kind := identify(start):
        raise CheckpointError(f"{path} is {kind}")
    if size < _LENGTH_BYTES:
        raise _truncated(path, size, _LENGTH_BYTES)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > MAX_BYTES:
        raise CheckpointError(
            f"{path} is not a safetensors file: its header would take {length:,} bytes, "
            f"and the limit is {MAX_BYTES // 10**6} MB"
        )
    base = _LENGTH_BYTES + length
    if size < base:
        raise _truncated(path, size, base)
    file.seek(_LENGTH_BYTES)
    what = f"the header of {path}"
    try:
        entries = parse_object(file.read(length).decode(), what, unique_keys=True)
    except UnicodeDecodeError:
        raise CheckpointError(f"{what} is not UTF-8") from None
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(map(_is_text, [*metadata, *metadata.values()])):
        raise CheckpointError(f"{what} has __metadata__ that is not a map of strings")
    tensors = [_parse_entry(name, entry, path, base, stamp) for name, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.size))
    _require_tiling(tensors, path, base, size)
    return Shard(path, size, {tensor.name: tensor for tensor in tensors}, metadata)


def lay_out(
    path: Path, tensors: Iterable[TensorInfo], metadata: Mapping[str, str]
) -> tuple[bytes, Shard]:
    """The header of a new file, and its tensors in their places."""
    # The widest types go first, which aligns every tensor without padding.
    ordered = sorted(tensors, key=lambda tensor: (-tensor.dtype.bits, tensor.name))
    entries: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
    begins, end = [], 0
    for tensor in ordered:
        begins.append(end)
        end += tensor.size
        entries[tensor.name] = {
            "dtype": tensor.dtype.to("safetensors"),
            "shape": tensor.shape,
            "data_offsets": (begins[-1], end),
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    placed = {
        tensor.name: replace(
            tensor, path=path, offset=len(header) + begin, stamp=None, content=None
        )
        for tensor, begin in zip(ordered, begins, strict=True)
    }
    return header, Shard(path, len(header) + end, placed, metadata)


def _parse_entry(name: str, entry: Any, path: Path, base: int, stamp: Stamp | None) -> TensorInfo:
    def malformed(problem: str) -> CheckpointError:
        return CheckpointError(f"{path}: tensor {name!r} {problem}")

    if len(name) > _MAX_NAME:
        raise CheckpointError(f"{path}: the name of tensor {name[:40]!r}... is impossibly long")
    if not _is_text(name):
        raise malformed("has a name that is not valid Unicode")
    if not isinstance(entry, dict):
        raise malformed("is not described by an object")
    label, shape, offsets = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    element = _element(label) if isinstance(label, str) else None
    if element is None:
        raise malformed(f"has the unknown dtype {label!r:.40}")
    if (
        not _is_sizes(shape)
        or len(shape) > _MAX_RANK
        or math.prod(filter(None, shape)) > _MAX_ELEMENTS
    ):
        raise malformed(f"has the impossible shape {shape!r:.80}")
    if not _is_sizes(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise malformed(f"has the impossible offsets {offsets!r:.80}")
    tensor = TensorInfo(name, element, tuple(shape), path, base + offsets[0], stamp)
    if tensor.count * element.bits != 8 * (offsets[1] - offsets[0]):
        raise malformed(f"is {label} of shape {shape}, which does not fit its offsets {offsets}")
    return tensor


def _require_tiling(tensors: list[TensorInfo], path: Path, base: int, size: int) -> None:
    end, previous = base, ""
    for tensor in tensors:
        if tensor.offset < end:
            raise CheckpointError(f"{path}: tensors {previous!r} and {tensor.name!r} overlap")
        if tensor.offset > end:
            raise CheckpointError(
                f"{path}: the offsets of tensor {tensor.name!r} leave a gap of "
                f"{tensor.offset - end:,} bytes"
            )
        end, previous = end + tensor.size, tensor.name
    if end > size:
        raise _truncated(path, size, end)
    if end < size:
        raise CheckpointError(f"{path} has {size - end:,} bytes after its last tensor")


def _truncated(path: Path, size: int, needed: int) -> CheckpointError:
    state = f"has {size:,} bytes of at least {needed:,}" if size else "is empty"
    return CheckpointError(
        f"{path} is truncated: it {state}; download it again", code=Code.DATA_LOSS
    )


@functools.lru_cache(maxsize=64)
def _element(label: str) -> DType | None:
    try:
        element = dtype(label, system="safetensors")
        return element if element.to("safetensors") == label else None
    except DTypeError:
        return None


def _is_sizes(value: Any) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 1 << 63 for n in value)


def _is_text(value: Any) -> bool:
    # JSON can spell half of a surrogate pair, which no encoding can write.
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value

"""A checkpoint to read: a file, a folder or a hub id, with its headers and config."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ferrule.checkpoint import companions, hub
from ferrule.checkpoint.documents import Json, read_object
from ferrule.checkpoint.files import reporting
from ferrule.checkpoint.header import Shard, Stored, read_shard
from ferrule.checkpoint.shards import NUMBERED, Found, Index, find_shards
from ferrule.core.errors import CheckpointError, Code

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    label: str  # As the user gave it.
    path: Path
    shards: list[Shard]
    tensors: Mapping[str, Stored]
    config: Json
    quantization: Json
    index: Index | None
    notes: list[str]

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def digest(self) -> str:
        """Equal for copies of one checkpoint, as far as headers and config tell."""
        tensors = [(t.name, t.dtype, t.shape, t.offset) for t in self.tensors.values()]
        return hashlib.sha256(ascii((tensors, self.config)).encode()).hexdigest()[:12]

    def companions(self) -> tuple[list[Path], list[str]]:
        """The other files to copy, relative to the folder, and the names of those left behind."""
        if self.path.is_dir():
            wanted, left = companions.in_folder(self.path, {shard.path for shard in self.shards})
        else:
            wanted, left = companions.beside_file(self.folder) if self.config else [], []
        for name in wanted:
            companions.require_real(self.folder / name)
        return wanted, left


def open_source(location: Location) -> Source:
    label = os.fspath(location)
    with reporting("read", label):
        path = _locate(label, may_be_id=isinstance(location, str))
        folder = path if path.is_dir() else path.parent
        found = find_shards(path) if path.is_dir() else _lone_file(path)
        shards = [read_shard(shard) for shard in found.paths]
        config = _optional(folder / companions.CONFIG)
        quantization = _quantization(config, folder)
    return Source(
        label, path, shards, _merge(shards), config, quantization, found.index, found.notes
    )


def _locate(label: str, *, may_be_id: bool) -> Path:
    if not label or "\0" in label:
        raise CheckpointError(f"{label!r} is not the name of a checkpoint")
    path = Path(os.path.expanduser(label))  # noqa: PTH111 (Path's raises for an unknown user)
    if path.is_dir() or path.is_file():
        return path
    if may_be_id and hub.is_model_id(label) and not path.exists():
        return hub.fetch(label)
    state = "is not a regular file" if path.exists() else "does not exist"
    raise CheckpointError(
        f"{label} {state}; give a .safetensors file, a model folder or a hub id (owner/name)",
        code=Code.NOT_FOUND,
    )


def _lone_file(path: Path) -> Found:
    numbered = NUMBERED.fullmatch(path.name)
    if numbered and int(numbered["total"]) > 1:
        return Found([path], notes=[f"{path.name} is one shard; its folder is the whole model"])
    return Found([path])


def _optional(path: Path) -> Json:
    if path.is_symlink() and not path.exists():
        raise CheckpointError(f"{path} is a broken link", code=Code.NOT_FOUND)
    return read_object(path) if path.is_file() else {}


def _quantization(config: Json, folder: Path) -> Json:
    text = config.get("text_config")
    declared = (
        config.get("quantization_config")
        or config.get("compression_config")
        or (text.get("quantization_config") if isinstance(text, dict) else None)
        or {}
    )
    if not isinstance(declared, dict):
        raise CheckpointError(f"quantization_config in {folder / companions.CONFIG} is no object")
    older = _optional(folder / companions.MODELOPT_CONFIG).get("quantization")
    if isinstance(older, dict) and declared.get("quant_method", "modelopt") == "modelopt":
        return {"quant_method": "modelopt", **older, **declared}
    return declared


def _merge(shards: list[Shard]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for shard in shards:
        for name, tensor in shard.tensors.items():
            if name in tensors:
                raise CheckpointError(
                    f"tensor {name!r} is in both {tensors[name].path} and {shard.path}; "
                    "remove the file that is not part of the model"
                )
            tensors[name] = tensor
    return tensors

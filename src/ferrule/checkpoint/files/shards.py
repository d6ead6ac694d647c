"""Which files of a folder hold the model."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ferrule.checkpoint.files.companions import OTHER_WEIGHTS, require_regular
from ferrule.checkpoint.files.json_io import read_object
from ferrule.checkpoint.files.magic import PEEK_BYTES, identify
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.files.stamps import Stamp
from ferrule.core.errors import CheckpointError, Code

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
NUMBERED = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,9})-of-(?P<total>\d{1,9})\.safetensors")


@dataclass(frozen=True)
class Index:
    path: Path
    files: Mapping[str, Path]  # By tensor.
    stamp: Stamp

    def disagreements(self, tensors: Mapping[str, TensorInfo]) -> list[tuple[str, str]]:
        """Each tensor that the index is wrong about, and how."""
        found = []
        for name in sorted({*self.files, *tensors}):
            if name not in tensors:
                found.append((name, f"is in {self.path.name}, but in no shard"))
            elif name not in self.files:
                found.append((name, f"is in {tensors[name].path.name}, but not in the index"))
            elif self.files[name] != tensors[name].path:
                actual, listed = tensors[name].path.name, self.files[name].name
                found.append((name, f"is in {actual}, but the index says {listed}"))
        return found


@dataclass(frozen=True)
class Found:
    paths: list[Path]
    index: Index | None = None
    notes: list[str] = field(default_factory=list)


def shard_name(number: int, total: int) -> str:
    return SINGLE if total == 1 else f"model-{number:05}-of-{total:05}.safetensors"


def find_shards(folder: Path) -> Found:
    present = sorted(path for path in folder.glob("*.safetensors") if path.name[0] != ".")
    index = _find_index(folder)
    listed = sorted(set(index.files.values())) if index else []
    if folder / SINGLE in present and folder / SINGLE not in listed:
        rivals = index or any(NUMBERED.fullmatch(path.name) for path in present)
        note = f"read {SINGLE}, as transformers does, and not the shards or index beside it"
        return Found(_existing([folder / SINGLE]), notes=[note] if rivals else [])
    if listed and all(path.exists() for path in listed):
        sets = {_set_of(path) for path in listed} - {None}
        omitted = [path for path in present if _set_of(path) in sets]
        return Found(_existing(sorted({*listed, *omitted})), index)
    if index is None:
        return Found(_without_index(folder, present))
    # The index is stale if the files stand without it. Otherwise a download is unfinished.
    if not present or {*listed} & {*present} or (len(present) > 1 and not _set_of(present[0])):
        _existing(listed)
    return Found(_without_index(folder, present), index)


def _without_index(folder: Path, present: list[Path]) -> list[Path]:
    if not present:
        raise _no_weights(folder)
    numbered = [path for path in present if _set_of(path)]
    if not numbered:
        return _existing(present)
    sets = {found for path in numbered if (found := _set_of(path))}
    if len(sets) > 1:
        names = " and ".join(f"{stem}-*-of-{total:05}" for stem, total in sorted(sets))
        raise CheckpointError(f"{folder} holds {names}, and no index says which is the model")
    ((stem, total),) = sets
    if len(numbered) < total:
        have = {int(path.name.rsplit("-", 3)[1]) for path in numbered}
        absent = next(number for number in range(1, total + 1) if number not in have)
        _existing([folder / f"{stem}-{absent:05}-of-{total:05}.safetensors"])
    return _existing(numbered)


def _set_of(path: Path) -> tuple[str, int] | None:
    parsed = NUMBERED.fullmatch(path.name)
    return (parsed["stem"], int(parsed["total"])) if parsed else None


def _existing(paths: list[Path]) -> list[Path]:
    for path in paths:
        if not path.is_file():
            state = "a broken link" if path.is_symlink() else "missing"
            raise CheckpointError(
                f"the shard {path} is {state}; finish the download", code=Code.NOT_FOUND
            )
    return paths


def _find_index(folder: Path) -> Index | None:
    candidates = (folder / INDEX, *sorted(folder.glob("[!.]*.safetensors.index.json")))
    path = next(filter(os.path.lexists, candidates), None)
    return read_index(path) if path else None


def read_index(path: Path) -> Index:
    require_regular(path)
    folder, stamp = path.parent, Stamp.of(path)
    names = read_object(path).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise CheckpointError(f"{path} has no weight_map from tensors to file names")
    files = {name: _inside(folder, name, path) for name in dict.fromkeys(names.values())}
    return Index(path, {tensor: files[name] for tensor, name in names.items()}, stamp)


def _inside(folder: Path, name: str, index: Path) -> Path:
    # Judged by the name alone: in the hub's cache every shard is a link to outside the folder.
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not path.parts or not name.isprintable():
        raise CheckpointError(f"{index} names the shard {name!r}, which is outside the folder")
    return folder / path


def _no_weights(folder: Path) -> CheckpointError:
    if (folder / "model_index.json").exists():
        return CheckpointError(
            f"{folder} is a diffusers pipeline; give the folder of one of its models, "
            "such as transformer/",
            code=Code.NOT_FOUND,
        )
    others = [path for path in folder.iterdir() if path.suffix in OTHER_WEIGHTS and path.is_file()]
    for path in sorted(others, key=lambda path: -path.stat().st_size):
        with path.open("rb") as file:
            if kind := identify(file.read(PEEK_BYTES)):
                return CheckpointError(f"{folder} has no .safetensors file; {path.name} is {kind}")
    return CheckpointError(f"{folder} has no .safetensors file", code=Code.NOT_FOUND)

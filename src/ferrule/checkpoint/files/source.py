"""A checkpoint to read: a file, a folder or a hub id, with its headers and config."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ferrule.checkpoint.files import companions, hub
from ferrule.checkpoint.files.companions import Companions
from ferrule.checkpoint.files.configs import quantization_in, without_quantization
from ferrule.checkpoint.files.io import reporting
from ferrule.checkpoint.files.json_io import Json, parse_object, read_object
from ferrule.checkpoint.files.safetensors import Shard, TensorInfo, read_shard
from ferrule.checkpoint.files.shards import NUMBERED, Found, Index, find_shards
from ferrule.checkpoint.files.stamps import Stamp
from ferrule.checkpoint.files.swap import require_whole
from ferrule.core.errors import CheckpointError, Code

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    label: str  # As the user gave it.
    path: Path  # Absolute, as the current folder may change.
    folder: Path
    shards: list[Shard]
    tensors: Mapping[str, TensorInfo]
    config: Json
    #: Mistral's params.json, if these are its consolidated files.
    params: Json
    quantization: Json
    index: Index | None
    notes: list[str]
    #: The version of each shard, config and index.
    stamps: Mapping[Path, Stamp]
    #: The weights in other formats that a hub repository has.
    not_downloaded: list[str]

    def digest(self) -> str:
        """Equal for copies of one checkpoint, as far as headers and config tell."""
        tensors = [(t.name, t.dtype, t.shape, t.offset) for t in self.tensors.values()]
        return hashlib.sha256(ascii((tensors, self.config)).encode()).hexdigest()[:12]

    def header_object(self, key: str) -> Json:
        """The JSON that the shards' metadata holds under `key`, as single-file exports have it."""
        shard = next((shard for shard in self.shards if key in shard.metadata), None)
        return parse_object(shard.metadata[key], f"{key} in {shard.path}") if shard else {}

    def configs(self, quantization: Json | None) -> dict[str, Json]:
        """The configs by file name, with another quantization config in place of their own."""
        config = without_quantization(self.config)
        if "expert_dtype" in config and quantization and quantization["quant_method"] == "fp8":
            config["expert_dtype"] = "fp8"  # Loaders of DeepSeek-V4 would expect MXFP4.
        else:
            config.pop("expert_dtype", None)
        files = {companions.CONFIG: config} if config or quantization else {}
        if self.params:
            files[companions.MISTRAL_CONFIG] = without_quantization(self.params)
        added = {"quantization_config": quantization} if quantization else {}
        return {name: document | added for name, document in files.items()}

    def companions(self) -> Companions:
        """The other files to copy, and those to leave behind."""
        with reporting("read", self.folder):
            if self.path != self.folder:
                is_model = self.config or self.params
                return companions.beside_file(self.folder) if is_model else Companions()
            found = companions.in_folder(self.folder, {shard.path for shard in self.shards})
        if self.params:
            found.wanted.pop(Path(companions.MISTRAL_CONFIG), None)  # It is rewritten.
        found.other_weights += self.not_downloaded
        return found

    def require_unchanged(self, others: Companions | None = None) -> None:
        wanted = others.wanted if others else {}
        stamps = {**self.stamps, **{self.folder / name: stamp for name, stamp in wanted.items()}}
        for path, stamp in stamps.items():
            with reporting("read", path):
                stamp.require(path)
        # A trainer saves the tokenizer after the weights.
        added = self.companions().wanted.keys() - wanted.keys() if others else ()
        for name in filter(companions.is_for_loaders, added):
            message = f"{self.folder / name} appeared during the job; run it again"
            raise CheckpointError(message, code=Code.ABORTED)


def open_source(location: Location) -> Source:
    label = os.fspath(location)
    with reporting("read", label):
        path, snapshot = _locate(label, may_be_id=isinstance(location, str))
        folder = path if path.is_dir() else path.parent
        require_whole(folder)
        configs = (folder / companions.CONFIG, folder / companions.MODELOPT_CONFIG)
        stamps = {config: Stamp.of(config) for config in configs if config.is_file()}
        found = find_shards(path) if path == folder else _lone_file(path)
        is_consolidated = all(shard.name.startswith("consolidated") for shard in found.paths)
        params_path = folder / companions.MISTRAL_CONFIG
        if is_consolidated and params_path.is_file():
            stamps[params_path] = Stamp.of(params_path)
        stamps |= {shard: Stamp.of(shard) for shard in found.paths}
    if found.index:
        stamps[found.index.path] = found.index.stamp
    shards = []
    for shard in found.paths:
        with reporting("read", shard):
            shards.append(read_shard(shard, stamps[shard]))
    config = _optional(folder / companions.CONFIG)
    params = _optional(params_path) if is_consolidated else {}
    source = Source(
        label=label,
        path=path,
        folder=folder,
        shards=shards,
        tensors=_merge(shards),
        config=config,
        params=params,
        quantization=_quantization(config, params, folder),
        index=found.index,
        notes=[*(snapshot.notes if snapshot else ()), *found.notes],
        stamps=stamps,
        not_downloaded=snapshot.other_weights if snapshot else [],
    )
    source.require_unchanged()
    return source


def _locate(label: str, *, may_be_id: bool) -> tuple[Path, hub.Snapshot | None]:
    if not label or "\0" in label:
        raise CheckpointError(f"{label!r} is not the name of a checkpoint")
    path = Path(os.path.expanduser(label))  # noqa: PTH111 (Path's raises for an unknown user)
    if path.is_dir() or path.is_file():
        return path.absolute(), None
    if may_be_id and hub.is_model_id(label) and not os.path.lexists(path):
        snapshot = hub.fetch(label)
        return snapshot.folder, snapshot
    if os.path.lexists(path):
        companions.require_regular(path)
    raise CheckpointError(
        f"{label} does not exist; give a .safetensors file, a model folder or a hub id "
        "(owner/name)",
        code=Code.NOT_FOUND,
    )


def _lone_file(path: Path) -> Found:
    numbered = NUMBERED.fullmatch(path.name)
    if numbered and int(numbered["total"]) > 1:
        return Found([path], notes=[f"{path.name} is one shard; its folder is the whole model"])
    return Found([path])


def _optional(path: Path) -> Json:
    if not os.path.lexists(path):
        return {}
    with reporting("read", path):
        companions.require_regular(path)
        return read_object(path)


def _quantization(config: Json, params: Json, folder: Path) -> Json:
    declared = quantization_in(params, folder / companions.MISTRAL_CONFIG) or quantization_in(
        config, folder / companions.CONFIG
    )
    older = _optional(folder / companions.MODELOPT_CONFIG).get("quantization")
    if isinstance(older, dict) and declared.get("quant_method", "modelopt") == "modelopt":
        return {"quant_method": "modelopt", **older, **declared}
    return declared


def _merge(shards: list[Shard]) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    for shard in shards:
        for name, tensor in shard.tensors.items():
            if name in tensors:
                raise CheckpointError(
                    f"tensor {name!r} is in both {tensors[name].path} and {shard.path}; "
                    "remove the file that is not part of the model"
                )
            tensors[name] = tensor
    return tensors

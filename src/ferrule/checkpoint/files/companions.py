"""The files that travel with the weights: tokenizer, templates, code and licence."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from ferrule.checkpoint.files.magic import LFS_POINTER, PEEK_BYTES, identify
from ferrule.checkpoint.files.stamps import Stamp
from ferrule.core.errors import CheckpointError, Code

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
MISTRAL_CONFIG = "params.json"
OTHER_WEIGHTS = (
    *(".bin", ".pt", ".pth", ".ckpt", ".pkl", ".gguf", ".h5", ".msgpack", ".ot"),
    *(".onnx", ".onnx_data", ".tflite", ".mlmodel", ".nemo"),
)
_OTHER_FOLDERS = ("onnx", "openvino", "coreml", "original", "metal", "runs")

_BESIDE_FILE = re.compile(
    r"(tokenizer|vocab|merges|special_tokens|added_tokens|chat_template|generation_config"
    r"|spiece|sentencepiece|preprocessor_config|processor_config)\b.*|tokenizer_config\.json"
    r"|special_tokens_map\.json"
)
_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|normalizer)\.json"
    r"|(vocab|merges)\.txt|chat_template\.(json|jinja)|[\w.]+\.tiktoken|(source|target)\.spm"
    r"|(tokenizer|spiece|spm|tiktoken|sentencepiece(\.bpe)?)\.model(\.v\d+)?"
)
_TOKENIZER_SETTINGS = re.compile(r"(\w+_(config|tokens|map)|normalizer|chat_template)\..*")
_SETTINGS = re.compile(
    r"(generation|(video_)?preprocessor|processor|adapter|sentence_bert)_config\.json"
    r"|(config|modules|config_sentence_transformers)\.json"
    r"|(modeling|configuration|tokenization|(image_)?processing)_\w+\.py"
)
# The further stages of a sentence-transformers model, such as 2_Dense.
_STAGE = re.compile(r"\d\d?_[A-Z][A-Za-z]+")


@dataclass
class Companions:
    """Names are relative to the source's folder."""

    wanted: dict[Path, Stamp] = field(default_factory=dict)
    other_weights: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)

    def add(self, folder: Path, name: Path) -> None:
        path = folder / name
        is_essential = is_for_loaders(name)
        if is_essential:
            require_regular(path)
        if not path.is_file():
            self.unreadable.append(str(name))
            return
        # Opening it now saves a long job from failing at its end.
        with path.open("rb") as file:
            self.wanted[name] = Stamp.of(file.fileno())
            if is_essential and identify(file.read(PEEK_BYTES)) == LFS_POINTER:
                raise CheckpointError(f"{path} is {LFS_POINTER}")


def in_folder(folder: Path, shards: Collection[Path]) -> Companions:
    found = Companions()

    def note(error: OSError) -> None:
        found.unreadable.append(f"{Path(error.filename).relative_to(folder)}/")

    for parent, folders, names in os.walk(folder, onerror=note):
        inside = Path(parent).relative_to(folder)
        for name in [*folders]:
            path = Path(parent, name)
            if _is_hidden(name):
                folders.remove(name)
            elif _is_another_model(path):
                folders.remove(name)
                found.other_weights.append(f"{inside / name}/")
            elif path.is_symlink():
                found.unreadable.append(f"{inside / name}/")
        for name in sorted(names):
            if _is_hidden(name) or Path(parent, name) in shards or _is_rewritten(inside / name):
                continue
            if _is_weights(inside / name, (".safetensors", *OTHER_WEIGHTS)):
                found.other_weights.append(str(inside / name))
            else:
                found.add(folder, inside / name)
    return found


def beside_file(folder: Path) -> Companions:
    """A lone file may lie among anything, so only what loaders ask for by name is taken."""
    found = Companions()
    for path in sorted(folder.iterdir()):
        name = Path(path.name)
        if (_BESIDE_FILE.fullmatch(path.name) or is_tokenizer(name)) and not path.is_dir():
            found.add(folder, name)
    return found


def left_out(name: Path) -> str | None:
    """The file or folder of weights in another format that `name` is, or is in."""
    if len(name.parts) > 1 and name.parts[0] in _OTHER_FOLDERS:
        return f"{name.parts[0]}/"
    is_other = _is_weights(name, OTHER_WEIGHTS) or name.match("consolidated*.safetensors")
    return str(name) if is_other else None


def is_needed(name: Path) -> bool:
    """Whether a job would read or copy a repository's file."""
    return not (left_out(name) or any(map(_is_hidden, name.parts)))


def is_tokenizer(name: Path) -> bool:
    return bool(_TOKENIZER.fullmatch(str(name)))


def is_vocabulary(name: Path) -> bool:
    """Whether it holds a tokenizer's tokens, and not just its settings or its template."""
    return is_tokenizer(name) and not _TOKENIZER_SETTINGS.fullmatch(name.name)


def is_for_loaders(name: Path) -> bool:
    """Whether the file has a say in how the model loads, unlike its card or its licence."""
    if name.parent.name:
        return bool(_STAGE.fullmatch(str(name.parent)))
    return is_tokenizer(name) or bool(_SETTINGS.fullmatch(name.name))


def require_regular(path: Path) -> None:
    if not path.is_file():
        state = "not a regular file" if path.exists() else "a broken link"
        raise CheckpointError(f"{path} is {state}", code=Code.NOT_FOUND)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "__MACOSX", "lost+found")


def _is_another_model(folder: Path) -> bool:
    if folder.name in _OTHER_FOLDERS:
        return True
    return not _STAGE.fullmatch(folder.name) and any(folder.glob("*.safetensors"))


def _is_weights(name: Path, suffixes: tuple[str, ...]) -> bool:
    is_stage = bool(_STAGE.fullmatch(name.parent.name))
    return name.name.removesuffix(".index.json").endswith(suffixes) and not is_stage


def _is_rewritten(name: Path) -> bool:
    is_index = name.name.endswith(".safetensors.index.json") and not name.parent.name
    return is_index or str(name) in (CONFIG, MODELOPT_CONFIG)

"""The files that travel with the weights: tokenizer, templates, code and licence."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path

from ferrule.checkpoint.foreign import LFS_POINTER, PEEK_BYTES, identify
from ferrule.core.errors import CheckpointError

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
OTHER_WEIGHTS = (
    *(".bin", ".pt", ".pth", ".ckpt", ".pkl", ".gguf", ".h5", ".msgpack", ".ot"),
    *(".onnx", ".onnx_data", ".tflite", ".mlmodel", ".nemo"),
)
OTHER_FOLDERS = ("onnx", "openvino", "coreml", "original", "metal", "runs")

_FOR_LOADERS = re.compile(
    r"(tokenizer|vocab|merges|special_tokens|added_tokens|chat_template|generation_config"
    r"|spiece|sentencepiece|preprocessor_config|processor_config)\b.*|tokenizer_config\.json"
    r"|special_tokens_map\.json"
)
# The further stages of a sentence-transformers model, such as 2_Dense.
_STAGE = re.compile(r"\d+_\w+")


def in_folder(folder: Path, shards: Collection[Path]) -> tuple[list[Path], list[str]]:
    """The files to copy, relative to `folder`, and the names of those to leave behind."""
    wanted, left = [], []
    for parent, folders, names in os.walk(folder):
        inside = Path(parent).relative_to(folder)
        for name in [*folders]:
            if _is_hidden(name) or _is_another_model(Path(parent, name)):
                folders.remove(name)
                left += [] if _is_hidden(name) else [f"{inside / name}/"]
        for name in names:
            path = Path(parent, name)
            if _is_hidden(name) or path in shards or _is_rewritten(inside / name):
                continue
            is_stage = bool(_STAGE.fullmatch(inside.name))
            is_weights = name.endswith((".safetensors", *OTHER_WEIGHTS)) and not is_stage
            if is_weights or not path.is_file():
                left.append(str(inside / name))
            else:
                wanted.append(inside / name)
    return sorted(wanted), sorted(left)


def beside_file(folder: Path) -> list[Path]:
    """A lone file may lie among anything, so only what loaders ask for by name is taken."""
    paths = (path for path in folder.iterdir() if _FOR_LOADERS.fullmatch(path.name))
    return sorted(Path(path.name) for path in paths if path.is_file())


def require_real(path: Path) -> None:
    """Refuses a tokenizer that was never downloaded."""
    if _FOR_LOADERS.fullmatch(path.name):
        with path.open("rb") as file:
            if identify(file.read(PEEK_BYTES)) == LFS_POINTER:
                raise CheckpointError(f"{path} is {LFS_POINTER}")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "__MACOSX")


def _is_another_model(folder: Path) -> bool:
    if folder.name in OTHER_FOLDERS or folder.is_symlink():
        return True
    return not _STAGE.fullmatch(folder.name) and any(folder.glob("*.safetensors"))


def _is_rewritten(path: Path) -> bool:
    return str(path) in (CONFIG, MODELOPT_CONFIG) or path.name.endswith(".index.json")

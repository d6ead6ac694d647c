"""Models by their Hugging Face id."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ferrule.checkpoint.companions import OTHER_FOLDERS, OTHER_WEIGHTS
from ferrule.checkpoint.shards import find_shards
from ferrule.core.errors import CheckpointError, Code

_ID = re.compile(r"(?P<model>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w.-]*))?", re.ASCII)
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt"}


def is_model_id(text: str) -> bool:
    return bool(_ID.fullmatch(text)) and not text.endswith((".safetensors", *OTHER_WEIGHTS))


def fetch(text: str) -> Path:
    """The model's folder in the hub's cache, downloaded if need be."""
    parsed = _ID.fullmatch(text)
    assert parsed is not None
    model, revision = parsed["model"], parsed["revision"] or "main"
    return _cached(model, revision) or _download(model, revision)


def _cached(model: str, revision: str) -> Path | None:
    # Importing the hub's client and asking the server take longer than a small model's whole job.
    repository = _cache() / f"models--{model.replace('/', '--')}"
    try:
        reference = repository / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        folder = repository / "snapshots" / commit
        names = {path.name for path in folder.iterdir()}
        find_shards(folder)
    except (OSError, CheckpointError):
        return None
    # A loader downloads only the files that it needs, so the tokenizer may be missing.
    has_tokenizer = "tokenizer_config.json" in names and names & _VOCABULARIES
    has_inputs = has_tokenizer or "preprocessor_config.json" in names
    return folder if "config.json" in names and has_inputs else None


def _cache() -> Path:
    variables = os.environ
    home = (
        variables.get("HF_HOME") or f"{variables.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    )
    cache = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser()


def _download(model: str, revision: str) -> Path:
    from huggingface_hub import snapshot_download

    unwanted = [
        "consolidated*.safetensors",
        *(f"*{suffix}" for suffix in OTHER_WEIGHTS),
        *(f"{folder}/*" for folder in OTHER_FOLDERS),
    ]
    try:
        return Path(snapshot_download(model, revision=revision, ignore_patterns=unwanted))
    except Exception as error:  # The client's errors differ between its versions and transports.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise CheckpointError(
            f"{model} is no file or folder here, and the hub did not supply it: {cause}",
            code=Code.NOT_FOUND,
        ) from None

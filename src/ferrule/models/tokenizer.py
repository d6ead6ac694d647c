"""A checkpoint's tokenizer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ferrule.checkpoint.files.companions import is_tokenizer
from ferrule.checkpoint.files.source import open_source
from ferrule.core.errors import CheckpointError, Code


def load_tokenizer(source: str, trust_remote_code: bool | None) -> Any:
    folder = open_source(source).folder
    # Without its files, transformers builds a tokenizer that has no vocabulary.
    if not any(is_tokenizer(Path(path.name)) for path in folder.iterdir()):
        raise CheckpointError(f"{source} has no tokenizer", code=Code.FAILED_PRECONDITION)
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The tokenizers library raises no narrower class.
        raise CheckpointError(
            f"the tokenizer of {source} does not load: {with_type(error)}",
            code=Code.FAILED_PRECONDITION,
        ) from error


def with_type(error: Exception) -> str:
    """The message of a `KeyError` or of a template's error says little without its type."""
    return " ".join(f"{type(error).__name__}: {error}".split())

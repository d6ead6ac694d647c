"""JSON from files that nobody vouches for."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ferrule.checkpoint.files.magic import identify
from ferrule.core.errors import CheckpointError

MAX_BYTES = 100_000_000
MAX_DEPTH = 64

Json = dict[str, Any]


def parse_object(text: str | bytes, what: str, *, unique_keys: bool = False) -> Json:
    """Parses a JSON object. Bytes may be in any Unicode encoding, with a byte-order mark or not."""
    too_deep = CheckpointError(f"{what} is nested more than {MAX_DEPTH} deep")
    try:
        document = json.loads(text, object_pairs_hook=_unique if unique_keys else None)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise CheckpointError(f"{what} is not a JSON object")
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
    if level:
        raise too_deep
    return document


def read_object(path: Path) -> Json:
    if path.stat().st_size > MAX_BYTES:
        raise CheckpointError(f"{path} is over {MAX_BYTES // 10**6} MB, too large to be real")
    content = path.read_bytes()
    if kind := identify(content):
        raise CheckpointError(f"{path} is {kind}")
    return parse_object(content, str(path))


def encode_object(document: Json) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    result: Json = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice")
        result[key] = value
    return result

"""A model card's `base_model`, and its section on how the checkpoint was made.

The card is edited as bytes, so that all else in it stays as its author wrote it.
"""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

CARD = Path("README.md")
_FRONT_MATTER = re.compile(
    rb"\A(?:\xef\xbb\xbf)?\s*---\r?\n(.*?)^---[ \t\r]*$\n?", re.DOTALL | re.MULTILINE
)
# A key and its value, which goes on past comments and blank lines until the next key.
_ENTRY = rb"""^["']?%s["']?[ \t]*:.*\n((\r?\n|#.*\n)*[ \t\]}-].*\n)*"""
_BASE_MODEL = re.compile(_ENTRY % rb"base_model(_relation)?", re.MULTILINE)
_RELATION = re.compile(_ENTRY % rb"base_model_relation", re.MULTILINE)
_HEADING = "## How this checkpoint was made"
# It ends the section, with a digest of all that comes before it.
_SEAL = rb"<!-- ferrule ([0-9a-f]{16}) -->\n"
_SECTION = re.compile(rb"\n?" + _HEADING.encode() + rb"\n.*?" + _SEAL, re.DOTALL)


def with_base_model(card: bytes, model_id: str, relation: str | None) -> bytes:
    found = _FRONT_MATTER.match(card)
    others, body = (_BASE_MODEL.sub(b"", found[1]), card[found.end() :]) if found else (b"", card)
    own = f"base_model: {model_id}\n" + (f"base_model_relation: {relation}\n" if relation else "")
    is_empty = others.strip() == b"{}"  # As huggingface_hub writes a card with no metadata.
    return b"---\n" + (b"" if is_empty else others) + own.encode() + b"---\n" + body


def as_unquantized(card: bytes) -> bytes:
    """The card without `base_model_relation: quantized`."""
    found = _FRONT_MATTER.match(card)
    entry = found and _RELATION.search(card, *found.span(1))
    if not entry or b"quantized" not in re.sub(rb"#.*", b"", entry[0]):
        return card
    return card[: entry.start()] + card[entry.end() :]


def with_section(card: bytes, text: str) -> bytes:
    """The card with this text at its end, in place of an earlier section of ours."""
    card = _SECTION.sub(b"", card).rstrip(b"\n") + f"\n\n{_HEADING}\n\n{text}\n\n".encode()
    return card + b"<!-- ferrule %s -->\n" % _digest(card)


def is_unedited(path: Path) -> bool:
    """Whether it is a card just as Ferrule wrote it, which holds none of the user's work."""
    try:
        card = path.read_bytes() if path.is_file() else b""
    except OSError:
        return False
    seal = re.search(_SEAL + rb"\Z", card)
    return seal is not None and seal[1] == _digest(card[: seal.start()])


def _digest(card: bytes) -> bytes:
    return hashlib.sha256(card).hexdigest()[:16].encode()

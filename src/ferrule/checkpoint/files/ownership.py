"""Which files of a destination belong to the checkpoint in it, and so may be replaced."""

from __future__ import annotations

import contextlib
import filecmp
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ferrule.checkpoint.files.card import CARD, is_unedited
from ferrule.checkpoint.files.companions import (
    CONFIG,
    MODELOPT_CONFIG,
    is_for_loaders,
    is_tokenizer,
    is_vocabulary,
)
from ferrule.checkpoint.files.json_io import read_object
from ferrule.checkpoint.files.shards import INDEX, NUMBERED, SINGLE, read_index
from ferrule.checkpoint.findings import listed
from ferrule.core.errors import CheckpointError, Code

_STAGES = Path("modules.json")
_MODEL_KEYS = ("model_type", "architectures", "quantization_config")


class Replacement(NamedTuple):
    """What a result does to a folder. Names are relative to the folder."""

    #: The old checkpoint's files.
    removed: list[Path]
    #: The result's files whose name one of the user's has.
    skipped: list[Path]
    warnings: list[str]


def plan_replacement(folder: Path, incoming: Collection[Path], source: Path) -> Replacement:
    """`incoming` are the result's files, whose companions are copies of those in `source`."""
    present = [Path(path.name) for path in folder.iterdir() if not path.is_dir()]
    weights = _weights(folder, present)
    removed, other_weights = {*weights}, [n for n in present if _is_weights(n) and n not in weights]
    if Path(CONFIG) in present and not (removed or _is_model_config(folder / CONFIG)):
        raise _in_the_way(folder / CONFIG, "is not a model's config")
    if Path(CONFIG) in present and other_weights and not weights:
        raise _in_the_way(folder / CONFIG, f"belongs to {other_weights[0]}, which would stay")
    removed |= {name for name in present if str(name) in (CONFIG, MODELOPT_CONFIG)}
    # Loaders would mix the files of two tokenizers.
    if any(map(is_vocabulary, incoming)):
        removed |= {*filter(is_tokenizer, present)}
    skipped = []
    for name in incoming:
        _require_place(folder, name)
        if name not in removed and os.path.lexists(folder / name):
            # Only modules.json makes a folder such as 2_Dense a part of the model.
            is_part = is_for_loaders(name) and (not name.parent.name or _STAGES in incoming)
            if is_part or (name == CARD and _is_old_card(folder, source)):
                removed.add(name)
            else:
                skipped.append(name)
    warnings = []
    if unlike := [name for name in skipped if not _is_copy(folder / name, source / name)]:
        warnings.append(f"not copied, as the destination has its own: {listed(unlike)}")
    if lost := sorted(removed - weights - {*incoming, Path(MODELOPT_CONFIG)}):
        warnings.append(f"deleted with the old checkpoint, and not replaced: {listed(lost)}")
    stale = [name for name in present if is_for_loaders(name) and name not in removed]
    if stale := [*stale, *other_weights]:
        warnings.append(
            f"left in the destination, where loaders may take them for this model's: "
            f"{listed(stale)}"
        )
    return Replacement(sorted(removed), skipped, warnings)


def _weights(folder: Path, present: list[Path]) -> set[Path]:
    """The shards that a loader would read, and their index. An adapter is not among them."""
    indexed: set[Path] = set()
    if Path(INDEX) in present:
        with contextlib.suppress(CheckpointError):  # A damaged checkpoint can be replaced too.
            indexed = {*read_index(folder / INDEX).files.values()}

    def is_own(name: Path) -> bool:
        numbered = NUMBERED.fullmatch(name.name)
        if name.name in (SINGLE, INDEX) or (numbered and numbered["stem"] == "model"):
            return True
        return name.suffix == ".safetensors" and folder / name in indexed

    return {*filter(is_own, present)}


def _is_weights(name: Path) -> bool:
    """Whether a loader may read it in place of the model's weights, or with them."""
    if name.name.startswith("adapter_"):
        return False
    return name.suffix == ".safetensors" or name.match("pytorch_model*.bin")


def _is_model_config(path: Path) -> bool:
    try:
        return path.is_file() and not read_object(path).keys().isdisjoint(_MODEL_KEYS)
    except CheckpointError:
        return False


def _is_old_card(folder: Path, source: Path) -> bool:
    """Whether an earlier job left the card, which would now tell of the wrong recipe."""
    return is_unedited(folder / CARD) or _is_copy(folder / CARD, source / CARD)


def _is_copy(path: Path, original: Path) -> bool:
    try:
        return filecmp.cmp(path, original, shallow=False)
    except OSError:
        return False


def _require_place(folder: Path, name: Path) -> None:
    if (folder / name).is_dir():
        raise _in_the_way(folder / name, "is a folder")
    for parent in (folder / part for part in name.parents[:-1]):
        # Writing through a link would change another folder.
        if parent.is_symlink() or (parent.exists() and not parent.is_dir()):
            raise _in_the_way(parent, "is not a plain folder")


def _in_the_way(path: Path, state: str) -> CheckpointError:
    return CheckpointError(
        f"{path} already exists and {state}; move it away, or choose another folder",
        code=Code.ALREADY_EXISTS,
    )

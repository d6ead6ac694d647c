"""Models by their Hugging Face id."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from ferrule.checkpoint.files import companions
from ferrule.checkpoint.files.io import code_of
from ferrule.checkpoint.files.shards import find_shards
from ferrule.checkpoint.findings import listed, one_line
from ferrule.core.errors import CheckpointError, Code
from ferrule.core.forking import outrank_logging

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w\S*)?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
#: For this long, a branch is taken to be where the hub last said it was. `hf download`
#: updates it sooner.
_FRESH_SECONDS = 3600


class Snapshot(NamedTuple):
    """One commit of a repository, in the hub's cache."""

    folder: Path
    #: The files of the commit, in the cache or not. None if they are unknown.
    names: list[str] | None
    notes: tuple[str, ...] = ()

    @property
    def missing(self) -> list[str]:
        needed = (name for name in self.names or () if companions.is_needed(Path(name)))
        return [name for name in needed if not (self.folder / name).is_file()]

    @property
    def other_weights(self) -> list[str]:
        """The files and folders that are never downloaded."""
        return sorted({*filter(None, (companions.left_out(Path(n)) for n in self.names or ()))})


def is_model_id(text: str) -> bool:
    is_file = text.endswith((".safetensors", *companions.OTHER_WEIGHTS))
    return bool(_ID.fullmatch(text)) and ".." not in text and not is_file


def fetch(text: str) -> Snapshot:
    """The model in the hub's cache, downloaded if need be."""
    model, _, revision = text.partition("@")
    revision = revision or "main"
    repository = _cache() / f"models--{model.replace('/', '--')}"
    reference = None if _COMMIT.fullmatch(revision) else repository / "refs" / revision
    cached = _cached(repository, reference, revision)
    # Importing the hub's client and asking the server take longer than a small model's whole job.
    if cached and cached.names and not cached.missing and _is_fresh(reference):
        return cached
    outrank_logging()
    try:
        names = _list(model, revision)
    except Exception as error:  # The client's errors differ between its versions and transports.
        return _cached_fallback(cached, _hub_error(text, error))
    try:
        snapshot = Snapshot(_download(model, revision, names), names)
    except Exception as error:
        raise _hub_error(text, error) from None
    if snapshot.missing:
        raise CheckpointError(
            f"the download of {text} lacks {listed(snapshot.missing)}; try again",
            code=Code.UNAVAILABLE,
        )
    if reference:
        with contextlib.suppress(OSError):  # The cache may be read-only.
            os.utime(reference)
    return snapshot


def _cache() -> Path:
    variables = os.environ
    home = (
        variables.get("HF_HOME") or f"{variables.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    )
    cache = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser().absolute()


def _cached(repository: Path, reference: Path | None, revision: str) -> Snapshot | None:
    try:
        commit = reference.read_text().strip() if reference else revision
        folder = repository / "snapshots" / commit
        find_shards(folder)
    except (OSError, ValueError, CheckpointError):
        return None
    try:
        # The client stores this list when it downloads a whole repository.
        tree = json.loads((repository / "trees" / f"{commit}.json").read_bytes())
        return Snapshot(folder, [*tree["files"]] if tree["format_version"] == 1 else None)
    except (OSError, ValueError, LookupError, TypeError):
        return Snapshot(folder, None)


def _is_fresh(reference: Path | None) -> bool:
    return reference is None or abs(time.time() - reference.stat().st_mtime) < _FRESH_SECONDS


def _list(model: str, revision: str) -> list[str]:
    # `snapshot_download` alone would fall back on the cache without a word.
    from huggingface_hub import constants, model_info

    info = model_info(model, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return [file.rfilename for file in info.siblings or ()]


def _download(model: str, revision: str, names: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    unwanted = [glob.escape(name) for name in names if companions.left_out(Path(name))]
    folder = snapshot_download(
        model, revision=revision, ignore_patterns=unwanted, cache_dir=_cache()
    )
    return Path(folder)


def _cached_fallback(cached: Snapshot | None, failure: CheckpointError) -> Snapshot:
    """The cached copy, where the hub gave no answer and a loader could use that copy."""
    if cached is None:
        raise failure from None
    missing = cached.missing
    lacks = f"lacks {listed(missing)}"
    if cached.names is None and not (cached.folder / companions.CONFIG).exists():
        missing, lacks = [companions.CONFIG], f"lacks {companions.CONFIG}"
    if any(companions.is_for_loaders(Path(name)) for name in missing):
        raise CheckpointError(
            f"the cached copy {lacks}, and {failure}", code=failure.code
        ) from None
    if not missing:
        lacks = "may be out of date" if cached.names else "may be out of date or lack files"
    return cached._replace(notes=(f"read the cached copy, which {lacks}: {failure}",))


def _hub_error(text: str, error: Exception) -> CheckpointError:
    from huggingface_hub import errors

    # The client wraps some answers in an error about its cache.
    causes = (error, error.__cause__)
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    absent = (errors.RepositoryNotFoundError, errors.HFValidationError)
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        code = Code.PERMISSION_DENIED
        what = f"{text} is gated; ask for access on its page, and log in with `hf auth login`"
    elif isinstance(error, absent) or 404 in statuses:
        code, what = (
            Code.NOT_FOUND,
            f"{text} is no file or folder here, and the hub does not have it",
        )
    elif statuses & {401, 403}:
        code = Code.PERMISSION_DENIED
        what = f"{text} is no file or folder here, and the hub denies access to it"
    else:
        code = code_of(error) if isinstance(error, OSError) and error.errno else Code.UNAVAILABLE
        what = f"{text} is no file or folder here, and could not be fetched from the hub"
    cause = one_line(error)
    return CheckpointError(f"{what}: {cause}", code=code)

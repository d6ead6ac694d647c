"""Where a library comes from: the process, then cuda-pathfinder, then the system's loader."""

from __future__ import annotations

import ctypes
import importlib
import os
import re
from pathlib import Path

from ferrule.core.errors import Code, Error
from ferrule.cuda.symbols import Spec


def loaded_path(spec: Spec) -> str | None:
    """The copy that is already in this process, which a wheel may have renamed with a hash."""
    try:
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:
        return None
    found = re.search(rf" (/(?:.*/)?lib{spec.stem}(?:-[0-9a-f]+)?\.so[.\d]*)$", maps, re.MULTILINE)
    return found[1] if found else None


def _pathfinder_path(spec: Spec, tried: list[str]) -> str | None:
    try:
        pathfinder = importlib.import_module("cuda.pathfinder")
    except ImportError:
        tried.append("cuda-pathfinder: not installed")
        return None
    try:
        path: str | None = pathfinder.load_nvidia_dynamic_lib(spec.stem).abs_path
    except (RuntimeError, OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        tried.append(f"cuda-pathfinder: {reason}")
        return None
    return path


def open_library(spec: Spec) -> tuple[ctypes.CDLL, str]:
    """The library and its path, or UNAVAILABLE with everything that was tried."""
    tried = ["this process: not loaded"]
    path = loaded_path(spec) or _pathfinder_path(spec, tried)
    for name in [path] if path else [f"lib{spec.stem}.so.{n}" for n in spec.major_versions]:
        try:
            return ctypes.CDLL(name), path or loaded_path(spec) or name
        except OSError as error:
            tried.append(f"the system's loader: {error}")
    attempts = "".join(f"\n  {attempt}" for attempt in tried)
    raise Error(f"{spec.title} was not found. Tried:{attempts}", code=Code.UNAVAILABLE)

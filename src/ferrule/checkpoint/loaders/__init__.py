"""The programs that load quantized checkpoints, one module each."""

from __future__ import annotations

from collections.abc import Iterable

from ferrule.checkpoint.loaders.base import Loader
from ferrule.checkpoint.loaders.llama_cpp import LlamaCpp
from ferrule.checkpoint.loaders.transformers import Transformers
from ferrule.checkpoint.loaders.vllm import Vllm
from ferrule.core.errors import CheckpointError, either

TRANSFORMERS, VLLM = Transformers(), Vllm()
LOADERS: dict[str, Loader] = {loader.name: loader for loader in (TRANSFORMERS, VLLM, LlamaCpp())}


def named(names: Iterable[str]) -> tuple[Loader, ...]:
    """Each once, and in one order, so that the order of the flags changes no result."""
    wanted = [names] if isinstance(names, str) else [*names]
    wanted = [str(name).lower() for name in wanted]
    for name in wanted:
        if name not in LOADERS:
            raise CheckpointError(f"unknown loader {name!r}; choose from {either(LOADERS)}")
    return tuple(loader for name, loader in LOADERS.items() if name in wanted)

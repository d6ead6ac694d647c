"""The programs that load quantized checkpoints, one module each."""

from __future__ import annotations

from ferrule.checkpoint.loaders.transformers import Transformers

TRANSFORMERS = Transformers()

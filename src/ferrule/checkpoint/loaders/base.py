"""What every loader answers: which checkpoints it refuses or misreads, and what would work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ferrule.checkpoint.dialects.base import Dialect
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.model.families import Architecture
from ferrule.checkpoint.model.weight import Weight
from ferrule.quant.formats import Format


class Description(NamedTuple):
    """A quantized checkpoint, stored or only planned."""

    architecture: Architecture
    dialect: Dialect
    #: All of them, quantized or not.
    weights: Sequence[Weight]
    #: Its `quantization_config`.
    config: Json


class Limitation(NamedTuple):
    """How a loader fails on a checkpoint that is validly stored."""

    #: A clause that names the loader.
    reason: str
    #: Whether it loads wrong values, where it could have raised an error.
    is_silent: bool = False
    #: A clause that says what would work, if anything would.
    remedy: str = ""
    #: The weight that it concerns, or nothing for the whole checkpoint.
    tensor: str = ""


class Loader:
    #: What `--for` takes.
    name: str
    #: What a sentence calls it.
    title: str

    def limitations(self, checkpoint: Description) -> Iterator[Limitation]:
        """Everything that keeps `checkpoint` from loading rightly."""
        yield from self.checkpoint_limitations(checkpoint)
        for weight in checkpoint.weights:
            if weight.format and (
                found := self.weight_limitation(
                    checkpoint.architecture, checkpoint.dialect, weight, weight.format
                )
            ):
                yield found._replace(tensor=weight.name)

    def checkpoint_limitations(self, checkpoint: Description) -> Iterator[Limitation]:
        """What depends on the config, or on several weights together."""
        return iter(())

    def weight_limitation(
        self, architecture: Architecture, dialect: Dialect, weight: Weight, format: Format
    ) -> Limitation | None:
        """How it fails on `weight` in `format`. The planner asks before it chooses a format."""
        return None

    def substitute(self, dialect: Dialect, weight: Weight, format: Format) -> Format | None:
        """The format to try where `format` has a limitation. None leaves `weight` unquantized."""
        return None

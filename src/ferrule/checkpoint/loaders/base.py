"""What every loader answers: which checkpoints it refuses or misreads, and what would work."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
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
    #: Whether the user asked for quantized activations.
    asks_for_inputs: bool = False
    #: By weight, its global scale, or the format that a new one will be derived from. Fused
    #: weights that are absent will share one.
    global_scales: Mapping[str, float | Format | None] = MappingProxyType({})
    #: Another library, if the tensors have its names and layout.
    arranged_for: str = ""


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
    #: Whether `check` reports it as a fault of the checkpoint itself, whatever the loader.
    is_fault: bool = False

    def __str__(self) -> str:
        subject = f"{self.tensor}: " if self.tensor else ""
        return subject + self.reason + (f"; {self.remedy}" if self.remedy else "")


class Loader:
    #: What `--for` takes.
    name: str
    #: What a sentence calls it.
    title: str
    #: The names of the dialects that it reads.
    dialects: tuple[str, ...]
    #: Whether it joins sibling weights into one matrix, which then has one format.
    fuses = False

    def limitations(self, checkpoint: Description) -> Iterator[Limitation]:
        """Everything that keeps `checkpoint` from loading rightly."""
        if checkpoint.dialect.name not in self.dialects:
            yield Limitation(
                f"{self.title} does not read the {checkpoint.dialect.name} dialect",
                remedy=f"use --dialect {self.dialects[0]}",
            )
            return
        if library := checkpoint.arranged_for:
            yield Limitation(
                f"its tensors are named and laid out for {library}, and not for {self.title}",
                remedy="start from the model's transformers checkpoint",
            )
            return
        for weight in checkpoint.weights:
            if weight.format and (
                found := self.weight_limitation(
                    checkpoint.architecture, checkpoint.dialect, weight, weight.format
                )
            ):
                yield found._replace(tensor=weight.name)
        yield from self.checkpoint_limitations(checkpoint)

    def checkpoint_limitations(self, checkpoint: Description) -> Iterator[Limitation]:
        """What depends on the config, or on several weights together."""
        return iter(())

    def weight_limitation(
        self, architecture: Architecture, dialect: Dialect, weight: Weight, format: Format
    ) -> Limitation | None:
        """How it fails on `weight` in `format`. The planner asks before it chooses a format."""
        return None

    def substitute(
        self, architecture: Architecture, dialect: Dialect, weight: Weight, format: Format
    ) -> Format | None:
        """The format to try where `format` has a limitation. None leaves `weight` unquantized."""
        return None

    def shared_format(self, architecture: Architecture, module: str) -> str:
        """A name for the modules of several layers that it reads in one format, if it is one."""
        return ""

    def needs_dynamic_inputs(self, dialect: Dialect, module: str, format: Format) -> bool:
        """Whether it loads `module` only if the config has its activations quantized."""
        return False

    def cautions(self, checkpoint: Description) -> Iterator[str]:
        """What it does with a checkpoint that it loads, and that the user may not expect."""
        return iter(())

"""What every dialect answers: the names of its tensors, and how its config reads."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.checkpoint.architecture import Architecture
from ferrule.checkpoint.documents import Json
from ferrule.checkpoint.formats import E4M3, Block, Format
from ferrule.checkpoint.header import Stored
from ferrule.checkpoint.weight import Weight
from ferrule.core.dtypes import dtype
from ferrule.core.errors import CheckpointError

_SCALE_TYPES = {"float": "float32", "e8m0": "uint8", "e4m3": E4M3}


@dataclass(frozen=True)
class Suffixes:
    """What is added to a weight's name to name each of its tensors."""

    data: str
    scale: str
    global_scale: str = ""
    input_scale: str = ""  # This one replaces `weight`.


@dataclass(frozen=True)
class Declaration:
    """What a config says."""

    #: The formats that a module may have: none if it is declared unquantized.
    formats: Callable[[str], Sequence[Format]]
    all_formats: Sequence[Format]
    quantizes_inputs: bool = False


@dataclass(frozen=True)
class Contents:
    """What a config must describe."""

    model: Architecture
    quantized: Mapping[str, Format]  # By module.
    dense: Sequence[str]  # Modules with a matrix that is not quantized.
    dynamic_inputs: bool
    calibrated_inputs: bool


@dataclass(frozen=True)
class Trouble:
    """How transformers fails to load a weight that is validly stored."""

    reason: str
    is_silent: bool


class Dialect(abc.ABC):
    name: str
    #: What it writes. A weight in another format is converted to the first.
    writes: Sequence[Format]
    #: The names that it reads.
    spellings: Sequence[Suffixes]
    #: Whether a global scale divides.
    divides = False
    #: Whether one checkpoint may hold several formats.
    mixes_formats = False
    #: Whether it stores experts stacked and transposed, and nothing else.
    stacks_experts = False
    #: Whether its loaders quantize activations whatever the config says.
    always_quantizes_inputs = False
    #: The shape of a scale that is a single number.
    scalar_shape: tuple[int, ...] = ()

    @abc.abstractmethod
    def declaration(self, config: Json) -> Declaration:
        """Reads a `quantization_config`."""

    @abc.abstractmethod
    def config(self, contents: Contents) -> Json:
        """Writes a `quantization_config`."""

    def recognizes(self, tensor: Stored) -> bool:
        """Whether the name of `tensor` points to this dialect."""
        return tensor.name.endswith("weight" + self.spellings[0].scale)

    def side_files(self, contents: Contents) -> dict[str, Json]:
        return {}

    def suffixes(self, form: Format) -> Suffixes:
        return self.spellings[0]

    def nearest(self, form: Format) -> Format:
        """What a weight in `form` becomes here."""
        return self.writes[0]

    def trouble(self, module: str, shape: tuple[int, ...], form: Format) -> Trouble | None:
        return None

    def fits_dynamic_inputs(self, columns: int, form: Format) -> bool:
        return True

    def expert_format(self, form: Format) -> Format:
        """The format closest to `form` in which transformers reads an expert."""
        return form

    def store(self, weight: Weight, form: Format, *, input_scale: bool) -> Weight:
        """The tensors that will hold `weight`."""
        names = self.suffixes(form)
        *stack, rows, columns = weight.shape
        scale_shape = (*stack, *form.grid(rows, columns)) if form.block[0] else self.scalar_shape
        if form.is_packed:
            row = (columns // 32, 16) if self.stacks_experts else (columns // 2,)
            data = Stored(weight.name + names.data, dtype("uint8"), (*stack, rows, *row))
        else:
            data = Stored(weight.name + names.data, dtype(form.element), weight.shape)

        def number(name: str) -> Stored:
            return Stored(name, dtype("float32"), self.scalar_shape)

        return Weight(
            weight.name,
            weight.shape,
            data,
            form,
            Stored(weight.name + names.scale, dtype(_SCALE_TYPES[form.scale]), scale_shape),
            number(weight.name + names.global_scale) if form.has_global_scale else None,
            number(f"{weight.module}.{names.input_scale}") if input_scale else None,
            self.divides,
            weight.transposed,
        )


def strings(config: Json, *keys: str) -> list[str]:
    """The lists of names under `keys`, joined."""
    found = []
    for key in keys:
        value = config.get(key) or []
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise malformed(key, value, "a list of names")
        found += value
    return found


def block_of(value: Any, key: str) -> Block:
    if not (
        isinstance(value, list)
        and len(value) == 2
        and all(type(size) is int and 0 < size <= 1 << 16 for size in value)
    ):
        raise malformed(key, value, "two positive sizes")
    return (value[0], value[1])


def malformed(key: str, value: Any, expected: str) -> CheckpointError:
    return CheckpointError(
        f"{key} in the quantization config is {value!r:.80}, and must be {expected}"
    )


def unquantized(contents: Contents) -> list[str]:
    """The dense modules, with the output layer, which is not stored where it is tied."""
    head = [] if "lm_head" in contents.quantized else ["lm_head"]
    return sorted({*contents.dense, *head})

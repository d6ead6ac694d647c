"""What every dialect answers: the names of its tensors, and how its config reads."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.files.source import Source
from ferrule.checkpoint.model.families import Architecture, stack_layer
from ferrule.checkpoint.model.weight import Packing, Weight
from ferrule.core.dtypes import UINT8, DType
from ferrule.core.errors import CheckpointError
from ferrule.quant.formats import E2M1, E8M0, FLOAT32, Block, Format


@dataclass(frozen=True)
class Suffixes:
    """What is added to a weight's name to name each of its tensors.

    One that begins with a dot is added to the module's name.
    """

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
    #: Whether a module's input is quantized with a calibrated scale, which must then be stored.
    has_static_inputs: Callable[[str], bool] = frozenset[str]().__contains__


@dataclass(frozen=True)
class Contents:
    """What a config must describe."""

    model: Architecture
    quantized: Mapping[str, Format]  # By module.
    dense: Sequence[str]  # Modules with a matrix that is not quantized.
    dynamic_inputs: bool
    #: The modules that have a calibrated scale for their inputs.
    calibrated_inputs: Set[str]
    #: Modules that get dynamic inputs unasked, because a loader needs them.
    required_inputs: Set[str] = frozenset()
    #: Those of `dense` that are stacks of experts.
    dense_stacks: Sequence[str] = ()
    #: Whether transformers is told to expand each weight as it reads it.
    expands_on_loading: bool = False
    #: Whether experts that are not quantized are declared FP8 all the same, and then ignored.
    needs_fp8_expert_group: bool = False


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
    #: The FP8 format that a calibrated job can give to some weights of a four-bit model.
    wider: Format | None = None
    #: Whether its config can declare the scales of an FP8 KV cache.
    holds_cache_scales = False
    #: Whether it stores experts stacked and transposed, and nothing else.
    stacks_experts = False
    #: Whether its loaders quantize activations whatever the config says.
    always_quantizes_inputs = False
    #: Whether its loaders take uint8 for E4M3 scales.
    has_untyped_scales = False
    #: Whether NVFP4 may do without its global scale, which is then 1.
    may_omit_global_scale = False
    #: The shape of a scale that is a single number.
    scalar_shape: tuple[int, ...] = ()

    @abc.abstractmethod
    def declaration(self, config: Json) -> Declaration:
        """Reads a `quantization_config`."""

    @abc.abstractmethod
    def config(self, contents: Contents) -> Json:
        """Writes a `quantization_config`."""

    def has_quantized_inputs(self, config: Json) -> Callable[[str], bool]:
        """Whether a valid config has the activations of a quantized module quantized too."""
        everywhere = self.declaration(config).quantizes_inputs
        return lambda module: everywhere

    def recognizes(self, tensor: TensorInfo) -> bool:
        """Whether the name of `tensor` points to this dialect."""
        return tensor.name.endswith("weight" + self.spellings[0].scale)

    def settings(self, source: Source) -> Json:
        """What `declaration` and `packing` read: the config, and what other places add to it."""
        return source.quantization

    def element(self, data: TensorInfo, declared: Sequence[Format]) -> DType:
        """The type of the codes in `data`."""
        return E2M1 if data.dtype is UINT8 else data.dtype

    def packing(self, data: TensorInfo, scale: TensorInfo, settings: Json) -> Packing:
        return Packing()

    def side_files(self, contents: Contents) -> dict[str, Json]:
        return {}

    def suffixes(self, format: Format) -> Suffixes:
        return self.spellings[0]

    def nearest(self, format: Format) -> Format:
        """What a weight in `format` becomes here."""
        return self.writes[0]

    def fits_dynamic_inputs(self, columns: int, format: Format) -> bool:
        return True

    def needs_input_scale(self, format: Format) -> bool:
        """Whether it has a weight in `format` only together with a calibrated input scale."""
        return False

    def store(self, weight: Weight, format: Format, *, input_scale: bool) -> Weight:
        """The tensors that will hold `weight`."""
        names = self.suffixes(format)
        *stack, rows, columns = weight.shape
        scale_shape = (
            (*stack, *format.grid(rows, columns)) if format.has_blocks else self.scalar_shape
        )
        scale_type = UINT8 if format.scale is E8M0 else format.scale or FLOAT32
        if format.is_packed:
            row = (columns // 32, 16) if self.stacks_experts else (columns // 2,)
            data = TensorInfo(weight.name + names.data, UINT8, (*stack, rows, *row))
        else:
            data = TensorInfo(weight.name + names.data, format.element, weight.shape)

        def number(name: str) -> TensorInfo:
            return TensorInfo(name, FLOAT32, self.scalar_shape)

        return Weight(
            weight.name,
            weight.shape,
            data,
            format,
            TensorInfo(weight.name + names.scale, scale_type, scale_shape),
            number(weight.name + names.global_scale) if format.has_tensor_scale else None,
            number(f"{weight.module}.{names.input_scale}") if input_scale else None,
            self.divides,
            weight.transposed,
        )


class ReadOnlyDialect(Dialect):
    """Another library's own form. Its names and its choice of layers are that library's too."""

    writes: Sequence[Format] = ()

    def config(self, contents: Contents) -> Json:
        raise CheckpointError(f"Ferrule reads the {self.name} dialect, and does not write it")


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
    stacks = [stack_layer(module) for module in contents.dense_stacks if "experts" not in module]
    return sorted({*contents.dense, *head, *stacks})

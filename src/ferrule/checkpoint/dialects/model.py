"""Gathers a checkpoint's tensors into weights, and notes what does not add up."""

from __future__ import annotations

import contextlib
import copy
import math
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from ferrule.checkpoint.dialects import detect
from ferrule.checkpoint.dialects.base import Declaration, Suffixes
from ferrule.checkpoint.files.companions import CONFIG, MODELOPT_CONFIG
from ferrule.checkpoint.files.io import read_whole
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.files.source import Location, open_source
from ferrule.checkpoint.findings import Finding
from ferrule.checkpoint.model import stacks
from ferrule.checkpoint.model.families import Architecture
from ferrule.checkpoint.model.weight import Weight
from ferrule.core.dtypes import UINT8, DType
from ferrule.core.errors import CheckpointError
from ferrule.quant.formats import E2M1, E4M3, E5M2, E8M0, FLOAT32, FLOAT_TYPES, FORMATS, Format

#: The types in which files may hold each type of scale.
_SCALE_DTYPES: dict[DType | None, tuple[DType, ...]] = {
    FLOAT32: FLOAT_TYPES,
    E8M0: (UINT8, E8M0),
    E4M3: (E4M3,),
}
_WEIGHT = re.compile(r"(.*\.)?(weight|\w+_proj)", re.DOTALL)
_SCALE = re.compile(
    r"(.*\.)?(weight|gate_up_proj|down_proj)_(scale|scales|scale_inv|scale_2|global_scale)",
    re.DOTALL,
)
_INPUT_SCALES = ("input_global_scale", "input_scale", "activation_scale")
_EXTRAS = ("weight_shape", "weight_zero_point", "input_zero_point")
# Without these the stored codes are not the weight, and no other dialect has a place for them.
_CORRECTIONS = ("pre_quant_scale", "weight_g_idx", "svdquant_lora_a")


class _UnreadableError(Exception):
    """Its arguments are a finding's kind and message."""


class Model:
    """Every tensor is part of exactly one of `weights`, unless there is something `unreadable`."""

    def __init__(self, location: Location) -> None:
        self.source = source = open_source(location)
        self.dialect = detect(source)
        self.declaration = self._declaration()
        #: Tensors whose values cannot be known.
        self.unreadable: list[Finding] = []
        self._rest = dict(source.tensors)
        weights = [*self._quantized()]
        self.unreadable += self._strays()
        shapes = {name: tensor.shape for name, tensor in self._rest.items()}
        shapes |= {weight.name: weight.dense_shape for weight in weights}
        self.architecture = Architecture(source.config, shapes)
        weights += map(Weight.dense, self._rest.values())
        self.weights = {weight.name: weight for weight in sorted(weights, key=_natural_order)}

    @classmethod
    def readable(cls, location: Location) -> Model:
        """Opens a checkpoint whose every value is known."""
        model = cls(location)
        if model.unreadable:
            first, *others = model.unreadable
            more = f" ({len(others)} more; `ferrule check` lists them)" if others else ""
            raise CheckpointError(f"{model.source.label}: {first}{more}")
        return model

    def unstacked(self, among: Container[str] | None = None) -> Model:
        """The model with a weight for each expert, or only for those that are `among` the names."""
        if stacks.layout_of(self.architecture) is None:
            return self
        model = copy.copy(self)
        weights = stacks.unstacked(self.weights.values(), self.architecture, among)
        model.weights = {weight.name: weight for weight in weights}
        shapes = {name: weight.dense_shape for name, weight in model.weights.items()}
        model.architecture = self.architecture.including(shapes)
        return model

    def _declaration(self) -> Declaration | None:
        if not (self.dialect and self.source.quantization):
            return None
        with self._reading_config():
            declaration = self.dialect.declaration(self.source.quantization)
        return replace(declaration, formats=self._reading_config()(declaration.formats))

    @contextlib.contextmanager
    def _reading_config(self) -> Iterator[None]:
        """Names the file in the errors of a dialect, which sees only its contents."""
        try:
            yield
        except CheckpointError as error:
            names = (CONFIG, MODELOPT_CONFIG)
            files = " or ".join(str(path) for path in self.source.stamps if path.name in names)
            raise CheckpointError(f"{files}: {error}", code=error.code) from None

    def _quantized(self) -> Iterator[Weight]:
        if self.dialect is None:
            return
        for data in self.source.tensors.values():
            spellings = [names for names in self.dialect.spellings if self._spells(names, data)]
            if not spellings or data.name not in self._rest:
                continue
            name = data.name.removesuffix(spellings[0].data)
            names = next((s for s in spellings if name + s.scale in self._rest), spellings[0])
            try:
                yield self._gather(name, self._rest.pop(data.name), names)
            except _UnreadableError as error:
                self.unreadable.append(Finding("error", error.args[0], data.name, error.args[1]))

    def _spells(self, names: Suffixes, data: TensorInfo) -> bool:
        """Whether `data` holds a quantized weight's codes."""
        name = data.name.removesuffix(names.data)
        if data.dtype.bits > 8 or len(data.shape) < 2 or not data.name.endswith(names.data):
            return False
        return bool(_WEIGHT.fullmatch(name)) or name + names.scale in self._rest

    def _gather(self, name: str, data: TensorInfo, names: Suffixes) -> Weight:
        assert self.dialect is not None
        prefix = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"

        def take(*leaves: str) -> list[TensorInfo]:
            return [self._rest.pop(prefix + leaf) for leaf in leaves if prefix + leaf in self._rest]

        scale = self._rest.pop(name + names.scale, None)
        overall = self._rest.pop(name + names.global_scale, None) if names.global_scale else None
        inputs = take(*_INPUT_SCALES)
        weight = Weight(
            name,
            self._shape(data),
            data,
            scale=scale,
            global_scale=overall,
            input_scale=inputs[0] if inputs else None,
            divides=self.dialect.divides,
            transposed=self.dialect.stacks_experts and len(data.shape) == 4,
            extras=(*inputs[1:], *take(*_EXTRAS)),
        )
        if scale is None:
            raise _UnreadableError("scale", f"is missing its scale, {name + names.scale}")
        if name in self._rest:
            raise _UnreadableError("config", f"and {name} both hold the same weight")
        _require_plain(weight, take(*_CORRECTIONS))
        weight = replace(weight, format=self._format(weight, scale))
        _require_global_scale(weight, name + (names.global_scale or "_global_scale"))
        return weight

    def _shape(self, data: TensorInfo) -> tuple[int, ...]:
        assert self.dialect is not None
        shape = data.shape
        if self.dialect.stacks_experts and len(shape) > 2:
            shape = (*shape[:-2], shape[-2] * shape[-1])
        return (*shape[:-1], 2 * shape[-1]) if data.dtype is UINT8 else shape

    def _format(self, weight: Weight, scale: TensorInfo) -> Format:
        """The declared format that the tensors fit. Shapes never decide the size of a block."""
        element = E2M1 if weight.data.dtype is UINT8 else weight.data.dtype
        if element not in (E4M3, E5M2, E2M1):
            raise _UnreadableError("config", f"is {element}; Ferrule reads E4M3, E5M2 and E2M1")
        declared: Sequence[Format] = [f for f in FORMATS.values() if f.element.bits != 6]
        if self.declaration:
            declared = self.declaration.formats(weight.module) or self.declaration.all_formats
        formats = [
            f._replace(element=element) for f in declared if f.is_packed == (element == E2M1)
        ]
        if not formats:
            said = declared[0].name if declared else "no weight is quantized"
            raise _UnreadableError("config", f"is {weight.data.dtype}, but the config says {said}")
        typed = [format for format in formats if scale.dtype in _SCALE_DTYPES[format.scale]]
        for format in typed:
            if format.fits(weight.columns) and _is_grid(scale.shape, format, weight):
                return format
        format = (typed or formats)[0]
        raise _UnreadableError(
            "scale",
            f"has the {scale.dtype} scale {scale.name} of shape {list(scale.shape)}; "
            f"{format.name} for {list(weight.shape)} needs {_SCALE_DTYPES[format.scale][0]} "
            f"of shape {[*weight.shape[:-2], *format.grid(weight.rows, weight.columns)]}",
        )

    def _strays(self) -> Iterator[Finding]:
        for name, tensor in self._rest.items():
            if _SCALE.fullmatch(name):
                message = "is a scale with no quantized weight that it could belong to"
                yield Finding("error", "scale", name, message)
            elif tensor.dtype.bits <= 8 and tensor.dtype.exponent_bits and _WEIGHT.fullmatch(name):
                yield Finding("error", "scale", name, f"is {tensor.dtype}, and has no scale")


def _is_grid(shape: tuple[int, ...], format: Format, weight: Weight) -> bool:
    stack = weight.shape[:-2]
    rows, columns = format.grid(weight.rows, weight.columns)
    if not format.has_blocks:
        return math.prod(shape) in (1, weight.matrices)
    # ModelOpt drops the last axis of a scale per row, and keeps the blocks' own axes.
    other = (rows, 1, columns, 1) if format.block[1] else (rows,)
    return shape in ((*stack, rows, columns), (*stack, *other))


def _require_global_scale(weight: Weight, name: str) -> None:
    assert weight.format is not None
    found = weight.global_scale
    if not weight.format.has_tensor_scale:
        if found:
            raise _UnreadableError("scale", f"is {weight.storage}, which has no use for {name}")
    elif found is None:
        raise _UnreadableError("scale", f"is missing its global scale, {name}")
    elif found.dtype not in FLOAT_TYPES or found.count not in (1, weight.matrices):
        actual = f"{found.dtype} of shape {list(found.shape)}"
        raise _UnreadableError("scale", f"needs one float32 as {name}, which is {actual}")


def _require_plain(weight: Weight, corrections: list[TensorInfo]) -> None:
    offsets = [t for t in weight.extras if t.name.endswith("weight_zero_point")]
    corrections += [t for t in offsets if t.size > weight.data.size or read_whole(t).any()]
    if corrections:
        raise _UnreadableError("scale", f"depends on {corrections[0].name}, which is unsupported")


def _natural_order(weight: Weight) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), weight.name)

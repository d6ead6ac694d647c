"""Gathers a checkpoint's tensors into weights, and notes what does not add up."""

from __future__ import annotations

import contextlib
import copy
import math
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from ferrule.checkpoint.dialects import detect
from ferrule.checkpoint.dialects.base import Declaration, Suffixes
from ferrule.checkpoint.dialects.comfyui import is_marker
from ferrule.checkpoint.dialects.strays import WEIGHT, strays
from ferrule.checkpoint.files.companions import CONFIG, MISTRAL_CONFIG, MODELOPT_CONFIG
from ferrule.checkpoint.files.configs import text_config
from ferrule.checkpoint.files.io import read_whole
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.files.source import Location, Source, open_source
from ferrule.checkpoint.findings import Finding, UnreadableError
from ferrule.checkpoint.model import stacks
from ferrule.checkpoint.model.families import Architecture
from ferrule.checkpoint.model.tiles import swizzled_grid
from ferrule.checkpoint.model.weight import Packing, Weight
from ferrule.core.dtypes import UINT8, DType
from ferrule.core.errors import CheckpointError
from ferrule.quant.formats import E2M1, E4M3, E5M2, E8M0, FLOAT32, FLOAT_TYPES, FORMATS, Format

#: The types in which files may hold each type of scale.
_SCALE_DTYPES: dict[DType | None, tuple[DType, ...]] = {
    FLOAT32: FLOAT_TYPES,
    E8M0: (UINT8, E8M0),
    E4M3: (E4M3,),
}
_LAYER = re.compile(r"(?:(?:model|language_model)\.)*layers\.(\d{1,9})\.")
_DRAFT = re.compile(r"(^|\.)(mtp|nextn)")
_INPUT_SCALES = (
    "input_global_scale",
    "input_scale",
    "activation_scale",
    "qscale_act",
    "scale_input",
)
_EXTRAS = ("weight_shape", "weight_zero_point", "input_zero_point")
# Without these the stored codes are not the weight, and no other dialect has a place for them.
_CORRECTIONS = ("pre_quant_scale", "weight_g_idx", "svdquant_lora_a", "biases")
_UNDECLARED = [format for format in FORMATS.values() if format.element.bits != 6]


class Model:
    """Every tensor is in `markers` or in one of `weights`, unless something is `unreadable`."""

    #: False for weights in memory, whose formats no config has to declare.
    is_stored = True

    def __init__(self, location: Location | Source) -> None:
        self.source = source = location if isinstance(location, Source) else open_source(location)
        self.dialect = detect(source)
        self._settings = self.dialect.settings(source) if self.dialect else {}
        self.declaration = self._declaration()
        #: Tensors whose values cannot be known.
        self.unreadable: list[Finding] = []
        self._rest = dict(source.tensors)
        #: ComfyUI's descriptions of the weights, which no result may keep.
        self.markers = [self._rest.pop(name) for name in source.tensors if is_marker(name)]
        weights = [*self._quantized()]
        self.unreadable += strays(self._rest)
        shapes = {name: tensor.shape for name, tensor in self._rest.items()}
        shapes |= {weight.name: weight.dense_shape for weight in weights}
        self.architecture = Architecture(source.config, shapes)
        weights += map(Weight.dense, self._rest.values())
        self.weights = {weight.name: weight for weight in sorted(weights, key=_natural_order)}

    @classmethod
    def readable(cls, location: Location | Source) -> Model:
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
        return self.having(stacks.unstacked(self.weights.values(), self.architecture, among))

    def having(self, weights: Iterable[Weight]) -> Model:
        """The model with its tensors cut into other weights."""
        model = copy.copy(self)
        model.weights = {weight.name: weight for weight in weights}
        shapes = {name: weight.dense_shape for name, weight in model.weights.items()}
        model.architecture = self.architecture.including(shapes)
        return model

    def is_draft_layer(self, module: str) -> bool:
        """Whether it is for multi-token prediction, which loaders skip unless they speculate."""
        depth = text_config(self.source.config).get("num_hidden_layers")
        layer = _LAYER.match(module)
        is_beyond = layer is not None and isinstance(depth, int) and int(layer[1]) >= depth
        return is_beyond or _DRAFT.search(module) is not None

    def _declaration(self) -> Declaration | None:
        if not (self.dialect and self._settings):
            return None
        with self._reading_config():
            declaration = self.dialect.declaration(self._settings)
        return replace(
            declaration,
            formats=self._reading_config()(declaration.formats),
            has_static_inputs=self._reading_config()(declaration.has_static_inputs),
        )

    @contextlib.contextmanager
    def _reading_config(self) -> Iterator[None]:
        """Names the file in the errors of a dialect, which sees only its contents."""
        try:
            yield
        except CheckpointError as error:
            names = (CONFIG, MODELOPT_CONFIG, MISTRAL_CONFIG)
            files = " or ".join(str(path) for path in self.source.stamps if path.name in names)
            raise CheckpointError(
                f"{files or self.source.label}: {error}", code=error.code
            ) from None

    def _quantized(self) -> Iterator[Weight]:
        if self.dialect is None:
            return
        for data in self.source.tensors.values():
            spellings = [names for names in self.dialect.spellings if self._spells(names, data)]
            if not spellings or data.name not in self._rest:
                continue
            name = data.name.removesuffix(spellings[0].data)
            present = (names for names in spellings if _part(name, names.scale) in self._rest)
            try:
                yield self._gather(name, self._rest.pop(data.name), next(present, spellings[0]))
            except UnreadableError as error:
                self.unreadable.append(Finding("error", error.args[0], data.name, error.args[1]))

    def _spells(self, names: Suffixes, data: TensorInfo) -> bool:
        """Whether `data` holds a quantized weight's codes."""
        is_narrow = data.dtype.bits <= 8 or data.dtype.name == "uint32"
        if not is_narrow or len(data.shape) < 2 or not data.name.endswith(names.data):
            return False
        name = data.name.removesuffix(names.data)
        return bool(WEIGHT.fullmatch(name)) or _part(name, names.scale) in self._rest

    def _gather(self, name: str, data: TensorInfo, names: Suffixes) -> Weight:
        dialect = self.dialect
        assert dialect is not None
        prefix = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"

        def take(*leaves: str) -> list[TensorInfo]:
            return [self._rest.pop(prefix + leaf) for leaf in leaves if prefix + leaf in self._rest]

        scale_name = _part(name, names.scale)
        global_name = _part(name, names.global_scale or "_global_scale")
        scale = self._rest.pop(scale_name, None)
        overall = self._rest.pop(global_name, None) if names.global_scale else None
        inputs, extras = take(*_INPUT_SCALES), take(*_EXTRAS)
        if scale is None:
            raise UnreadableError("scale", f"is missing its scale, {scale_name}")
        if name in self._rest:
            raise UnreadableError("config", f"and {name} both hold the same weight")
        declared = self._declared(name.removesuffix(".weight"))
        element = dialect.element(data, declared)
        packing = dialect.packing(data, scale, self._settings)
        weight = Weight(
            name,
            _shape(data, element, packing, is_in_blocks=names.data.endswith("blocks")),
            data,
            scale=scale,
            global_scale=overall,
            input_scale=inputs[0] if inputs else None,
            divides=dialect.divides,
            transposed=packing.transposed or (dialect.stacks_experts and len(data.shape) == 4),
            extras=(*inputs[1:], *extras),
            packing=packing,
        )
        _require_plain(weight, take(*_CORRECTIONS))
        weight = replace(weight, format=self._format(weight, element, declared))
        if overall or not dialect.may_omit_global_scale:
            _require_global_scale(weight, global_name)
        return weight

    def _declared(self, module: str) -> Sequence[Format]:
        if self.declaration is None:
            return _UNDECLARED
        return self.declaration.formats(module) or self.declaration.all_formats

    def _format(self, weight: Weight, element: DType, declared: Sequence[Format]) -> Format:
        """The declared format that the tensors fit. Shapes never decide the size of a block."""
        scale = weight.scale
        assert scale is not None and self.dialect is not None
        if element not in (E4M3, E5M2, E2M1):
            raise UnreadableError("config", f"is {element}; Ferrule reads E4M3, E5M2 and E2M1")
        formats = [
            f._replace(element=element) for f in declared if f.is_packed == (element == E2M1)
        ]
        if not formats:
            said = declared[0].name if declared else "no weight is quantized"
            raise UnreadableError("config", f"is {weight.data.dtype}, but the config says {said}")
        is_untyped = self.dialect.has_untyped_scales and scale.dtype is UINT8
        typed = [
            format
            for format in formats
            if scale.dtype in _SCALE_DTYPES[format.scale] or (is_untyped and format.scale is E4M3)
        ]
        for format in typed:
            if format.fits(weight.columns) and _is_grid(scale.shape, format, weight):
                return format
        format = (typed or formats)[0]
        kind = scale.dtype if typed else _SCALE_DTYPES[format.scale][0]
        raise UnreadableError(
            "scale",
            f"has the {scale.dtype} scale {scale.name} of shape {list(scale.shape)}; "
            f"{format.name} for {list(weight.shape)} needs {kind} "
            f"of shape {list(_scale_shape(format, weight))}",
        )


def _part(name: str, suffix: str) -> str:
    """The name of one of the tensors of the weight `name`."""
    return (name.removesuffix(".weight") if suffix.startswith(".") else name) + suffix


def _shape(
    data: TensorInfo, element: DType, packing: Packing, *, is_in_blocks: bool
) -> tuple[int, ...]:
    """The shape of the values that `data` holds."""
    shape = data.shape
    if is_in_blocks and len(shape) > 2:
        shape = (*shape[:-2], shape[-2] * shape[-1])
    if packing.transposed:
        shape = (*shape[:-2], shape[-1], shape[-2])
    return (*shape[:-1], shape[-1] * data.dtype.bits // element.bits)


def _scale_shape(format: Format, weight: Weight) -> tuple[int, ...]:
    grid = format.grid(weight.rows, weight.columns)
    if weight.packing.swizzled:
        grid = swizzled_grid(grid)
    return (*weight.shape[:-2], *(grid[::-1] if weight.packing.transposed else grid))


def _is_grid(shape: tuple[int, ...], format: Format, weight: Weight) -> bool:
    stack = weight.shape[:-2]
    rows, columns = format.grid(weight.rows, weight.columns)
    if not format.has_blocks:
        return math.prod(shape) in (1, weight.matrices)
    # ModelOpt drops the last axis of a scale per row, and keeps the blocks' own axes.
    other = (rows, 1, columns, 1) if format.block[1] else (rows,)
    is_plain = not weight.packing.swizzled
    return shape == _scale_shape(format, weight) or (is_plain and shape == (*stack, *other))


def _require_global_scale(weight: Weight, name: str) -> None:
    assert weight.format is not None
    found = weight.global_scale
    if not weight.format.has_tensor_scale:
        if found:
            raise UnreadableError("scale", f"is {weight.storage}, which has no use for {name}")
    elif found is None:
        raise UnreadableError("scale", f"is missing its global scale, {name}")
    elif found.dtype not in FLOAT_TYPES or found.count not in (1, weight.matrices):
        actual = f"{found.dtype} of shape {list(found.shape)}"
        raise UnreadableError("scale", f"needs one float32 as {name}, which is {actual}")


def _require_plain(weight: Weight, corrections: list[TensorInfo]) -> None:
    offsets = [t for t in weight.extras if t.name.endswith("weight_zero_point")]
    corrections += [t for t in offsets if t.size > weight.data.size or read_whole(t).any()]
    if corrections:
        raise UnreadableError("scale", f"depends on {corrections[0].name}, which is unsupported")


def _natural_order(weight: Weight) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), weight.name)

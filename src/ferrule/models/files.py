"""A checkpoint's weights as the state dict that transformers expects of its family."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ferrule.checkpoint import reader
from ferrule.checkpoint.checking.activations import is_sound
from ferrule.checkpoint.dialects import kv_cache
from ferrule.checkpoint.dialects.inputs import Inputs, declared_inputs
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.io import Array, Buffers
from ferrule.checkpoint.model import stacks, tiles
from ferrule.checkpoint.model.values import read_values
from ferrule.checkpoint.model.weight import Weight
from ferrule.core.errors import CheckpointError
from ferrule.frameworks.exchange import to
from ferrule.models.placeholders import Assembly, Original, Piece, Placeholder
from ferrule.nn.parts import Packed, Part

_EXPERT = re.compile(r"(.*\.)experts\.(\d+)\.(\w+)\.weight")
_MLX_GATE = "switch_mlp.gate_proj.weight"


class Files:
    def __init__(
        self, model: Model, *, quantizes_inputs: bool, deferred: Container[str] = ()
    ) -> None:
        """The plain weights in `deferred` get placeholders, as the quantized ones do."""
        self._model, self._deferred = model, deferred
        self._declared = declared_inputs(model) if quantizes_inputs else lambda weight: None
        self.originals: list[Original[Weight]] = []

    def cache_scales(self) -> dict[str, torch.Tensor]:
        """The KV cache's scales, for which transformers has no parameters."""
        names = kv_cache.scale_names(self._model)
        return {name: _Unread(self._model.weights[name])[...] for name in names}

    def state_dict(self, dtype: torch.dtype) -> dict[str, Any]:
        """Nothing is read yet, except plain experts that have to be stacked."""
        state: dict[str, Any] = {}
        skipped = {*kv_cache.scale_names(self._model)}
        for name, weight in self._model.weights.items():
            if weight.format is None and name not in self._deferred:
                if name not in skipped:
                    state[name] = _Unread(weight)
                continue
            if len(weight.shape) > 3:
                raise CheckpointError(f"{name} is quantized, and has more than three axes")
            original = Original(
                name, weight.shape, weight, functools.partial(matrix_values, weight)
            )
            self.originals.append(original)
            state[name] = Placeholder(Assembly.of(original, transposed=weight.transposed), dtype)
        layout = stacks.layout_of(self._model.architecture)
        if layout and not layout.is_merged_on_loading:
            _stack_experts(state, layout)
        _join_mlx_experts(state)
        return state

    def expansion_reason(self, assembly: Assembly) -> str:
        """Why its matrices cannot be read as one stack, or nothing."""
        if len({*map(len, assembly.matrices)}) == 1 and all(
            len({self._kind(piece.original.key) for piece in pieces}) == 1
            for pieces in zip(*assembly.matrices, strict=True)
        ):
            return ""
        return "the experts of one layer differ in format"

    def read(self, assembly: Assembly) -> Packed:
        columns = zip(*assembly.matrices, strict=True)
        parts = [self._part(pieces, assembly.is_stack) for pieces in columns]
        return Packed(tuple(parts), assembly.transposed)

    def _kind(self, weight: Weight) -> object:
        return weight.format, weight.rows, self._inputs(weight)

    def _inputs(self, weight: Weight) -> Inputs | None:
        advice = "quantize_activations=False runs the model without"
        try:
            inputs = self._declared(weight)
        except CheckpointError as error:
            raise CheckpointError(f"{error}; {advice}", code=error.code) from None
        if inputs and inputs.is_static and not _has_input_scale(weight):
            raise CheckpointError(
                f"{self._model.source.label}: the inputs of {weight.module} are declared quantized "
                f"with a stored scale, which is missing or unusable; {advice}"
            )
        return inputs

    def _part(self, pieces: Sequence[Piece], is_stack: bool) -> Part:
        matrices = [(piece.original.key, piece.matrix) for piece in pieces]
        dtype = self._model.architecture.dtype
        q = reader.read_matrices(matrices, _tensor, dtype, is_stack=is_stack)
        inputs, input_scale = self._inputs(matrices[0][0]), None
        # Scales that are not used are kept too, so that they are saved again.
        if (inputs is None or inputs.is_static) and all(_has_input_scale(w) for w, _ in matrices):
            numbers = [tiles.read_number(w.input_scale, matrix) for w, matrix in matrices]
            input_scale = _tensor(np.concatenate(numbers))
        return Part(q, inputs.recipe if inputs else None, input_scale)


class _Unread:
    """transformers reads a tensor of a state dict by `[...]`, when its turn has come."""

    def __init__(self, weight: Weight) -> None:
        self._weight = weight

    def __getitem__(self, index: object) -> torch.Tensor:
        return _tensor(reader.read_dense(self._weight.data))[index]


def _tensor(values: Array) -> torch.Tensor:
    return to(values, "torch")


def _has_input_scale(weight: Weight) -> bool:
    scale = weight.input_scale
    return scale is not None and scale.count in (1, weight.matrices) and is_sound(scale)


def matrix_values(weight: Weight, matrix: int = 0) -> torch.Tensor:
    tile = tiles.Tile(matrix, range(weight.rows), range(weight.columns))
    return _tensor(read_values(weight, tile, Buffers()).to_float32())


def _stack_experts(state: dict[str, Any], layout: stacks.Layout) -> None:
    """Quantized experts are stored one by one, even where transformers reads only stacks."""
    blocks: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for name in state:
        if found := _EXPERT.fullmatch(name):
            blocks[found[1]][int(found[2]), found[3]] = name
    for block, names in blocks.items():
        for stack, leaves in layout.parts.items():
            rows = [[(n, leaf) for leaf in leaves] for n in range(max(names)[0] + 1)]
            _require_all(block, rows, names)
            joined = torch.stack(
                [torch.cat([state.pop(names[k])[...] for k in row]) for row in rows]
            )
            state[block + stack] = joined.mT.contiguous() if layout.transposed else joined


def _require_all(
    block: str, rows: list[list[tuple[int, str]]], names: Mapping[tuple[int, str], str]
) -> None:
    for expert, leaf in (key for row in rows for key in row if key not in names):
        raise CheckpointError(f"{block}experts.{expert}.{leaf}.weight is missing")


def _join_mlx_experts(state: dict[str, Any]) -> None:
    """MLX keeps a stack for each projection."""
    for block in [name.removesuffix(_MLX_GATE) for name in state if name.endswith(_MLX_GATE)]:
        for stack, leaves in stacks.Layout().parts.items():
            names = [f"{block}switch_mlp.{leaf}.weight" for leaf in leaves]
            if all(name in state for name in names):
                state[block + stack] = torch.cat([state.pop(name)[...] for name in names], 1)

"""One weight of a model, and the tensors that store it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.quant.formats import FLOAT_TYPES, Format


@dataclass(frozen=True)
class Weight:
    """A stack of matrices `[..., rows, columns]`, with blocks along the columns."""

    name: str  # What it is called when it is not quantized.
    shape: tuple[int, ...]
    data: TensorInfo
    format: Format | None = None
    scale: TensorInfo | None = None
    global_scale: TensorInfo | None = None
    #: The calibrated scale of the module's input.
    input_scale: TensorInfo | None = None
    #: Whether the last two divide values, or multiply them.
    divides: bool = False
    #: Whether its unquantized form has the last two axes swapped.
    transposed: bool = False
    #: Tensors that say nothing new about the values, such as a copy of the shape.
    extras: tuple[TensorInfo, ...] = ()

    @classmethod
    def dense(cls, tensor: TensorInfo, *, transposed: bool = False) -> Weight:
        shape = _swapped(tensor.shape) if transposed else tensor.shape
        return cls(tensor.name, shape, tensor, transposed=transposed)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def dense_shape(self) -> tuple[int, ...]:
        return _swapped(self.shape) if self.transposed else self.shape

    @property
    def storage(self) -> str:
        """The name of its format or dtype."""
        return self.format.name if self.format else self.data.dtype.name

    @property
    def has_values(self) -> bool:
        """Whether the kernels can read it."""
        return self.format is not None or self.data.dtype in FLOAT_TYPES

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def tensors(self) -> list[TensorInfo]:
        parts = (self.data, self.scale, self.global_scale, self.input_scale, *self.extras)
        return [part for part in parts if part]

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    def flat(self) -> Weight:
        """An unquantized tensor of any rank, as one row."""
        return replace(self, shape=(1, self.count), transposed=False)

    def placed(self, places: Mapping[str, TensorInfo]) -> Weight:
        return replace(
            self,
            data=places[self.data.name],
            scale=self.scale and places[self.scale.name],
            global_scale=self.global_scale and places[self.global_scale.name],
            input_scale=self.input_scale and places[self.input_scale.name],
        )


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])

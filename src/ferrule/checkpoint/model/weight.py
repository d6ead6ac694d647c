"""One weight of a model, and the tensors that store it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.core.dtypes import DType
from ferrule.quant.formats import BFLOAT16, E2M1, E4M3, FLOAT_TYPES, Format


class Slice(NamedTuple):
    """Where one expert's matrix lies in a stack: in which matrix, and from which row."""

    stack: Weight
    matrix: int
    top: int

    @property
    def is_first(self) -> bool:
        return self.matrix == self.top == 0


class Packing(NamedTuple):
    """How a source's codes and scales differ from compact rowwise storage."""

    high_nibble_first: bool = False
    #: Whether the scales are padded, and lie in cuBLAS's tiles of 128 by 4.
    swizzled: bool = False
    #: Whether the bytes of the codes, and the grid of scales, have their last two axes swapped.
    transposed: bool = False
    #: Whether the global scale is stored as the maximum that it is derived from.
    holds_amax: bool = False


COMPACT = Packing()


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
    #: Whether the global scale divides values, or multiplies them.
    divides: bool = False
    #: Whether its unquantized form has the last two axes swapped.
    transposed: bool = False
    #: Tensors that say nothing new about the values, such as a copy of the shape.
    extras: tuple[TensorInfo, ...] = ()
    #: Set where its tensors are those of a larger stack.
    within: Slice | None = None
    packing: Packing = COMPACT

    @classmethod
    def dense(cls, tensor: TensorInfo, *, transposed: bool = False) -> Weight:
        shape = _swapped(tensor.shape) if transposed else tensor.shape
        return cls(tensor.name, shape, tensor, transposed=transposed)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def names(self) -> tuple[str, ...]:
        """What a user may call it: a slice also goes by the names of its stack."""
        return (self.name, self.module, *(self.within.stack.names if self.within else ()))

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
    def input_divides(self) -> bool:
        """The input's scale goes the way of the global scale, and without one it multiplies."""
        return self.divides and self.format is not None and self.format.has_tensor_scale

    @property
    def largest_input_code(self) -> float:
        """What the input's scale takes its amax to: 448, or 2688 with NVFP4's block scales."""
        assert self.format is not None
        return E4M3.max * (E2M1.max if self.format.has_tensor_scale else 1)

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
        if self.within and not self.within.is_first:
            return []  # The first slice lists those of the stack.
        parts = (self.data, self.scale, self.global_scale, self.input_scale, *self.extras)
        return [part for part in parts if part]

    @property
    def size(self) -> int:
        if self.within:
            return self.within.stack.size * self.count // self.within.stack.count
        return sum(tensor.size for tensor in self.tensors)

    def expanded(self, element: DType | None) -> Weight:
        """How it is stored unquantized and alone. Quantized values become `element` or bfloat16."""
        if self.format is None and self.within is None:
            return self
        dtype = (element or BFLOAT16) if self.format else self.data.dtype
        stored = TensorInfo(self.name, dtype, self.dense_shape)
        return Weight.dense(stored, transposed=self.transposed)

    def flat(self) -> Weight:
        """An unquantized tensor of any rank, as one row."""
        return replace(self, shape=(1, self.count), transposed=False)

    def placed(self, places: Mapping[str, TensorInfo]) -> Weight:
        return replace(
            self,
            data=places[self.data.name],
            within=self.within and self.within._replace(stack=self.within.stack.placed(places)),
            scale=self.scale and places[self.scale.name],
            global_scale=self.global_scale and places[self.global_scale.name],
            input_scale=self.input_scale and places[self.input_scale.name],
        )


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])

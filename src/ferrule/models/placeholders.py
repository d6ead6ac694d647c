"""Tensors that stand in for quantized weights while transformers renames and regroups them.

transformers knows how each family's files map to its parameters, and says it with `stack`, `cat`,
`chunk` and `transpose`. A placeholder follows those, and remembers which matrices it is made of.
Any other operation gets the values, so that the result is right even where it is not packed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from ferrule.nn.readonly import ReadOnly

T = TypeVar("T")
aten = torch.ops.aten


@dataclass(eq=False)
class Original(Generic[T]):
    """A quantized matrix, or a stack of them."""

    name: str
    shape: tuple[int, ...]
    #: What its owner knows it by.
    key: T
    #: The values of one matrix, as float32.
    values: Callable[[int], torch.Tensor]
    was_expanded: bool = False


class Piece(NamedTuple):
    original: Original[Any]
    matrix: int

    @property
    def rows(self) -> int:
        return self.original.shape[-2]


@dataclass(frozen=True)
class Assembly:
    #: For each matrix, the pieces whose rows follow each other in it.
    matrices: tuple[tuple[Piece, ...], ...]
    is_stack: bool
    transposed: bool = False

    @classmethod
    def of(cls, *originals: Original[Any], transposed: bool = False) -> Assembly:
        stack = originals[0].shape[:-2]
        matrices = [tuple(Piece(o, n) for o in originals) for n in range(stack[0] if stack else 1)]
        return cls(tuple(matrices), bool(stack), transposed)

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.matrices[0]
        sizes = sum(piece.rows for piece in first), first[0].original.shape[-1]
        stack = (len(self.matrices),) if self.is_stack else ()
        return (*stack, *(sizes[::-1] if self.transposed else sizes))

    @property
    def originals(self) -> list[Original[Any]]:
        return [*dict.fromkeys(piece.original for matrix in self.matrices for piece in matrix)]

    @property
    def rows_axis(self) -> int:
        return self.is_stack + self.transposed

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        result = torch.empty(self.shape, dtype=dtype, device="cpu")
        matrices = result if self.is_stack else result[None]
        for matrix, pieces in zip(matrices, self.matrices, strict=True):
            bands = (matrix.mT if self.transposed else matrix).split([p.rows for p in pieces])
            for band, piece in zip(bands, pieces, strict=True):
                band.copy_(piece.original.values(piece.matrix))
                piece.original.was_expanded = True
        return result


class Placeholder(ReadOnly):
    @staticmethod
    def __new__(cls, assembly: Assembly, dtype: torch.dtype) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, assembly.shape, dtype=dtype, device="cpu")

    def __init__(self, assembly: Assembly, dtype: torch.dtype) -> None:
        like = torch.empty(assembly.shape, dtype=dtype, device="meta")
        super().__init__(like, self.device, lambda: assembly.values(dtype))
        self.assembly = assembly

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        return self

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = args[0] if isinstance(args[0], (list, tuple)) else args[:1]
        if op in _RULES and all(isinstance(operand, Placeholder) for operand in operands):
            found = _RULES[op]([operand.assembly for operand in operands], *args[1:])
            dtype = kwargs.get("dtype") or operands[0].dtype
            if isinstance(found, Assembly):
                return cls(found, dtype)
            if found is not None:
                return [cls(assembly, dtype) for assembly in found]
        if op.is_view:
            return op(args[0].read(), *args[1:], **kwargs)
        return super().__torch_dispatch__(op, types, args, kwargs)


def _same(operands: list[Assembly]) -> Assembly:
    return operands[0]


def _transpose(operands: list[Assembly], first: int = 0, second: int = 1) -> Assembly | None:
    (a,), rank = operands, len(operands[0].shape)
    if {first % rank, second % rank} != {rank - 2, rank - 1}:
        return None
    return replace(a, transposed=not a.transposed)


def _stack(operands: list[Assembly], axis: int = 0) -> Assembly | None:
    a = operands[0]
    if axis or a.is_stack or len({(b.shape, b.transposed) for b in operands}) > 1:
        return None
    return Assembly(tuple(b.matrices[0] for b in operands), True, a.transposed)


def _cat(operands: list[Assembly], axis: int = 0) -> Assembly | None:
    a = operands[0]
    axis %= len(a.shape)
    if len({(b.shape[:axis], b.shape[axis + 1 :], b.transposed) for b in operands}) > 1:
        return None
    if axis == a.rows_axis:
        rows = zip(*(b.matrices for b in operands), strict=True)
        return replace(a, matrices=tuple(sum(pieces, ()) for pieces in rows))
    if a.is_stack and axis == 0:
        return replace(a, matrices=tuple(matrix for b in operands for matrix in b.matrices))
    return None


def _split(operands: list[Assembly], size: int, axis: int = 0) -> list[Assembly] | None:
    (a,) = operands
    axis %= len(a.shape)
    if a.is_stack and axis == 0:
        starts = range(0, len(a.matrices), size)
        return [replace(a, matrices=a.matrices[n : n + size]) for n in starts]
    if axis == a.rows_axis and all(p.rows == size for pieces in a.matrices for p in pieces):
        columns = zip(*a.matrices, strict=True)
        return [replace(a, matrices=tuple((p,) for p in column)) for column in columns]
    return None


def _squeeze(operands: list[Assembly], axis: int = 0) -> Assembly | None:
    (a,) = operands
    fits = a.is_stack and len(a.matrices) == 1 and axis == 0 and 1 not in a.shape[1:]
    return replace(a, is_stack=False) if fits else None


_RULES: dict[Any, Callable[..., Assembly | list[Assembly] | None]] = {
    aten.alias.default: _same,
    aten.detach.default: _same,
    aten.clone.default: _same,
    aten._to_copy.default: _same,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.stack.default: _stack,
    aten.cat.default: _cat,
    aten.split.Tensor: _split,
    aten.squeeze.dim: _squeeze,
    aten.squeeze.default: _squeeze,
}

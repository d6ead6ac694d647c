"""A kernel's declaration, as data. `parser.parse` makes one from its text."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, TypeAlias

from ferrule.core.dtypes import DType

MAX_RANK: Final = 8
MAX_LENGTH: Final = 4096
MAX_NESTING: Final = 16
#: For arguments and outputs together, and for each of: dims, type variables, axis groups.
MAX_NAMES: Final = 32
BATCH: Final = "..."
SCALAR_KINDS: Final = ("int", "float", "bool", "str", "dtype")


class Expression(NamedTuple):
    """A computed dim. `operator` is one of + - * / cdiv align."""

    operator: str
    left: Dim
    right: Dim

    def __str__(self) -> str:
        if self.operator.isalpha():
            return f"{self.operator}({self.left}, {self.right})"
        left = f"({self.left})" if _binding(self.left) < _binding(self) else self.left
        right = f"({self.right})" if _binding(self.right) <= _binding(self) else self.right
        return f"{left} {self.operator} {right}"


Dim: TypeAlias = int | str | Expression


def _binding(dim: Dim) -> int:
    tightness = {"+": 1, "-": 1, "*": 2, "/": 2}
    return tightness.get(dim.operator, 3) if isinstance(dim, Expression) else 3


def names_in(dim: Dim) -> tuple[str, ...]:
    """The names that `dim` reads, left to right."""
    if isinstance(dim, Expression):
        return names_in(dim.left) + names_in(dim.right)
    return (dim,) if isinstance(dim, str) else ()


@dataclass(frozen=True)
class Array:
    """An array argument or output."""

    name: str
    #: A concrete type, or the name of a type variable.
    dtype: DType | str
    #: The axes outside the group.
    dims: tuple[Dim, ...]
    #: "..." or the name after "*", standing for any number of axes before `dims[group_at]`.
    group: str | None = None
    group_at: int = 0
    mut: bool = False
    strided: bool = False
    optional: bool = False
    scratch: bool = False

    def axes(self) -> str:
        """The text between the brackets, with them."""
        parts = [str(dim) for dim in self.dims]
        if self.group is not None:
            parts.insert(self.group_at, BATCH if self.group == BATCH else f"*{self.group}")
        return f"[{', '.join(parts)}]"

    def __str__(self) -> str:
        marks = "".join(f"{mark} " for mark in ("mut", "strided", "scratch") if getattr(self, mark))
        return f"{marks}{self.name}: {self.dtype}{self.axes()}{'?' if self.optional else ''}"


@dataclass(frozen=True)
class Scalar:
    """A scalar argument. It is required when `default` is None."""

    name: str
    kind: str
    default: Any = None

    def __str__(self) -> str:
        if self.default is None:
            return f"{self.name}: {self.kind}"
        quote = ("'" if '"' in self.default else '"') if self.kind == "str" else ""
        return f"{self.name}: {self.kind} = {quote}{self.default}{quote}"


@dataclass(frozen=True)
class Signature:
    """A parsed declaration. `str()` gives text that parses to an equal one."""

    #: With its namespace: "demo::rms_norm".
    name: str
    inputs: tuple[Array | Scalar, ...]
    outputs: tuple[Array, ...]
    #: Every type variable with the types that it allows; none listed means any.
    type_variables: tuple[tuple[str, tuple[DType, ...]], ...] = ()
    #: Where the arrays, and the `mut` ones, stand among the arguments. Every call reads these.
    array_positions: tuple[int, ...] = field(init=False, repr=False)
    mut_positions: tuple[int, ...] = field(init=False, repr=False)
    starts_with_array: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        arrays = {i: p for i, p in enumerate(self.inputs) if isinstance(p, Array)}
        vars(self).update(
            array_positions=tuple(arrays),
            mut_positions=tuple(i for i, array in arrays.items() if array.mut),
            starts_with_array=0 in arrays,
        )

    @property
    def short_name(self) -> str:
        return self.name.rpartition("::")[2]

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The array arguments."""
        return tuple(p for p in self.inputs if isinstance(p, Array))

    @property
    def mutated(self) -> tuple[Array, ...]:
        return tuple(p for p in self.arrays if p.mut)

    @property
    def returned(self) -> tuple[Array, ...]:
        """The outputs that the caller gets, after the `mut` arguments."""
        return tuple(p for p in self.outputs if not p.scratch)

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(str, part)) for part in (self.inputs, self.outputs))
        where = ", ".join(
            f"{name} in {{{', '.join(map(str, allowed))}}}"
            for name, allowed in self.type_variables
            if allowed
        )
        return f"{self.name}({inputs}) -> ({outputs}){f' where {where}' if where else ''}"

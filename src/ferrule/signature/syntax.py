"""A kernel's declaration, as data. `parser.parse` makes one from its text."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from ferrule.core.dtypes import DType
from ferrule.signature.expressions import Constraint, Dim, Expression, names_in, solve

MAX_RANK: Final = 8
MAX_LENGTH: Final = 4096
MAX_NESTING: Final = 16
#: For arguments and outputs together, and for each of: dims, type variables, axis groups.
MAX_NAMES: Final = 32
BATCH: Final = "..."
#: The last is a tuple of ints, which a signature spells `int[2]` or `int[]`.
SCALAR_KINDS: Final = ("int", "float", "bool", "str", "dtype", "tuple")
_MARKS: Final = ("mut", "strided", "scratch", "aux")


@dataclass(frozen=True)
class Array:
    """An array argument or output, or a list of them."""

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
    aux: bool = False
    is_list: bool = False
    #: The argument that an optional output needs to be true, or not None.
    condition: str | None = None

    @property
    def names(self) -> list[str]:
        """Those of its dims, its group and its type variable."""
        own = [name for name in (self.group, self.dtype) if isinstance(name, str)]
        return [*(name for dim in self.dims for name in names_in(dim)), *own]

    @property
    def is_plain(self) -> bool:
        """Whether it is always one array."""
        return not (self.optional or self.is_list)

    @property
    def length_name(self) -> str:
        return f"len({self.name})"

    def axes(self) -> str:
        """The text between the brackets, with them."""
        parts = [str(dim) for dim in self.dims]
        if self.group is not None:
            parts.insert(self.group_at, BATCH if self.group == BATCH else f"*{self.group}")
        return f"[{', '.join(parts)}]"

    @property
    def annotation(self) -> str:
        text = f"{self.dtype}{self.axes()}"
        return (f"list[{text}]" if self.is_list else text) + "?" * self.optional

    def __str__(self) -> str:
        marks = "".join(f"{mark} " for mark in _MARKS if getattr(self, mark))
        condition = f" if {self.condition}" if self.condition else ""
        return f"{marks}{self.name}: {self.annotation}{condition}"


@dataclass(frozen=True)
class Scalar:
    """A scalar argument. It is required when `default` is None, unless it is optional."""

    name: str
    kind: str
    default: Any = None
    optional: bool = False
    #: Of a tuple. None allows any.
    length: int | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it is always one value."""
        return not self.optional and self.kind != "tuple"

    @property
    def dim_names(self) -> list[str]:
        """What an expression may call its integers."""
        if self.kind == "int":
            return [self.name]
        return [f"{self.name}[{index}]" for index in range(self.length or 0)]

    @property
    def annotation(self) -> str:
        kind = f"int[{self.length or ''}]" if self.kind == "tuple" else self.kind
        return kind + "?" * self.optional

    def __str__(self) -> str:
        text = f"{self.name}: {self.annotation}"
        if self.default is None:
            return f"{text} = None" if self.optional else text
        quote = ("'" if '"' in self.default else '"') if self.kind == "str" else ""
        return f"{text} = {quote}{self.default}{quote}"


class Solution(NamedTuple):
    """A way to find the dim `name` from the size of an argument's axis, such as `b + 1`."""

    position: int
    #: Which of that argument's dims.
    dim: int
    name: str
    value: Dim


@dataclass(frozen=True)
class Signature:
    """A parsed declaration. `str()` gives text that parses to an equal one."""

    #: With its namespace: "demo::rms_norm".
    name: str
    inputs: tuple[Array | Scalar, ...]
    outputs: tuple[Array, ...]
    #: Every type variable with the types that it allows; none listed means any.
    type_variables: tuple[tuple[str, tuple[DType, ...]], ...] = ()
    constraints: tuple[Constraint, ...] = ()

    # Calls read these, so they are worked out once.

    #: The array arguments, and the `mut` ones, with where they stand.
    arrays: tuple[Array, ...] = field(init=False, repr=False)
    array_positions: tuple[int, ...] = field(init=False, repr=False)
    mutated: tuple[Array, ...] = field(init=False, repr=False)
    mut_positions: tuple[int, ...] = field(init=False, repr=False)
    #: The outputs that the caller gets, and those after the `mut` arguments.
    returned: tuple[Array, ...] = field(init=False, repr=False)
    results: tuple[Array, ...] = field(init=False, repr=False)
    starts_with_array: bool = field(init=False, repr=False)
    has_aux: bool = field(init=False, repr=False)
    #: Whether it has no list and no optional result.
    is_flat: bool = field(init=False, repr=False)
    #: The dims and groups that only lists have. Each item fixes them anew.
    item_names: frozenset[str] = field(init=False, repr=False)
    solutions: tuple[Solution, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        arrays = {i: p for i, p in enumerate(self.inputs) if isinstance(p, Array)}
        mutated = {i: array for i, array in arrays.items() if array.mut}
        returned = tuple(output for output in self.outputs if not output.scratch)
        results, every = (*mutated.values(), *returned), (*arrays.values(), *self.outputs)
        given = {n for p in self.inputs if isinstance(p, Scalar) for n in p.dim_names}
        shared = {n for a in every for n in ([a.length_name] if a.is_list else a.names)}
        shared |= given | dict(self.type_variables).keys()
        vars(self).update(
            arrays=tuple(arrays.values()),
            array_positions=tuple(arrays),
            mutated=tuple(mutated.values()),
            mut_positions=tuple(mutated),
            returned=returned,
            results=results,
            starts_with_array=0 in arrays and not arrays[0].is_list,
            has_aux=any(output.aux for output in returned),
            is_flat=not any(a.is_list for a in every) and not any(a.optional for a in results),
            item_names=frozenset(n for a in every for n in a.names if n not in shared),
            solutions=self._solutions(arrays),
        )

    def _solutions(self, arrays: dict[int, Array]) -> tuple[Solution, ...]:
        stated = {
            name
            for p in self.inputs
            if not p.optional
            for name in (p.dim_names if isinstance(p, Scalar) else p.dims)
        }
        return tuple(
            Solution(position, index, name, value)
            for position, array in arrays.items()
            for index, dim in enumerate(array.dims)
            if isinstance(dim, Expression)
            for name in names_in(dim)
            if name not in stated and (value := solve(dim, name)) is not None
        )

    @property
    def short_name(self) -> str:
        return self.name.rpartition("::")[2]

    def position(self, name: str) -> int:
        """Where an argument stands."""
        return [parameter.name for parameter in self.inputs].index(name)

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(str, part)) for part in (self.inputs, self.outputs))
        types = (
            f"{name} in {{{', '.join(map(str, allowed))}}}"
            for name, allowed in self.type_variables
            if allowed
        )
        where = ", ".join([*types, *map(str, self.constraints)])
        return f"{self.name}({inputs}) -> ({outputs}){f' where {where}' if where else ''}"

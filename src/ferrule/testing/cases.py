"""Makes calls that fit a signature: types, sizes, scalars, layouts and values."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from ferrule.core.dtypes import UINT8, DType, dtype, lanes
from ferrule.core.errors import ShapeError, SignatureError
from ferrule.signature.binding import ArraySpec, bind
from ferrule.signature.lowering import dim_names
from ferrule.signature.syntax import MAX_RANK, Array, Dim, Expression, Scalar, Signature
from ferrule.testing.arrays import STRIDED_LAYOUTS, Values, random_values, repeat_first

_ANY_TYPE: Final = ("float32", "float64", "int32")
_MAX_COMBINATIONS: Final = 12
_MAX_ELEMENTS: Final = 2**20
_ATTEMPTS: Final = 1000


class _Sizes(NamedTuple):
    """What to aim for: the axes of a group, and the sizes that named dims take in turn."""

    group: tuple[int, ...]
    dims: tuple[int, ...]


# Unequal sizes show swapped axes; then the smallest, whole tiles, and tiles with a remainder.
_PLAIN: Final = _Sizes((2, 3), (5, 7, 4, 6))
_OTHERS: Final = (_Sizes((), (1,)), _Sizes((4,), (64, 32, 16)), _Sizes((131,), (67, 130, 33)))


@dataclasses.dataclass(frozen=True)
class Case:
    """One call. Its arrays are contiguous, with an array element for each logical one."""

    signature: Signature
    #: One for each argument: an array, None or a scalar.
    values: tuple[Any, ...]
    #: For each array argument and output, by name.
    specs: Mapping[str, ArraySpec]
    #: The value of each dim, axis group, type variable and scalar.
    named: Mapping[str, Any]
    #: How its arrays are to lie in memory, where the signature allows that.
    layout: str = "contiguous"

    @property
    def results(self) -> tuple[Array, ...]:
        """What a call returns."""
        return (*self.signature.mutated, *self.signature.returned)

    @property
    def empty(self) -> bool:
        return any(0 in spec.shape for spec in self.specs.values())

    def arrays(self) -> Iterator[tuple[int, Array, Values]]:
        """The arrays that are present, each after its position and its declaration."""
        for index, (parameter, value) in enumerate(
            zip(self.signature.inputs, self.values, strict=True)
        ):
            if isinstance(parameter, Array) and value is not None:
                yield index, parameter, value

    def has(self, parameter: Array) -> bool:
        """False for an optional array that is None."""
        inputs = self.signature.inputs
        return not parameter.optional or self.values[inputs.index(parameter)] is not None

    def layout_of(self, parameter: Array) -> str:
        written = parameter.mut or parameter in self.signature.outputs
        allowed = self.layout == "unaligned" or (parameter.strided and self.layout != "broadcast")
        return self.layout if allowed or not written else "contiguous"

    def with_arrays(self, arrays: Mapping[int, Values]) -> Case:
        values = tuple(arrays.get(index, value) for index, value in enumerate(self.values))
        return dataclasses.replace(self, values=values)

    def __str__(self) -> str:
        shown = [
            f"{p.name}: {value.dtype}{list(value.shape)}"
            if isinstance(value, np.ndarray)
            else f"{p.name}={value}"
            for p, value in zip(self.signature.inputs, self.values, strict=True)
        ]
        return ", ".join(shown) + ("" if self.layout == "contiguous" else f" ({self.layout})")


def _with_last_axis(axes: tuple[int, ...], unit: int) -> tuple[int, ...]:
    return axes if unit == 1 else (*axes[:-1], math.prod(axes[-1:]) * unit)


class Generator:
    """Cases for a signature. `choices` replaces what it would pick for some names."""

    def __init__(self, signature: Signature, choices: Mapping[str, Any], seed: int) -> None:
        self.skipped: list[str] = []
        self._signature = signature
        self._rng = np.random.default_rng(seed)
        self._arrays = (*signature.arrays, *signature.outputs)
        self._dims = dim_names(signature)
        self._groups = list(dict.fromkeys(a.group for a in self._arrays if a.group))
        self._variables = dict(signature.type_variables)
        known = dict.fromkeys(
            [*(p.name for p in signature.inputs), *self._dims, *self._groups, *self._variables]
        )
        self._makers = {a.name: choices[a.name] for a in signature.arrays if a.name in choices}
        self._choices = {
            name: list(given) if isinstance(given, list | range) else [given]
            for name, given in choices.items()
            if name not in self._makers
        }
        for name, given in choices.items():
            if name not in known:
                self._refuse(f"values= takes {', '.join(known)}, but got {name!r}")
            if name in self._makers and not callable(given):
                self._refuse(f"values[{name!r}] is expected to be a function (rng, shape, sizes)")
            if self._choices.get(name) == []:
                self._refuse(f"values[{name!r}] is empty")
        self._given = list(self._choices)
        for scalar in signature.inputs:
            if isinstance(scalar, Scalar) and (usual := self._usual(scalar)):
                self._choices.setdefault(scalar.name, usual)

    def _refuse(self, problem: str) -> None:
        raise SignatureError(f"{self._signature.short_name}: {problem}")

    def _no_fit(self, condition: str) -> ShapeError:
        return ShapeError(
            f"{self._signature.short_name}: found no sizes that fit {self._signature}{condition}; "
            "give some with values={'n': [...]}"
        )

    def _usual(self, scalar: Scalar) -> list[Any]:
        """A float also gets a value far from its default, which shows a kernel that ignores it."""
        default = [] if scalar.default is None else [scalar.default]
        if scalar.name in self._variables:
            return []
        if scalar.kind == "float":
            return [0.25, *(default or [0.75])]
        if scalar.kind == "bool":
            return [True, False]
        if default or scalar.name in self._dims:
            return default
        if scalar.kind == "str" and scalar.name not in self._choices:
            self._refuse(f"say what {scalar.name} may be, with values={{{scalar.name!r}: [...]}}")
        return [2, 1, 3] if scalar.kind == "int" else ["float32"]

    def type_combinations(self, served: Mapping[str, Sequence[DType]]) -> list[dict[str, DType]]:
        """`served` are the types that implementations name, for variables that allow any."""
        lists = [
            [dtype(t) for t in self._choices.get(n) or allowed or served.get(n) or _ANY_TYPE]
            for n, allowed in self._variables.items()
        ]
        rows = list(itertools.product(*lists))
        if len(rows) > _MAX_COMBINATIONS:  # Then each type of each variable occurs at least once.
            count = max(map(len, lists))
            rows = [tuple(types[i % len(types)] for types in lists) for i in range(count)]
        return [dict(zip(self._variables, row, strict=True)) for row in rows]

    def cases(self, types: Mapping[str, DType]) -> list[Case]:
        """The first is small and ordinary, and serves the checks that cost the most."""
        first = self._case(types, _PLAIN, 0)
        if first is None:
            raise self._no_fit("")
        choices = (len(c) for name, c in self._choices.items() if name not in self._variables)
        turns = range(1, max([len(_OTHERS) + 1, *choices]))
        found = [first, *(self._case(types, _OTHERS[(t - 1) % len(_OTHERS)], t) for t in turns)]
        for name in self._given:
            for choice in self._choices[name] if name not in types else ():
                if not any(case and case.named[name] == choice for case in found):
                    raise self._no_fit(f" with {name} = {choice}")
        for layout in (*STRIDED_LAYOUTS, "unaligned"):
            found.append(self._case(types, _PLAIN, 0, layout=layout))
        for name in (*self._groups, *self._dims):
            if name not in self._choices:
                try:
                    found.append(self._case(types, _PLAIN, 0, empty=name))
                except (ValueError, ZeroDivisionError):  # Such as for indices into nothing.
                    self.skipped.append(f"values= makes no arrays for an empty {name}")
        for index, parameter, _ in first.arrays():
            if parameter.optional:
                values = (*first.values[:index], None, *first.values[index + 1 :])
                found.append(dataclasses.replace(first, values=values))
        unique: dict[str, Case] = {}
        for case in filter(None, found):
            unique.setdefault(str(case), case)
        return list(unique.values())

    def refilled(self, case: Case) -> Case:
        """The same call with other values in its arrays."""
        arrays = {i: self._fill(p, case.specs, case.named) for i, p, _ in case.arrays()}
        return case.with_arrays(arrays)

    def _case(
        self,
        types: Mapping[str, DType],
        aim: _Sizes,
        turn: int,
        *,
        layout: str = "contiguous",
        empty: str | None = None,
    ) -> Case | None:
        fixed = {name: c[turn % len(c)] for name, c in self._choices.items()}
        fixed |= types
        if empty is not None:
            fixed[empty] = (0, 2)[: self._room(empty)] if empty in self._groups else 0
        solved = self._solve(fixed, aim)
        if solved is None:
            return None
        named, specs = solved
        values = []
        for parameter in self._signature.inputs:
            if isinstance(parameter, Array):
                array = self._fill(parameter, specs, named)
                values.append(repeat_first(array) if layout == "broadcast" else array)
            else:
                value = named[parameter.name]
                values.append(dtype(value).to("numpy") if parameter.kind == "dtype" else value)
        return Case(self._signature, tuple(values), specs, named, layout)

    def _fill(
        self, parameter: Array, specs: Mapping[str, ArraySpec], named: Mapping[str, Any]
    ) -> Values:
        element, shape, _ = specs[parameter.name]
        if parameter.name not in self._makers:
            return random_values(self._rng, shape, element)
        made = np.asarray(self._makers[parameter.name](self._rng, shape, named))
        if made.shape != shape:
            self._refuse(f"values[{parameter.name!r}] made the shape {made.shape}, not {shape}")
        return made.astype(element.to("numpy"), order="C")

    def _solve(
        self, fixed: Mapping[str, Any], aim: _Sizes
    ) -> tuple[dict[str, Any], dict[str, ArraySpec]] | None:
        """Starts from `aim`, and goes on at random while a size does not divide or is negative."""
        units = self._units(fixed)
        aims = zip(self._dims, itertools.cycle(aim.dims))
        wanted = {name: size for name, size in aims if name not in fixed}
        # A group that ends a packed array holds its last axis.
        groups = {
            name: _with_last_axis(aim.group[: self._room(name)], units[name])
            for name in self._groups
        }
        fitting = None
        for attempt in range(_ATTEMPTS):
            named: dict[str, Any] = dict(groups)
            named |= {name: -(-size // units[name]) * units[name] for name, size in wanted.items()}
            named |= fixed
            try:
                fitting = named, self._specs(named)
            except ShapeError:
                # Small sizes come up most often, as they divide the most.
                limit = max(aim.dims) + 8 + attempt // 4
                wanted = {name: int(limit ** self._rng.random()) for name in wanted}
                if attempt == _ATTEMPTS // 4:
                    units = dict.fromkeys(units, 1)
                continue
            largest = max((math.prod(spec.shape) for spec in fitting[1].values()), default=0)
            if largest <= _MAX_ELEMENTS or max(wanted.values(), default=1) == 1:
                break
            wanted = {name: -(-size // 2) for name, size in wanted.items()}
        return fitting

    def _room(self, group: str) -> int:
        """How many axes a group can have."""
        return MAX_RANK - max(len(array.dims) for array in self._arrays if array.group == group)

    def _units(self, fixed: Mapping[str, Any]) -> dict[str, int]:
        """What each dim is likely to need as a factor."""
        units = dict.fromkeys((*self._dims, *self._groups), 1)

        def require(dim: Dim, factor: int) -> None:
            if isinstance(dim, str):
                units[dim] = math.lcm(units[dim], factor)
            elif isinstance(dim, Expression):
                divisor = fixed.get(dim.right, 1) if isinstance(dim.right, str) else dim.right
                if dim.operator == "/" and isinstance(divisor, int) and divisor > 0:
                    factor *= divisor
                require(dim.left, factor)
                require(dim.right, factor if dim.operator in "+-" else 1)

        for array in self._arrays:
            element = fixed[array.dtype] if isinstance(array.dtype, str) else array.dtype
            axes = list(array.dims)
            if array.group:
                axes.insert(array.group_at, array.group)
            for axis, dim in enumerate(axes, 1):
                require(dim, lanes(element) if axis == len(axes) else 1)
        return units

    def _specs(self, named: Mapping[str, Any]) -> dict[str, ArraySpec]:
        """Lets the binder derive every array, as outputs of a call that states all the sizes."""
        inputs: tuple[Array | Scalar, ...] = (
            *(Scalar(name, "int") for name in self._dims),
            *(Scalar(name, "dtype") for name in self._variables),
            *(Array(name, UINT8, (), name) for name in self._groups),
        )
        values = [
            ArraySpec(UINT8, tuple(named[p.name])) if isinstance(p, Array) else named[p.name]
            for p in inputs
        ]
        stated = dataclasses.replace(self._signature, inputs=inputs, outputs=self._arrays)
        specs = bind(stated, values).outputs
        return {array.name: spec for array, spec in zip(self._arrays, specs, strict=True)}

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
from ferrule.signature.expressions import Dim, Expression
from ferrule.signature.lowering import dim_names
from ferrule.signature.syntax import MAX_RANK, Array, Scalar
from ferrule.testing.arrays import STRIDED_LAYOUTS, Values, random_values, repeat_first
from ferrule.testing.cases import Case
from ferrule.testing.expansion import Expansion, item_of, origin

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


def options(given: Any) -> list[Any]:
    """The choices that an entry of `values=` stands for."""
    return list(given) if isinstance(given, list | range) else [given]


def _with_last_axis(axes: tuple[int, ...], unit: int) -> tuple[int, ...]:
    return axes if unit == 1 else (*axes[:-1], math.prod(axes[-1:]) * unit)


class Generator:
    """Cases for a signature. `choices` replaces what it would pick for some names."""

    def __init__(self, expansion: Expansion, choices: Mapping[str, Any], seed: int) -> None:
        self.skipped: list[str] = []
        self._expansion, self._signature = expansion, expansion.signature
        self._rng = np.random.default_rng(seed)
        signature, declared = self._signature, expansion.declared
        self._arrays = (*signature.arrays, *signature.outputs)
        self._dims = dim_names(signature)
        self._groups = list(dict.fromkeys(a.group for a in self._arrays if a.group))
        self._variables = dict(signature.type_variables)
        self._scalars = [p for p in signature.inputs if isinstance(p, Scalar)]
        known = [p.name for p in declared.inputs] + dim_names(declared)
        known += [n for a in declared.arrays for n in (*a.names, *[a.length_name] * a.is_list)]
        for name, given in choices.items():
            if name not in [*known, *self._variables]:
                self._refuse(f"values= takes {', '.join(dict.fromkeys(known))}, but got {name!r}")
            if any(a.name == name for a in declared.arrays) and not callable(given):
                self._refuse(f"values[{name!r}] is expected to be a function (rng, shape, sizes)")
            if options(given) == []:
                self._refuse(f"values[{name!r}] is empty")
        self._makers = {a.name: choices.get(origin(a.name)) for a in signature.arrays}
        names = (*(p.name for p in self._scalars), *self._dims, *self._groups, *self._variables)
        self._choices = {n: options(choices[origin(n)]) for n in names if origin(n) in choices}
        self._given = list(self._choices)
        for first, *others in (c.operands for c in signature.constraints if c.is_membership):
            if isinstance(first, str) and all(isinstance(other, int) for other in others):
                self._choices.setdefault(first, [*others])
        for scalar in self._scalars:
            if usual := self._usual(scalar):
                self._choices.setdefault(scalar.name, usual)

    def _refuse(self, problem: str) -> None:
        raise SignatureError(f"{self._signature.short_name}: {problem}")

    def _no_fit(self, condition: str) -> ShapeError:
        return ShapeError(
            f"{self._signature.short_name}: found no sizes that fit {self._expansion.declared}"
            f"{condition}; "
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
        if scalar.kind == "tuple":
            return default or [tuple(2 + i % 2 for i in range(scalar.length or 3))]
        if default or scalar.name in self._dims:
            return default
        if scalar.kind == "str" and scalar.optional:
            return [None]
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
        first = self.ordinary_case(types)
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
            if name not in self._choices and not item_of(name) and "[" not in name:
                try:
                    found.append(self._case(types, _PLAIN, 0, empty=name))
                except (ValueError, ZeroDivisionError):  # Such as for indices into nothing.
                    self.skipped.append(f"values= makes no arrays for an empty {name}")
        for absent in (p.name for p in self._expansion.declared.inputs if p.optional):
            pairs = zip(self._signature.inputs, first.values, strict=True)
            values = tuple(None if origin(p.name) == absent else value for p, value in pairs)
            found.append(
                _with_absent_names(dataclasses.replace(first, values=values, absent=frozenset()))
            )
        unique: dict[str, Case] = {}
        for case in filter(None, found):
            unique.setdefault(str(case), case)
        return list(unique.values())

    def ordinary_case(self, types: Mapping[str, DType]) -> Case | None:
        return self._case(types, _PLAIN, 0)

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
        for scalar in (p for p in self._scalars if p.kind == "tuple" and fixed[p.name]):
            fixed |= dict(zip(scalar.dim_names, fixed[scalar.name], strict=False))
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
                is_type = parameter.kind == "dtype" and value is not None
                values.append(dtype(value).to("numpy") if is_type else value)
        return _with_absent_names(Case(self._expansion, tuple(values), specs, named, layout))

    def _fill(
        self, parameter: Array, specs: Mapping[str, ArraySpec], named: Mapping[str, Any]
    ) -> Values:
        element, shape, _ = specs[parameter.name]
        if (maker := self._makers[parameter.name]) is None:
            return random_values(self._rng, shape, element)
        own = {origin(n): v for n, v in named.items() if item_of(n) == item_of(parameter.name)}
        made = np.asarray(maker(self._rng, shape, {**named, **own}))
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
            name: _with_last_axis(
                tuple(size + item_of(name) for size in aim.group[: self._room(name)]), units[name]
            )
            for name in self._groups
        }
        fitting = None
        for attempt in range(_ATTEMPTS):
            named: dict[str, Any] = dict(groups)
            named |= {name: -(-size // units[name]) * units[name] for name, size in wanted.items()}
            named |= fixed
            for name, divisor in self._multiples():
                step = math.lcm(units[name], named.get(divisor, divisor) or 1)
                named[name] = -(-named[name] // step) * step if name in wanted else named[name]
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

    def _multiples(self) -> Iterator[tuple[str, Any]]:
        """From constraints such as `hq % hk == 0`, which few random sizes would meet."""
        for constraint in self._signature.constraints:
            match constraint:
                case ((Expression("%", str(name), str() | int() as divisor), 0), ("==",)):
                    yield name, divisor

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
        outputs = tuple(
            dataclasses.replace(a, optional=False, condition=None) for a in self._arrays
        )
        stated = dataclasses.replace(self._signature, inputs=inputs, outputs=outputs)
        specs = bind(stated, values).outputs
        return {array.name: spec for array, spec in zip(self._arrays, specs, strict=True)}


def _with_absent_names(case: Case) -> Case | None:
    """`case`, knowing what it leaves out. None if the kernel would refuse it."""
    declared, values = case.expansion.declared, list(case.values)
    for index, parameter, _ in case.arrays():
        values[index] = case.specs[parameter.name]
    for index, p in enumerate(case.signature.inputs):
        if isinstance(p, Scalar) and p.kind == "dtype" and values[index] is not None:
            values[index] = dtype(values[index])
    arguments = case.arguments(values)
    try:
        outputs = bind(declared, arguments).outputs
    except ShapeError:  # Such as where only the items of empty lists would fix a size.
        return None
    pairs = zip((*declared.inputs, *declared.outputs), (*arguments, *outputs), strict=True)
    return dataclasses.replace(case, absent=frozenset(p.name for p, v in pairs if v is None))

"""Fits a call to a signature: checks types and shapes, and derives those of the outputs.

The native call makes the same checks with no messages. This version serves tracers, whose sizes may
be symbolic or unknown (None), and it explains every call that the native one refuses.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeAlias

from ferrule.core.devices import Device
from ferrule.core.dtypes import UINT8, DType, byte_carried, lanes
from ferrule.core.errors import DeviceError, DTypeError, ShapeError, either
from ferrule.signature.expressions import SIZE, Constraint, Dim, evaluate, names_in
from ferrule.signature.syntax import BATCH, MAX_RANK, Array, Scalar, Signature

#: A size is an int, a tracer's symbol, or None where it is unknown.
Shape: TypeAlias = tuple[Any, ...]


class ArraySpec(NamedTuple):
    """An array without its values. `shape` counts logical elements, however they are packed."""

    dtype: DType
    shape: Shape
    #: None while a tracer has not placed the array yet.
    device: Device | None = None


class Binding(NamedTuple):
    """What a call fixed. Shapes count logical elements."""

    types: Mapping[str, DType]
    batch_shape: Shape
    #: For each declared output, scratch included: an ArraySpec, a list of them, or None.
    outputs: tuple[Any, ...]

    def returned(self, signature: Signature) -> list[Any]:
        pairs = zip(signature.outputs, self.outputs, strict=True)
        return [specs for output, specs in pairs if not output.scratch]


def bind(signature: Signature, values: Sequence[Any], out: Sequence[Any] | None = None) -> Binding:
    """Checks one value per argument: an ArraySpec, a list of them, None or a scalar."""
    return _Binder(signature).bind(values, out)


def _differ(left: Any, right: Any) -> bool:
    return left is not None and right is not None and bool(left != right)


class _Binder:
    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.allowed = dict(signature.type_variables)
        self.types: dict[str, DType] = {}
        self.sizes: dict[str, Any] = {}
        self.groups: dict[str, Shape] = {}
        self.fixed_by: dict[str, str] = {}

    def bind(self, values: Sequence[Any], out: Sequence[Any] | None) -> Binding:
        signature = self.signature
        arrays: list[tuple[Array, Any]] = []
        for parameter, value in zip(signature.inputs, values, strict=True):
            if value is not None and isinstance(parameter, Array):
                arrays.append((parameter, value))
            elif value is not None and isinstance(parameter, Scalar):
                self.fix_scalar(parameter, value)
        given = [] if out is None else list(zip(signature.returned, out, strict=True))
        if signature.is_flat:
            outputs = self.bind_arrays(values, arrays, given, None)
        else:
            outputs = self.bind_items(values, arrays, given)
        return Binding(self.types, self.groups.get(BATCH, ()), tuple(outputs))

    def fix_scalar(self, parameter: Scalar, value: Any) -> None:
        if parameter.name in self.allowed:
            self.fix_type(parameter.name, value, f"the argument {parameter.name}")
        numbers = value if parameter.kind == "tuple" else [value]
        for name, number in zip(parameter.dim_names, numbers, strict=False):
            if isinstance(number, int) and not -(2**63) <= number < 2**63:
                self.refuse(f"{name} overflows 64 bits")
            self.sizes[name], self.fixed_by[name] = number, f"the argument {parameter.name}"

    def bind_items(
        self, values: Sequence[Any], arrays: list[tuple[Array, Any]], given: list[tuple[Array, Any]]
    ) -> list[Any]:
        """Binds the call once for each item of its lists. If they are empty, once without them."""
        lists = [(p, specs) for p, specs in arrays + given if p.is_list and specs is not None]
        length = len(lists[0][1]) if lists else 0
        for parameter, specs in lists:
            if len(specs) != length:
                self.refuse(
                    f"length of {parameter.name} is expected to be {length}, but got {len(specs)} "
                    f"(fixed by {lists[0][0].name})"
                )
            self.sizes[parameter.length_name] = length
            self.fixed_by[parameter.length_name] = parameter.name
        passes = []
        for item in range(length) if length else [None]:
            for name in self.signature.item_names:
                for known in (self.sizes, self.groups, self.fixed_by):
                    known.pop(name, None)
            passes.append(self.bind_arrays(values, _at(arrays, item), _at(given, item), item))
        return [
            column[0] if not p.is_list or column[0] is None else [*column[:length]]
            for p, column in zip(self.signature.outputs, zip(*passes, strict=True), strict=True)
        ]

    def bind_arrays(
        self,
        values: Sequence[Any],
        arrays: list[tuple[Array, Any]],
        given: list[tuple[Array, Any]],
        item: int | None,
    ) -> list[Any]:
        present = arrays + [pair for pair in given if pair[1] is not None]
        self.check_devices(present)
        # A uint8 array may only carry a type, so the others fix the variables first.
        for parameter, spec in sorted(arrays, key=lambda pair: pair[1].dtype is UINT8):
            self.match_type(parameter, spec.dtype)
        shapes = [(parameter, self.match_shape(parameter, spec)) for parameter, spec in arrays]
        if self.signature.solutions:
            self.solve(shapes)
        for parameter, shape in shapes:
            self.check_expressions(parameter, shape)
        for constraint in self.signature.constraints:
            self.check_constraint(constraint)
        device = present[0][1].device if present else None
        outputs = [self.output(p, values, item, device) for p in self.signature.outputs]
        for parameter, spec in given:
            names = [output.name for output in self.signature.outputs]
            wanted = outputs[names.index(parameter.name.partition("[")[0])]
            if (spec is None) != (wanted is None):
                problem = "None, but the call makes it" if wanted else "given, but is not made"
                self.refuse(f"in out=, {parameter.name} is {problem}")
            if spec is not None:
                self.match_type(parameter, spec.dtype)
                self.check_expressions(parameter, self.match_shape(parameter, spec))
        return outputs

    def solve(self, shapes: list[tuple[Array, Shape]]) -> None:
        by_name = {p.name.partition("[")[0]: (p, shape) for p, shape in shapes}
        for _ in self.signature.solutions:  # One may need what a later one finds.
            for position, index, name, value in self.signature.solutions:
                found = by_name.get(self.signature.inputs[position].name)
                needed = {*names_in(value)} - {SIZE}
                if found is None or name in self.fixed_by or not needed <= self.fixed_by.keys():
                    continue
                dim, size = self.axes(*found)[index]
                problem = f"{dim} = {size} has no solution for {name}"
                try:
                    solved = evaluate(value, {**self.sizes, SIZE: size})
                except ArithmeticError as error:
                    self.wrong_shape(*found, f"{problem}, as {error}")
                if solved is not None and solved < 0:
                    self.wrong_shape(*found, f"{problem} that is 0 or more")
                self.sizes[name], self.fixed_by[name] = solved, found[0].name

    def check_constraint(self, constraint: Constraint) -> None:
        """One that names a dim of an absent argument does not apply."""
        try:
            if not self.fixed_by.keys() >= {*constraint.names} or constraint.holds(self.sizes):
                return
            problem = "does not hold"
        except ArithmeticError as error:
            problem = f"has no value, as {error}"
        self.refuse(f"the constraint {constraint} {problem}: {self.origins(*constraint.operands)}")

    def output(
        self, parameter: Array, values: Sequence[Any], item: int | None, device: Device | None
    ) -> Any:
        """None if it is left out. A list with no items is marked by True."""
        if parameter.condition:
            condition = values[self.signature.position(parameter.condition)]
            if condition is None or condition is False:
                return None
        if parameter.is_list and item is None:
            return True
        if not self.signature.is_flat:
            if parameter.optional and self.unfixed(parameter.names):
                return None
            self.require_fixed(parameter, parameter.names)
        return ArraySpec(self.element(parameter), self.output_shape(parameter), device)

    def unfixed(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.fixed_by and name not in self.types]

    def require_fixed(self, parameter: Array, names: Iterable[str]) -> None:
        if unfixed := self.unfixed(names):
            problem = f"depends on {unfixed[0]}, which nothing fixes, as the lists are empty"
            self.fail(parameter, problem)

    def refuse(self, problem: str) -> NoReturn:
        raise ShapeError(f"{self.signature.short_name}: {problem}")

    def check_devices(self, arrays: list[tuple[Array, ArraySpec]]) -> None:
        placed = [(p.name, spec.device) for p, spec in arrays if spec.device is not None]
        for name, device in placed[1:]:
            if device != placed[0][1]:
                raise DeviceError(
                    f"{self.signature.short_name}: device of {name} is expected to be "
                    f"{placed[0][1]}, but got {device} (fixed by {placed[0][0]})"
                )

    def element(self, parameter: Array) -> DType:
        return self.types[parameter.dtype] if isinstance(parameter.dtype, str) else parameter.dtype

    def wrong_type(self, name: str, expected: Sequence[DType], actual: DType) -> NoReturn:
        raise DTypeError(
            f"{self.signature.short_name}: dtype of {name} is expected to be {either(expected)}, "
            f"but got {actual}"
        )

    def fix_type(self, variable: str, actual: DType, name: str) -> None:
        if self.allowed[variable] and actual not in self.allowed[variable]:
            self.wrong_type(name, self.allowed[variable], actual)
        self.types[variable] = actual

    def match_type(self, parameter: Array, actual: DType) -> None:
        variable = parameter.dtype
        if isinstance(variable, str) and variable not in self.types:
            allowed = self.allowed[variable]
            carried = [t for t in allowed if byte_carried(t)]
            stands_in = actual is UINT8 and UINT8 not in allowed and len(carried) == 1
            self.fix_type(variable, carried[0] if stands_in else actual, parameter.name)
        expected = self.element(parameter)
        if actual is not expected and not (actual is UINT8 and byte_carried(expected)):
            self.wrong_type(parameter.name, [expected], actual)

    def fail(self, parameter: Array, problem: str) -> NoReturn:
        self.refuse(f"shape of {parameter.name} {problem}")

    def wrong_shape(self, parameter: Array, shape: Shape, reason: str) -> NoReturn:
        self.fail(parameter, f"is expected to be {parameter.axes()}, but got {shape}: {reason}")

    def origins(self, *dims: Dim) -> str:
        names = dict.fromkeys(name for dim in dims for name in names_in(dim))
        return "; ".join(f"{n} = {self.sizes[n]}, fixed by {self.fixed_by[n]}" for n in names)

    def axes(self, parameter: Array, shape: Shape) -> list[tuple[Dim, Any]]:
        """Pairs each dim outside the group with its size."""
        after = parameter.group_at + len(shape) - len(parameter.dims)
        return list(zip(parameter.dims, shape[: parameter.group_at] + shape[after:], strict=True))

    def match_shape(self, parameter: Array, spec: ArraySpec) -> Shape:
        shape, element = tuple(spec.shape), self.element(parameter)
        if spec.dtype is not element and shape and shape[-1] is not None:
            shape = (*shape[:-1], shape[-1] * lanes(element))
        extra = len(shape) - len(parameter.dims)
        if extra < 0 or (extra and parameter.group is None):
            least = "" if parameter.group is None else "at least "
            self.wrong_shape(parameter, shape, f"the rank must be {least}{len(parameter.dims)}")
        self.check_storable(parameter, shape)
        if parameter.group is not None:
            axes = shape[parameter.group_at : parameter.group_at + extra]
            first = self.groups.setdefault(parameter.group, axes)
            origin = self.fixed_by.setdefault(parameter.group, parameter.name)
            if len(first) != len(axes) or any(map(_differ, first, axes)):
                self.wrong_shape(
                    parameter, shape, f"{parameter.group} = {first}, fixed by {origin}"
                )
        for dim, size in self.axes(parameter, shape):
            if isinstance(dim, str) and self.sizes.get(dim) is None:
                self.sizes[dim], self.fixed_by[dim] = size, parameter.name
            elif isinstance(dim, str) and _differ(self.sizes[dim], size):
                self.wrong_shape(parameter, shape, self.origins(dim))
        return shape

    def check_expressions(self, parameter: Array, shape: Shape) -> None:
        if not self.signature.is_flat:
            self.require_fixed(parameter, parameter.names)
        for dim, size in self.axes(parameter, shape):
            expected = self.evaluate(parameter, dim)
            if _differ(expected, size):
                reason = f"{dim} = {expected}; {self.origins(dim)}"
                self.wrong_shape(
                    parameter, shape, reason if names_in(dim) else f"{size} is not {expected}"
                )

    def check_storable(self, parameter: Array, shape: Shape) -> None:
        element = self.element(parameter)
        if len(shape) > MAX_RANK:
            self.fail(parameter, f"is {shape}, but the rank is at most {MAX_RANK}")
        if lanes(element) > 1 and (not shape or _differ((shape[-1] or 0) % lanes(element), 0)):
            self.fail(
                parameter,
                f"is {shape}, but {element} is packed along the last axis, "
                f"which must be a multiple of {lanes(element)}",
            )

    def output_shape(self, parameter: Array) -> Shape:
        sizes = [self.evaluate(parameter, dim) for dim in parameter.dims]
        for dim, size in zip(parameter.dims, sizes, strict=True):
            if isinstance(size, int) and size < 0:
                self.fail(parameter, f"has the negative size {dim} = {size}: {self.origins(dim)}")
        if parameter.group is not None:
            sizes[parameter.group_at : parameter.group_at] = self.groups[parameter.group]
        shape = tuple(sizes)
        self.check_storable(parameter, shape)
        known = math.prod(size for size in shape if isinstance(size, int) and size)
        if known * self.element(parameter).itemsize >= 2**63:
            self.fail(parameter, f"is {shape}, whose size in bytes overflows 64 bits")
        return shape

    def evaluate(self, parameter: Array, dim: Dim) -> Any:
        try:
            return evaluate(dim, self.sizes)
        except ArithmeticError as error:
            self.fail(parameter, f"has the size {dim}, but {error}: {self.origins(dim)}")


def _at(arrays: list[tuple[Array, Any]], item: int | None) -> list[tuple[Array, Any]]:
    """With one item in place of each list, and without the lists if `item` is None."""
    return [
        (replace(p, name=f"{p.name}[{item}]"), value[item]) if p.is_list and value else (p, value)
        for p, value in arrays
        if item is not None or not p.is_list
    ]

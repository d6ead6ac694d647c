"""Fits a call to a signature: checks types and shapes, and derives those of the outputs.

The native call makes the same checks with no messages. This version serves tracers, whose sizes may
be symbolic or unknown (None), and it explains every call that the native one refuses.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from ferrule.core.devices import Device
from ferrule.core.dtypes import UINT8, DType, byte_carried, lanes
from ferrule.core.errors import DeviceError, DTypeError, ShapeError, either
from ferrule.signature.syntax import BATCH, MAX_RANK, Array, Dim, Expression, Signature, names_in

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
    #: One for each declared output, scratch included.
    outputs: tuple[ArraySpec, ...]


def bind(
    signature: Signature, values: Sequence[Any], out: Sequence[ArraySpec] | None = None
) -> Binding:
    """Checks one value per argument: an ArraySpec, None or a scalar."""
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

    def bind(self, values: Sequence[Any], out: Sequence[ArraySpec] | None) -> Binding:
        arrays: list[tuple[Array, ArraySpec]] = []
        for parameter, value in zip(self.signature.inputs, values, strict=True):
            if isinstance(parameter, Array):
                arrays += [] if value is None else [(parameter, value)]
            elif parameter.kind == "int":
                if isinstance(value, int) and not -(2**63) <= value < 2**63:
                    raise ShapeError(
                        f"{self.signature.short_name}: {parameter.name} overflows 64 bits"
                    )
                self.sizes[parameter.name] = value
                self.fixed_by[parameter.name] = f"the argument {parameter.name}"
            elif parameter.name in self.allowed:
                self.fix_type(parameter.name, value, f"the argument {parameter.name}")
        given = [] if out is None else list(zip(self.signature.returned, out, strict=True))
        self.check_devices(arrays + given)
        # A uint8 array may only carry a type, so the others fix the variables first.
        for parameter, spec in sorted(arrays, key=lambda pair: pair[1].dtype is UINT8):
            self.match_type(parameter, spec.dtype)
        shapes = [self.match_shape(parameter, spec) for parameter, spec in arrays]
        for (parameter, _), shape in zip(arrays, shapes, strict=True):
            self.check_expressions(parameter, shape)
        device = (arrays + given)[0][1].device if arrays or given else None
        outputs = tuple(
            ArraySpec(self.element(p), self.output_shape(p), device) for p in self.signature.outputs
        )
        for parameter, spec in given:
            self.match_type(parameter, spec.dtype)
            self.check_expressions(parameter, self.match_shape(parameter, spec))
        return Binding(self.types, self.groups.get(BATCH, ()), outputs)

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
        raise ShapeError(f"{self.signature.short_name}: shape of {parameter.name} {problem}")

    def wrong_shape(self, parameter: Array, shape: Shape, reason: str) -> NoReturn:
        self.fail(parameter, f"is expected to be {parameter.axes()}, but got {shape}: {reason}")

    def origins(self, dim: Dim) -> str:
        names = dict.fromkeys(names_in(dim))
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
        if not isinstance(dim, Expression):
            return self.sizes[dim] if isinstance(dim, str) else dim
        left, right = self.evaluate(parameter, dim.left), self.evaluate(parameter, dim.right)
        if left is None or right is None:
            return None

        def fail(problem: str) -> NoReturn:
            self.fail(parameter, f"has the size {dim}, but {problem}: {self.origins(dim)}")

        if dim.operator in "+-*":
            value = (
                left * right
                if dim.operator == "*"
                else left + (right if dim.operator == "+" else -right)
            )
        elif isinstance(right, int) and right <= 0:
            fail(f"the divisor {right} is not positive")
        elif dim.operator == "/" and _differ(left % right, 0):
            fail(f"{left} is not a multiple of {right}")
        elif dim.operator == "/":
            value = left // right
        else:
            value = (left + right - 1) // right * (right if dim.operator == "align" else 1)
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            fail("that overflows 64 bits")
        return value

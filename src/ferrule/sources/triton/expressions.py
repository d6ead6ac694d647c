"""Turns integer expressions over a call's arguments into programs for the native launcher."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from typing import Any

from ferrule.core.errors import SignatureError
from ferrule.cuda.launching import Program
from ferrule.signature.expressions import SIZE, Dim, Expression, names_in, substitute
from ferrule.signature.reader import parse_expression
from ferrule.signature.syntax import Array, Scalar, Signature

_OPERATIONS = {
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "/": "divide_exactly",
    "//": "divide",
    "%": "modulo",
    "min": "minimum",
    "max": "maximum",
}
_MEASURE = re.compile(r"(\w+)\.(?:(size|rows)|(shape|stride)(?:(?<=shape)|s)\[(-?[0-8])\])")
_ALLOWED = (
    "integers, dims, int arguments, + - * / // %, cdiv, align, min, max, next_power_of_2, "
    "and an array's .size, .rows, .shape[i] and .strides[i]"
)


def constant(value: int) -> Program:
    if not -(2**63) <= value < 2**63:
        raise SignatureError(f"{value} does not fit 64 bits")
    return (("constant", value, 0),)


def apply(operation: str, *operands: Program) -> Program:
    return (*(step for operand in operands for step in operand), (operation, 0, 0))


def is_aligned(program: Program) -> Program:
    return apply("equal", apply("modulo", program, constant(16)), constant(0))


def _cdiv(left: Program, right: Program) -> Program:
    return apply("divide", apply("add", left, apply("subtract", right, constant(1))), right)


class Scope:
    """The names of a signature, and on top of them a launch's `values`."""

    def __init__(self, signature: Signature, values: Mapping[str, Any]) -> None:
        self._signature = signature
        self._values = values
        #: The position and declaration of each argument and output.
        self.arguments: dict[str, tuple[int, Array | Scalar]] = {
            declared.name: (position, declared)
            for position, declared in enumerate((*signature.inputs, *signature.outputs))
        }

    def integer(self, source: object, hidden: frozenset[str] = frozenset()) -> Program:
        """The program for an int or an expression. Names in `hidden` are being defined."""
        if isinstance(source, int):
            return constant(int(source))
        try:
            # Python's own spelling, which has no comments and no needless brackets.
            dim = parse_expression(ast.unparse(ast.parse(str(source).strip(), mode="eval")))
        except (SignatureError, SyntaxError, ValueError):
            raise SignatureError(f"{source!r} is no integer expression; use {_ALLOWED}") from None
        return self._translate(dim, hidden)

    def _translate(self, dim: Dim, hidden: frozenset[str]) -> Program:
        if isinstance(dim, Expression):
            left, right = (self._translate(side, hidden) for side in (dim.left, dim.right))
            if dim.operator in _OPERATIONS:
                return apply(_OPERATIONS[dim.operator], left, right)
            if dim.operator == "next_power_of_2":
                return apply(dim.operator, left)
            blocks = _cdiv(left, right)
            return blocks if dim.operator == "cdiv" else apply("multiply", blocks, right)
        if isinstance(dim, int):
            return constant(dim)
        if dim in ("True", "False"):
            return constant(int(dim == "True"))
        if dim in self._values and dim not in hidden:
            return self.integer(self._values[dim], hidden | {dim})
        if "." not in dim:
            return self._name(dim, hidden)
        if not (found := _MEASURE.fullmatch(dim)):
            raise SignatureError(f"cannot compute {dim!r}; use {_ALLOWED}")
        return ((found[2] or found[3], self._array(found[1]), int(found[4] or 0)),)

    def _array(self, name: str) -> int:
        position, declared = self.arguments.get(name, (0, None))
        if not isinstance(declared, Array):
            raise SignatureError(f"{name} is no array of {self._signature.name}")
        return position

    def _name(self, name: str, hidden: frozenset[str]) -> Program:
        position, declared = self.arguments.get(name.partition("[")[0], (0, None))
        if isinstance(declared, Scalar) and declared.kind == "tuple" and name in declared.dim_names:
            return (("item", position, declared.dim_names.index(name)),)
        is_integer = isinstance(declared, Scalar) and declared.kind in ("int", "bool")
        if declared is not None and not (is_integer and declared.name == name):
            raise SignatureError(f"{name} is no integer")
        if declared is not None and not declared.optional:
            return (("integer", position, 0),)
        # What is absent reads as 0, so the largest is that of whatever is there.
        program: Program = (("integer", position, 0),) if declared else ()
        for array, size in self._sizes(name, hidden):
            # In a signature's expression, no name means one of the launch's values.
            read = self._translate(size, hidden | self._values.keys() | {f"<{name}>"})
            if not array.optional:
                return read
            if isinstance(size, Expression):
                read = apply("multiply", read, (("present", self._array(array.name), 0),))
            program = apply("maximum", program, read) if program else read
        if not program:
            raise SignatureError(
                f"{name} is not an argument, output, dim or type variable of "
                f"{self._signature.name}, and values= does not give it"
            )
        return program

    def _sizes(self, name: str, hidden: frozenset[str]) -> list[tuple[Array, Dim]]:
        """How to read the dim from each array that has it. `hidden` has <n> while n is read."""

        def axis(array: Array, index: int) -> str:
            is_behind = array.group is not None and index >= array.group_at
            return f"{array.name}.shape[{index - len(array.dims) * is_behind}]"

        signature = self._signature
        arrays = [a for a in (*signature.arrays, *signature.outputs) if name in a.dims]
        found: list[tuple[Array, Dim]] = [(a, axis(a, a.dims.index(name))) for a in arrays]
        for position, index, solved, value in signature.solutions:
            array = signature.inputs[position]
            is_circular = any(f"<{other}>" in hidden for other in names_in(value))
            if solved == name and isinstance(array, Array) and not is_circular:
                found.append((array, _floored(substitute(value, {SIZE: axis(array, index)}))))
        return found


def _floored(dim: Dim) -> Dim:
    """A solution divides exactly, unless its array is absent."""
    if not isinstance(dim, Expression):
        return dim
    return Expression("//" if dim.operator == "/" else dim.operator, *map(_floored, dim[1:]))

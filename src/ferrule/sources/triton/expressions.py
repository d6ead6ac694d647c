"""Turns integer expressions over a call's arguments into programs for the native launcher."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from ferrule.core.errors import SignatureError
from ferrule.cuda.launching import Program
from ferrule.signature.syntax import Array, Scalar, Signature

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.FloorDiv: "divide",
    ast.Mod: "modulo",
}
_ALLOWED = (
    "integers, dims, int arguments, + - * // %, cdiv, align, min, max, next_power_of_2, "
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


_FUNCTIONS: dict[tuple[str, int], Any] = {
    ("cdiv", 2): _cdiv,
    ("align", 2): lambda left, right: apply("multiply", _cdiv(left, right), right),
    ("min", 2): lambda left, right: apply("minimum", left, right),
    ("max", 2): lambda left, right: apply("maximum", left, right),
    ("next_power_of_2", 1): lambda value: apply("next_power_of_2", value),
}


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
            tree = ast.parse(source.strip(), mode="eval").body if isinstance(source, str) else None
        except SyntaxError:
            tree = None
        if tree is None:
            raise SignatureError(f"{source!r} is no integer expression; use {_ALLOWED}")
        return self._translate(tree, hidden)

    def _translate(self, node: ast.expr, hidden: frozenset[str]) -> Program:
        match node:
            case ast.Constant(int(value)):
                return constant(value)
            case ast.Name(name) if name in self._values and name not in hidden:
                return self.integer(self._values[name], hidden | {name})
            case ast.Name(name):
                return self._name(name)
            case ast.UnaryOp(ast.USub(), operand):
                return apply("subtract", constant(0), self._translate(operand, hidden))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                operands = (self._translate(side, hidden) for side in (left, right))
                return apply(_OPERATORS[type(operator)], *operands)
            case ast.Call(ast.Name(name), args, []) if (name, len(args)) in _FUNCTIONS:
                operands = (self._translate(arg, hidden) for arg in args)
                program: Program = _FUNCTIONS[name, len(args)](*operands)
                return program
            case ast.Attribute(ast.Name(name), "size" | "rows" as measure):
                return ((measure, self._array(name), 0),)
            case ast.Subscript(ast.Attribute(ast.Name(name), "shape" | "strides" as what), axis):
                if (text := ast.unparse(axis)).removeprefix("-") in tuple("012345678"):
                    return ((what.removesuffix("s"), self._array(name), int(text)),)
        raise SignatureError(f"cannot compute {ast.unparse(node)!r}; use {_ALLOWED}")

    def _array(self, name: str) -> int:
        position, declared = self.arguments.get(name, (0, None))
        if not isinstance(declared, Array):
            raise SignatureError(f"{name} is no array of {self._signature.name}")
        return position

    def _name(self, name: str) -> Program:
        position, declared = self.arguments.get(name, (0, None))
        if isinstance(declared, Scalar) and declared.kind in ("int", "bool"):
            return (("integer", position, 0),)
        if declared is not None:
            raise SignatureError(f"{name} is no integer")
        program: Program = ()
        for position, array in self.arguments.values():
            if isinstance(array, Array) and name in array.dims:
                axis = array.dims.index(name)
                if array.group is not None and axis >= array.group_at:
                    axis -= len(array.dims)
                read = (("shape", position, axis),)
                if not array.optional:
                    return read
                # An absent array reads as 0, so this finds whichever is there.
                program = apply("maximum", program, read) if program else read
        if not program:
            raise SignatureError(
                f"{name} is not an argument, output, dim or type variable of "
                f"{self._signature.name}, and values= does not give it"
            )
        return program

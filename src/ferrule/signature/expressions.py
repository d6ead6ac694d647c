"""Integer expressions: the sizes and constraints of a signature, and the grid of a launch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple, TypeAlias

#: With the number of arguments that each takes.
FUNCTIONS: Final = {"cdiv": 2, "align": 2, "min": 2, "max": 2, "next_power_of_2": 1}
DIVISIONS: Final = ("/", "//", "%", "cdiv", "align")
COMPARISONS: Final[dict[str, Callable[[Any, Any], Any]]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
#: In a solution, the size of the axis that it is solved from.
SIZE: Final = "<size>"
_TIGHTNESS: Final = {"+": 1, "-": 1, "*": 2, "/": 2, "//": 2, "%": 2}


class Expression(NamedTuple):
    """`operator` is a sign, or one of `FUNCTIONS`."""

    operator: str
    left: Dim
    right: Dim = 0

    def __str__(self) -> str:
        if self.operator in FUNCTIONS:
            operands = (self.left, self.right)[: FUNCTIONS[self.operator]]
            return f"{self.operator}({', '.join(map(str, operands))})"
        left = f"({self.left})" if _tightness(self.left) < _tightness(self) else self.left
        right = f"({self.right})" if _tightness(self.right) <= _tightness(self) else self.right
        return f"{left} {self.operator} {right}"


#: A name may also be a tuple's item, "pad[0]", or a list's length, "len(xs)".
Dim: TypeAlias = int | str | Expression


class Constraint(NamedTuple):
    """A chain of comparisons, or with the one operator "in", a dim and what it may be."""

    operands: tuple[Dim, ...]
    operators: tuple[str, ...]

    @property
    def is_membership(self) -> bool:
        return self.operators == ("in",)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for dim in self.operands for name in names_in(dim)))

    def holds(self, sizes: Mapping[str, Any]) -> bool:
        first, *others = values = [evaluate(dim, sizes) for dim in self.operands]
        if any(value is None for value in values):
            return True
        if self.is_membership:
            return any(first == other for other in others)
        steps = zip(self.operators, values, others, strict=False)
        return all(COMPARISONS[sign](left, right) for sign, left, right in steps)

    def __str__(self) -> str:
        first, *others = map(str, self.operands)
        if self.is_membership:
            return f"{first} in {{{', '.join(others)}}}"
        return " ".join([first, *map(" ".join, zip(self.operators, others, strict=True))])


def _tightness(dim: Dim) -> int:
    return _TIGHTNESS.get(dim.operator, 3) if isinstance(dim, Expression) else 3


def names_in(dim: Dim) -> tuple[str, ...]:
    """The names that `dim` reads, left to right."""
    if isinstance(dim, Expression):
        return names_in(dim.left) + names_in(dim.right)
    return (dim,) if isinstance(dim, str) else ()


def depth(dim: Dim) -> int:
    return 1 + max(depth(dim.left), depth(dim.right)) if isinstance(dim, Expression) else 0


def substitute(dim: Dim, replacements: Mapping[str, Dim]) -> Dim:
    if isinstance(dim, Expression):
        sides = (substitute(side, replacements) for side in (dim.left, dim.right))
        return Expression(dim.operator, *sides)
    return replacements.get(dim, dim) if isinstance(dim, str) else dim


def solve(dim: Dim, name: str, size: Dim = SIZE) -> Dim | None:
    """What `name` is if `dim` equals `size`. None unless it stands once, under + - * and /."""
    if not isinstance(dim, Expression):
        return size if dim == name else None
    if names_in(dim).count(name) != 1:
        return None
    sign, left, right = dim
    undoing = {"+": "-", "-": "+", "*": "/", "/": "*"}.get(sign)
    if undoing is None or (sign == "*" and 0 in (left, right)):
        return None
    if name in names_in(left):
        return solve(left, name, Expression(undoing, size, right))
    is_commutative = sign in "+*"
    undone = Expression(undoing, size, left) if is_commutative else Expression(sign, left, size)
    return solve(right, name, undone)


def evaluate(dim: Dim, sizes: Mapping[str, Any]) -> Any:
    """Sizes may be a tracer's symbols, or None where unknown. Raises an ArithmeticError."""
    if not isinstance(dim, Expression):
        return sizes.get(dim) if isinstance(dim, str) else dim
    sign, left, right = dim.operator, evaluate(dim.left, sizes), evaluate(dim.right, sizes)
    if left is None or right is None:
        return None
    if sign in DIVISIONS and isinstance(right, int) and right <= 0:
        raise ArithmeticError(f"the divisor {right} is not positive")
    if sign == "/" and left % right != 0:
        raise ArithmeticError(f"{left} is not a multiple of {right}")
    value = _ARITHMETIC[sign](left, right)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ArithmeticError("that overflows 64 bits")
    return value


def _extreme(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Comparing a symbol would tie a compiled program to one side, unless it has its own way."""

    def extreme(left: Any, right: Any) -> Any:
        symbol, other = (right, left) if isinstance(left, int) else (left, right)
        return getattr(type(symbol), f"__sym_{choose.__name__}__", choose)(symbol, other)

    return extreme


_ARITHMETIC: Final[dict[str, Callable[[Any, Any], Any]]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "//": operator.floordiv,
    "%": operator.mod,
    "cdiv": lambda left, right: (left + right - 1) // right,
    "align": lambda left, right: (left + right - 1) // right * right,
    "min": _extreme(min),
    "max": _extreme(max),
    "next_power_of_2": lambda value, _: 1 << max(int(value) - 1, 0).bit_length(),
}

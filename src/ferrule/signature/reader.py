"""Reads tokens, and integer expressions. Signatures and launches share both."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Final, NamedTuple, NoReturn, TypeVar

from ferrule.core.errors import SignatureError
from ferrule.signature.expressions import DIVISIONS, FUNCTIONS, Dim, Expression, depth
from ferrule.signature.syntax import MAX_NESTING

_T = TypeVar("_T")
_TOKEN: Final = re.compile(
    r"""(?P<name>[A-Za-z_]\w*)
      | (?P<number>0[xX](?:_?[\da-fA-F])+|0[oO](?:_?[0-7])+|0[bB](?:_?[01])+
          |\d+(?:_\d+)+|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
      | (?P<mark>\.\.\.|->|::|//|[=!<>]=|[-+*/%<>()\[\]{},:=?.])
      | (?P<string>"[^"\0\n]*"|'[^'\0\n]*') | (?P<space>\s+) | (?P<stray>.)""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_INTEGER: Final = re.compile(r"0[xXoObB]\w+|\d[\d_]*", re.ASCII)


class Token(NamedTuple):
    kind: str
    text: str
    offset: int

    @property
    def is_integer(self) -> bool:
        return self.kind == "number" and _INTEGER.fullmatch(self.text) is not None

    @property
    def has_base(self) -> bool:
        return self.text[:2].lower() in ("0x", "0o", "0b")


def parse_expression(text: str) -> Dim:
    """Its names may also be an array's measures, such as "x.size" and "x.shape[-1]"."""
    reader = Reader(text, deepest=4 * MAX_NESTING)
    dim = reader.expression()
    reader.expect_end("the end of the expression")
    return dim


class Reader:
    def __init__(self, text: str, deepest: int = MAX_NESTING) -> None:
        self._text, self._deepest = text, deepest
        matches = (m for m in _TOKEN.finditer(text) if m.lastgroup != "space")
        self.tokens = [Token(str(m.lastgroup), m[0], m.start()) for m in matches]
        self.tokens.append(Token("end", "", len(text.rstrip())))
        self._next = 0
        self._nesting = 0

    def fail(self, token: Token, problem: str) -> NoReturn:
        start = self._text.rfind("\n", 0, token.offset) + 1
        line = "".join(c if c.isprintable() else " " for c in self._text[start:].partition("\n")[0])
        column = token.offset - start + 1
        row = f"line {self._text.count(chr(10), 0, start) + 1}, " if start else ""
        error = SignatureError(f"{row}column {column}: {problem}\n  {line}\n  {'^':>{column}}")
        error.column = column
        raise error from None

    def unexpected(self, wanted: str) -> NoReturn:
        token = self.peek()
        self.fail(
            token, f"expected {wanted}, but got {repr(token.text) if token.text else 'the end'}"
        )

    def peek(self, ahead: int = 0) -> Token:
        return self.tokens[min(self._next + ahead, len(self.tokens) - 1)]

    def take(self) -> Token:
        token = self.peek()
        self._next += 1
        return token

    def accept(self, text: str) -> bool:
        found = self.peek().text == text
        self._next += found
        return found

    def expect(self, text: str, wanted: str | None = None) -> None:
        if not self.accept(text):
            self.unexpected(wanted or repr(text))

    def expect_end(self, wanted: str) -> None:
        if self.peek().kind != "end":
            self.unexpected(wanted)

    def name(self, wanted: str) -> Token:
        if self.peek().kind != "name":
            self.unexpected(wanted)
        return self.take()

    def items(self, opening: str, closing: str, item: Callable[[], _T]) -> tuple[_T, ...]:
        self.expect(opening)
        items = []
        while not self.accept(closing):
            items.append(item())
            if self.peek().text != closing:
                self.expect(",", f"',' or {closing!r}")
        return tuple(items)

    def integer(self, wanted: str = "a whole number") -> int:
        sign = -1 if self.accept("-") else 1
        if not self.peek().is_integer:
            self.unexpected(wanted)
        token = self.take()
        value = sign * int(token.text, 0 if token.has_base else 10)
        if not -(2**63) <= value < 2**63:
            self.fail(token, "the number is not a 64-bit integer")
        return value

    def expression(self) -> Dim:
        return self._chain(("+", "-"), lambda: self._chain(("*", "/", "//", "%"), self._atom))

    def dim_name(self, token: Token) -> str:
        """Gets each name that an expression reads, with all of its parts."""
        return token.text

    def _chain(self, operators: tuple[str, ...], operand: Callable[[], Dim]) -> Dim:
        dim = operand()
        while self.peek().text in operators:
            dim = self._combine(self.take(), dim, operand())
        return dim

    def _combine(self, token: Token, left: Dim, right: Dim = 0) -> Dim:
        if token.text in DIVISIONS and right == 0:
            self.fail(token, "division by zero")
        dim = Expression(token.text, left, right)
        if depth(dim) > self._deepest:
            self.fail(token, f"the expression nests deeper than {self._deepest}")
        return dim

    def _atom(self) -> Dim:
        token, following = self.peek(), self.peek(1)
        if token.is_integer or (token.text == "-" and following.is_integer):
            return self.integer()
        is_call = token.kind == "name" and following.text == "(" and token.text != "len"
        if token.text not in ("(", "-") and not is_call:
            return self._reference()
        self._nesting += 1
        if self._nesting > self._deepest:
            self.fail(token, f"the expression nests deeper than {self._deepest}")
        self.take()
        if is_call:
            dim = self._call(token)
        elif token.text == "-":
            dim = self._combine(token, 0, self._atom())
        else:
            dim = self.expression()
            self.expect(")")
        self._nesting -= 1
        return dim

    def _call(self, function: Token) -> Dim:
        count = FUNCTIONS.get(function.text)
        if count is None:
            known = ", ".join(FUNCTIONS)
            self.fail(function, f"unknown function {function.text}; there are {known} and len")
        operands = self.items("(", ")", self.expression)
        if len(operands) == count:
            return self._combine(function, *operands)
        if len(operands) < count or function.text not in ("min", "max"):
            self.fail(function, f"{function.text} takes {count} arguments, but got {len(operands)}")
        return functools.reduce(functools.partial(self._combine, function), operands)

    def _reference(self) -> str:
        token = self.name("a dim: a whole number, a name or an expression")
        text = token.text
        if self.accept("("):
            text += f"({self.name('the name of a list').text})"
            self.expect(")")
        if self.accept("."):
            text += f".{self.name('a measure, such as size').text}"
        if self.accept("["):
            text += f"[{self.integer()}]"
            self.expect("]")
        return self.dim_name(token._replace(text=text))

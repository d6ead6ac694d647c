"""The grammar of signatures: a recursive-descent parser that also checks the names."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Final, NamedTuple, NoReturn, TypeVar

from ferrule.core.dtypes import DType, dtype
from ferrule.core.errors import DTypeError, SignatureError
from ferrule.signature.syntax import (
    BATCH,
    MAX_LENGTH,
    MAX_NAMES,
    MAX_NESTING,
    MAX_RANK,
    SCALAR_KINDS,
    Array,
    Dim,
    Expression,
    Scalar,
    Signature,
)

_T = TypeVar("_T")
_TOKEN: Final = re.compile(
    r"""(?P<name>[A-Za-z_]\w*) | (?P<mark>\.\.\.|->|::|[-+*/()\[\]{},:=?])
      | (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) | (?P<string>"[^"\0\n]*"|'[^'\0\n]*')
      | (?P<space>\s+) | (?P<stray>.)""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_BOOLS: Final = {"true": True, "True": True, "false": False, "False": False}


class _Token(NamedTuple):
    kind: str
    text: str
    offset: int


def _depth(dim: Dim) -> int:
    return 1 + max(_depth(dim.left), _depth(dim.right)) if isinstance(dim, Expression) else 0


def parse(text: str) -> Signature:
    """Parses a declaration, or raises a SignatureError that points at the column."""
    return _Parser(text).signature()


class _Parser:
    """Reads one signature."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise SignatureError(f"a signature is a str, but got {type(text).__name__}")
        if len(text) > MAX_LENGTH:
            raise SignatureError(
                f"the signature has {len(text)} characters; the limit is {MAX_LENGTH}"
            )
        self._text = text
        matches = (m for m in _TOKEN.finditer(text) if m.lastgroup != "space")
        self._tokens = [_Token(str(m.lastgroup), m[0], m.start()) for m in matches]
        self._tokens.append(_Token("end", "", len(text.rstrip())))
        self._next = 0
        self._nesting = 0
        #: What each name is ("dim", "type variable", "axis group"), and the arguments' kinds.
        self._roles: dict[str, str] = {}
        self._kinds: dict[str, str] = {}
        #: Names that a required argument fixes, and the uses that need them fixed.
        self._fixed: set[str] = set()
        self._needed: list[_Token] = []
        self._mentions: list[_Token] = []

    def signature(self) -> Signature:
        name = self._name("a namespace, as in demo::add").text
        self._expect("::", "'::' after the namespace, as in demo::add")
        name += "::" + self._name("the kernel's name").text
        inputs = self._list("(", ")", self._input)
        self._expect("->")
        outputs = self._list("(", ")", self._output)
        allowed = self._where()
        if self._peek().kind != "end":
            self._unexpected("the end of the signature")
        self._check_names(inputs, allowed)
        variables = [n for n, role in self._roles.items() if role == "type variable"]
        return Signature(name, inputs, outputs, tuple((n, allowed.get(n, ())) for n in variables))

    def _fail(self, token: _Token, problem: str) -> NoReturn:
        start = self._text.rfind("\n", 0, token.offset) + 1
        line = "".join(c if c.isprintable() else " " for c in self._text[start:].partition("\n")[0])
        column = token.offset - start + 1
        row = f"line {self._text.count(chr(10), 0, start) + 1}, " if start else ""
        error = SignatureError(f"{row}column {column}: {problem}\n  {line}\n  {'^':>{column}}")
        error.column = column
        raise error from None

    def _unexpected(self, wanted: str) -> NoReturn:
        token = self._peek()
        self._fail(
            token, f"expected {wanted}, but got {repr(token.text) if token.text else 'the end'}"
        )

    def _peek(self, ahead: int = 0) -> _Token:
        return self._tokens[min(self._next + ahead, len(self._tokens) - 1)]

    def _take(self) -> _Token:
        token = self._peek()
        self._next += 1
        return token

    def _accept(self, text: str) -> bool:
        found = self._peek().text == text
        self._next += found
        return found

    def _expect(self, text: str, wanted: str | None = None) -> None:
        if not self._accept(text):
            self._unexpected(wanted or repr(text))

    def _name(self, wanted: str) -> _Token:
        if self._peek().kind != "name":
            self._unexpected(wanted)
        return self._take()

    def _list(self, opening: str, closing: str, item: Callable[[], _T]) -> tuple[_T, ...]:
        self._expect(opening)
        items = []
        while not self._accept(closing):
            items.append(item())
            if self._peek().text != closing:
                self._expect(",", f"',' or {closing!r}")
        return tuple(items)

    def _mention(self, token: _Token, role: str) -> str:
        if self._roles.setdefault(token.text, role) != role:
            self._fail(token, f"{token.text} is already a {self._roles[token.text]}")
        if list(self._roles.values()).count(role) > MAX_NAMES:
            self._fail(token, f"more than {MAX_NAMES} {role}s")
        self._mentions.append(token)
        return token.text

    def _declared_name(self, marks: tuple[str, ...]) -> tuple[_Token, set[str]]:
        found: set[str] = set()
        while self._peek().kind == self._peek(1).kind == "name":
            if self._peek().text not in marks or self._peek().text in found:
                self._unexpected(f"a name and ':', or one of {', '.join(marks)}")
            found.add(self._take().text)
        token = self._name("a name")
        if token.text in self._kinds:
            self._fail(token, f"{token.text} is declared twice")
        if len(self._kinds) == MAX_NAMES:
            self._fail(token, f"more than {MAX_NAMES} arguments and outputs")
        self._kinds[token.text] = "array"
        self._expect(":")
        return token, found

    def _input(self) -> Array | Scalar:
        token, marks = self._declared_name(("mut", "strided"))
        if token.text == "out":
            self._fail(token, "an argument cannot be named out: calls take their outputs by it")
        if self._peek().text in SCALAR_KINDS and self._peek(1).text != "[":
            if marks:
                self._fail(token, f"only an array can be {marks.pop()}")
            return self._scalar(token)
        array, mentions = self._array(token.text, marks)
        if array.optional and array.mut:
            self._fail(token, "a mut array is returned, so it cannot be optional")
        if array.optional and self._accept("="):
            self._expect("None")
        own = {array.dtype, array.group, *array.dims}
        self._needed += [m for m in mentions if m.text not in own]
        if not array.optional:
            self._fixed.update(name for name in own if isinstance(name, str))
        return array

    def _output(self) -> Array:
        token, marks = self._declared_name(("scratch",))
        array, mentions = self._array(token.text, marks)
        if array.optional:
            self._fail(self._peek(-1), "an output cannot be optional")
        self._needed += mentions
        return array

    def _scalar(self, token: _Token) -> Scalar:
        kind = self._kinds[token.text] = self._take().text
        if kind in ("int", "dtype"):
            self._fixed.add(token.text)
        return Scalar(token.text, kind, self._default(kind) if self._accept("=") else None)

    def _default(self, kind: str) -> Any:
        if kind == "dtype":
            return self._dtype(self._name("a dtype"))
        sign = -1 if kind in ("int", "float") and self._accept("-") else 1
        token = self._peek()
        if kind == "int" and token.text.isdigit():
            return self._integer(sign)
        if kind == "float" and (token.kind == "number" or token.text == "inf"):
            return sign * float(self._take().text)
        if kind == "bool" and token.text in _BOOLS:
            return _BOOLS[self._take().text]
        if kind == "str" and token.kind == "string" and token.text.isprintable():
            return self._take().text[1:-1]
        return self._unexpected(f"a default of type {kind}")

    def _integer(self, sign: int = 1) -> int:
        token = self._take()
        if token.kind != "number" or not -(2**63) <= sign * int(token.text) < 2**63:
            self._fail(token, "the number is not a 64-bit integer")
        return sign * int(token.text)

    def _dtype(self, token: _Token) -> DType:
        try:
            return dtype(token.text)
        except DTypeError as error:
            self._fail(token, str(error))

    def _array(self, name: str, marks: set[str]) -> tuple[Array, list[_Token]]:
        first_mention = len(self._mentions)
        token = self._name("a dtype or a type variable")
        is_variable = token.text[0].isupper() and not _names_a_dtype(token.text)
        element = self._mention(token, "type variable") if is_variable else self._dtype(token)
        dims: list[Dim] = []
        groups: list[tuple[str, int]] = []

        def axis() -> None:
            start = self._peek()
            if start.text == BATCH and (dims or groups):
                self._fail(start, "'...' stands for leading axes, so it comes first")
            if start.text == BATCH or self._accept("*"):
                if groups:
                    self._fail(start, "an array has at most one '...' or '*name'")
                group = self._take() if start.text == BATCH else self._name("a name after '*'")
                groups.append((self._mention(group, "axis group"), len(dims)))
            elif len(dims) == MAX_RANK:
                self._fail(start, f"the rank is at most {MAX_RANK}")
            else:
                dims.append(self._sum())

        self._list("[", "]", axis)
        group, group_at = groups[0] if groups else (None, 0)
        flags = dict.fromkeys(marks, True)
        array = Array(
            name, element, tuple(dims), group, group_at, optional=self._accept("?"), **flags
        )
        return array, self._mentions[first_mention:]

    def _sum(self) -> Dim:
        return self._chain(("+", "-"), lambda: self._chain(("*", "/"), self._atom))

    def _chain(self, operators: tuple[str, str], operand: Callable[[], Dim]) -> Dim:
        dim = operand()
        while self._peek().text in operators:
            dim = self._combine(self._take(), dim, operand())
        return dim

    def _combine(self, token: _Token, left: Dim, right: Dim) -> Expression:
        if token.text not in "+-*" and right == 0:
            self._fail(token, "division by zero")
        dim = Expression(token.text, left, right)
        if _depth(dim) > MAX_NESTING:
            self._fail(token, f"the expression nests deeper than {MAX_NESTING}")
        return dim

    def _atom(self) -> Dim:
        token = self._peek()
        if token.text.isdigit():
            return self._integer()
        if token.text != "(" and (token.kind != "name" or self._peek(1).text != "("):
            return self._mention(
                self._name("a dim: a whole number, a name or an expression"), "dim"
            )
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            self._fail(token, f"the expression nests deeper than {MAX_NESTING}")
        if self._accept("("):
            dim = self._sum()
        else:
            if token.text not in ("cdiv", "align"):
                self._fail(token, f"unknown function {token.text}; there are cdiv and align")
            self._next += 2
            left = self._sum()
            self._expect(",")
            dim = self._combine(token, left, self._sum())
        self._expect(")")
        self._nesting -= 1
        return dim

    def _where(self) -> dict[str, tuple[DType, ...]]:
        allowed: dict[str, tuple[DType, ...]] = {}
        more = self._accept("where")
        while more:
            token = self._name("a type variable")
            if self._kinds.get(token.text) == "dtype":
                self._mention(token, "type variable")
            if self._roles.get(token.text) != "type variable":
                self._fail(token, f"{token.text} is not a type variable of this signature")
            if token.text in allowed:
                self._fail(token, f"{token.text} is constrained twice")
            self._expect("in")
            types = self._list("{", "}", lambda: self._dtype(self._name("a dtype")))
            if not types:
                self._fail(token, f"{token.text} allows no type")
            allowed[token.text] = tuple(dict.fromkeys(types))
            more = self._accept(",") or self._accept("and")
        return allowed

    def _check_names(
        self, inputs: tuple[Array | Scalar, ...], allowed: dict[str, tuple[DType, ...]]
    ) -> None:
        fitting_kind = {"dim": "int", "type variable": "dtype"}
        for token in self._mentions:
            role, kind = self._roles[token.text], self._kinds.get(token.text)
            if kind is not None and kind != fitting_kind.get(role):
                self._fail(token, f"{token.text} is declared as {kind}, so it cannot be a {role}")
        for token in self._needed:
            if token.text not in self._fixed:
                self._fail(token, f"no required argument fixes {token.text}")
        for scalar in inputs:
            types = allowed.get(scalar.name)
            if isinstance(scalar, Scalar) and types and scalar.default not in (None, *types):
                token = next(t for t in self._tokens if t.text == scalar.name)
                self._fail(token, f"the default of {scalar.name} is not among its types")


def _names_a_dtype(text: str) -> bool:
    """Tells BF16 and Float32 from type variables, which also start with a capital."""
    try:
        return len(text) > 2 and dtype(text, default=None) is not None
    except DTypeError:
        return False

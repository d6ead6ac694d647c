"""The grammar of signatures: a recursive-descent parser that also checks the names."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Final

from ferrule.core.dtypes import DType, dtype
from ferrule.core.errors import DTypeError, SignatureError
from ferrule.signature.expressions import COMPARISONS, SIZE, Constraint, Dim, names_in
from ferrule.signature.reader import Reader, Token
from ferrule.signature.syntax import (
    BATCH,
    MAX_LENGTH,
    MAX_NAMES,
    MAX_RANK,
    SCALAR_KINDS,
    Array,
    Scalar,
    Signature,
)

_BOOLS: Final = {"true": True, "True": True, "false": False, "False": False}


def parse(text: str) -> Signature:
    """Parses a declaration, or raises a SignatureError that points at the column."""
    if not isinstance(text, str):
        raise SignatureError(f"a signature is a str, but got {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise SignatureError(f"the signature has {len(text)} characters; the limit is {MAX_LENGTH}")
    return _Parser(text).signature()


class _Parser(Reader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        #: What each name is ("dim", "type variable", "axis group"), and the arguments' kinds.
        self._roles: dict[str, str] = {}
        self._kinds: dict[str, str] = {}
        #: The names that each argument and output uses, and under "where" the constraints'.
        self._mentions: dict[str, list[Token]] = {}
        self._declarations: dict[str, Token] = {}
        self._inputs: dict[str, Array | Scalar] = {}
        self._allowed: dict[str, tuple[DType, ...]] = {}
        self._current: list[Token] = []

    def signature(self) -> Signature:
        name = self.name("a namespace, as in demo::add").text
        self.expect("::", "'::' after the namespace, as in demo::add")
        name += "::" + self.name("the kernel's name").text
        inputs = self.items("(", ")", self._input)
        self._inputs = {parameter.name: parameter for parameter in inputs}
        self.expect("->")
        outputs = self.items("(", ")", self._output)
        constrained = self._current = list[Token]()
        constraints = self._where()
        self.expect_end("the end of the signature")
        variables = [n for n, role in self._roles.items() if role == "type variable"]
        types = tuple((n, self._allowed.get(n, ())) for n in variables)
        signature = Signature(name, inputs, outputs, types, constraints)
        self._check_roles(constrained)
        self._check_fixed(signature, constrained)
        return signature

    def dim_name(self, token: Token) -> str:
        if "." in token.text:
            self.fail(token, f"only a launch can read {token.text}; give the axis a name")
        return self._mention(token, "dim")

    def _mention(self, token: Token, role: str) -> str:
        if self._roles.setdefault(token.text, role) != role:
            self.fail(token, f"{token.text} is already a {self._roles[token.text]}")
        if list(self._roles.values()).count(role) > MAX_NAMES:
            self.fail(token, f"more than {MAX_NAMES} {role}s")
        self._current.append(token)
        return token.text

    def _declared_name(self, marks: tuple[str, ...]) -> tuple[Token, set[str]]:
        found: set[str] = set()
        while self.peek().kind == self.peek(1).kind == "name":
            if self.peek().text not in marks or self.peek().text in found:
                self.unexpected(f"a name and ':', or one of {', '.join(marks)}")
            found.add(self.take().text)
        token = self.name("a name")
        if token.text in self._kinds:
            self.fail(token, f"{token.text} is declared twice")
        if len(self._kinds) == MAX_NAMES:
            self.fail(token, f"more than {MAX_NAMES} arguments and outputs")
        self._kinds[token.text], self._declarations[token.text] = "array", token
        self._mentions[token.text] = self._current = []
        self.expect(":")
        return token, found

    def _input(self) -> Array | Scalar:
        token, marks = self._declared_name(("mut", "strided"))
        if token.text == "out":
            self.fail(token, "an argument cannot be named out: calls take their outputs by it")
        kind, has_axes = self.peek().text, self.peek(1).text == "["
        if kind == "int" or (kind in SCALAR_KINDS[:-1] and not has_axes):
            if marks:
                self.fail(token, f"only an array can be {marks.pop()}")
            return self._scalar(token)
        array = self._array(token.text, marks)
        if array.optional and self.accept("="):
            self.expect("None")
        return array

    def _output(self) -> Array:
        token, marks = self._declared_name(("scratch", "aux"))
        if len(marks) > 1:
            self.fail(token, "a scratch output is not returned, so it cannot be aux")
        array = self._array(token.text, marks)
        if array.is_list and not any(getattr(p, "is_list", 0) for p in self._inputs.values()):
            self.fail(token, "a list of outputs takes its length from a list among the arguments")
        if not self.accept("if"):
            return array
        condition = self.name("the name of an argument")
        argument = self._inputs.get(condition.text)
        if argument is None or not (argument.optional or self._kinds[argument.name] == "bool"):
            self.fail(condition, f"{condition.text} is no bool argument, and no optional one")
        return replace(array, optional=True, condition=condition.text)

    def _scalar(self, token: Token) -> Scalar:
        kind, length = self.take().text, None
        if self.accept("["):
            kind, start = "tuple", self.peek()
            if start.text != "]":
                length = self.integer("a tuple's length; an array is int32[...] or int64[...]")
                if not 1 <= length <= MAX_NAMES:
                    self.fail(start, f"a tuple's length is from 1 to {MAX_NAMES}")
            self.expect("]")
        self._kinds[token.text] = kind
        optional, default = self.accept("?"), None
        if self.accept("=") and not (optional and self.accept("None")):
            start, default = self.peek(), self._default(kind)
            if length is not None and len(default) != length:
                self.fail(start, f"expected {length} numbers, but got {len(default)}")
        return Scalar(token.text, kind, default, optional, length)

    def _default(self, kind: str) -> Any:
        wanted = f"a default of type {kind}"
        if self.peek().text == "None":
            self.fail(self.peek(), "only an optional argument can be None; put '?' after its type")
        if kind == "dtype":
            return self._dtype(self.name("a dtype"))
        if kind == "int":
            return self.integer(wanted)
        if kind == "tuple":
            return self.items("(", ")", self.integer)
        sign = -1 if kind == "float" and self.accept("-") else 1
        token = self.peek()
        is_decimal = token.kind == "number" and not token.has_base
        if kind == "float" and (is_decimal or token.text == "inf"):
            return sign * float(self.take().text)
        if kind == "bool" and token.text in _BOOLS:
            return _BOOLS[self.take().text]
        if kind == "str" and token.kind == "string" and token.text.isprintable():
            return self.take().text[1:-1]
        return self.unexpected(wanted)

    def _dtype(self, token: Token) -> DType:
        try:
            return dtype(token.text)
        except DTypeError as error:
            self.fail(token, str(error))

    def _array(self, name: str, marks: set[str]) -> Array:
        is_list = self.accept("list")
        if is_list:
            self.expect("[")
        token = self.name("a dtype or a type variable")
        is_variable = token.text[0].isupper() and not _names_a_dtype(token.text)
        element = self._mention(token, "type variable") if is_variable else self._dtype(token)
        dims: list[Dim] = []
        groups: list[tuple[str, int]] = []

        def axis() -> None:
            start = self.peek()
            if start.text == BATCH and is_list:
                self.fail(start, "the items of a list have no batch axes in common; write *s")
            if start.text == BATCH and (dims or groups):
                self.fail(start, "'...' stands for leading axes, so it comes first")
            if start.text == BATCH or self.accept("*"):
                if groups:
                    self.fail(start, "an array has at most one '...' or '*name'")
                group = self.take() if start.text == BATCH else self.name("a name after '*'")
                groups.append((self._mention(group, "axis group"), len(dims)))
            elif len(dims) == MAX_RANK:
                self.fail(start, f"the rank is at most {MAX_RANK}")
            else:
                dims.append(self.expression())
                if isinstance(dims[-1], int) and dims[-1] < 0:
                    self.fail(start, "a size is not negative; a name stands for any size")

        self.items("[", "]", axis)
        if is_list:
            self.expect("]")
        group, group_at = groups[0] if groups else (None, 0)
        flags: dict[str, Any] = dict.fromkeys(marks, True)
        flags |= {"optional": self.accept("?"), "is_list": is_list}
        return Array(name, element, tuple(dims), group, group_at, **flags)

    def _where(self) -> tuple[Constraint, ...]:
        constraints = []
        more = self.accept("where")
        while more:
            name = self.peek().text
            is_dim = self._roles.get(name) == "dim" or self._kinds.get(name) == "int"
            if self.peek(1).text == "in" and not is_dim:
                self._types()
            else:
                start = self.peek()
                constraints.append(self._constraint())
                if len(constraints[-1].operands) > 2 * MAX_NAMES:
                    self.fail(start, f"the constraint has more than {2 * MAX_NAMES} parts")
            more = self.accept(",") or self.accept("and")
        return tuple(constraints)

    def _types(self) -> None:
        token = self.name("a type variable")
        if self._kinds.get(token.text) == "dtype":
            self._mention(token, "type variable")
        if self._roles.get(token.text) != "type variable":
            self.fail(token, f"{token.text} is not a type variable or a dim of this signature")
        if token.text in self._allowed:
            self.fail(token, f"{token.text} is constrained twice")
        self.expect("in")
        types = self.items("{", "}", lambda: self._dtype(self.name("a dtype")))
        if not types:
            self.fail(token, f"{token.text} allows no type")
        self._allowed[token.text] = tuple(dict.fromkeys(types))

    def _constraint(self) -> Constraint:
        start = self.peek()
        operands, operators = [self.expression()], []
        if self.accept("in"):
            operands += self.items("{", "}", self.expression)
            if len(operands) == 1:
                self.fail(start, f"{operands[0]} allows no value")
            return Constraint(tuple(operands), ("in",))
        while self.peek().text in COMPARISONS:
            operators.append(self.take().text)
            operands.append(self.expression())
        if not operators:
            self.unexpected(f"'in', or one of {' '.join(COMPARISONS)}")
        return Constraint(tuple(operands), tuple(operators))

    def _check_roles(self, constrained: list[Token]) -> None:
        fitting_kind = {"dim": "int", "type variable": "dtype"}
        parts = {name for p in self._inputs.values() for name in _given_by(p)}
        for token in [*(t for tokens in self._mentions.values() for t in tokens), *constrained]:
            role, kind = self._roles[token.text], self._kinds.get(token.text)
            if kind is not None and kind != fitting_kind.get(role):
                self.fail(token, f"{token.text} is declared as {kind}, so it cannot be a {role}")
            if token.text[-1] in ")]" and token.text not in parts:
                self.fail(token, f"{token.text} is no list's length, and no item of a tuple")
        for scalar in self._inputs.values():
            types = self._allowed.get(scalar.name)
            if isinstance(scalar, Scalar) and types and scalar.default not in (None, *types):
                token = self._declarations[scalar.name]
                self.fail(token, f"the default of {scalar.name} is not among its types")

    def _check_fixed(self, signature: Signature, constrained: list[Token]) -> None:
        def require(tokens: Iterable[Token], fixed: set[str], which: str = "required ") -> None:
            for token in tokens:
                if token.text not in fixed:
                    self.fail(token, f"no {which}argument fixes {token.text}")

        required = [p for p in signature.inputs if not p.optional]
        always, sometimes = _fixed_by(signature, required), _fixed_by(signature, signature.inputs)
        for array in signature.arrays:
            require(self._mentions[array.name], _fixed_by(signature, [*required, array]))
        for output in signature.outputs:
            if not output.optional:
                require(self._mentions[output.name], always)
                continue
            require(self._mentions[output.name], sometimes, "")
            if not output.condition and always.issuperset(output.names):
                self.fail(
                    self._declarations[output.name],
                    f"say when {output.name} is there: `if` and a bool or an optional argument",
                )
        require(constrained, sometimes, "")


def _given_by(parameter: Array | Scalar) -> list[str]:
    """The names that an argument fixes by itself."""
    if isinstance(parameter, Scalar):
        return [parameter.name] if parameter.kind == "dtype" else parameter.dim_names
    own = (parameter.dtype, parameter.group, *parameter.dims)
    names = [name for name in own if isinstance(name, str)]
    return [*names, parameter.length_name] if parameter.is_list else names


def _fixed_by(signature: Signature, given: Iterable[Array | Scalar]) -> set[str]:
    given = [*given]
    fixed = {SIZE, *(name for parameter in given for name in _given_by(parameter))}
    solutions = [s for s in signature.solutions if signature.inputs[s.position] in given]
    while found := {s.name for s in solutions if fixed.issuperset(names_in(s.value))} - fixed:
        fixed |= found
    return fixed


def _names_a_dtype(text: str) -> bool:
    """Tells BF16 and Float32 from type variables, which also start with a capital."""
    try:
        return len(text) > 2 and dtype(text, default=None) is not None
    except DTypeError:
        return False

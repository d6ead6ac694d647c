"""Binds a Triton function's parameters to a signature, and says what its variants depend on."""

from __future__ import annotations

import inspect
import struct
from collections.abc import Callable, Mapping
from ctypes import string_at
from dataclasses import dataclass, replace
from typing import Any

from ferrule.core.dtypes import DType, dtype
from ferrule.core.errors import SignatureError
from ferrule.cuda.launching import Program
from ferrule.signature.syntax import Array, Scalar, Signature
from ferrule.sources.triton import compiler
from ferrule.sources.triton.expressions import Scope, apply, constant, is_aligned

_FLOATS = {"fp32": ("float32", "<f4x"), "fp64": ("float64", "<d")}
_INTEGERS = {
    **{f"i{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"u{bits}": (0, min(2**bits, 2**63) - 1) for bits in (1, 8, 16, 32, 64)},
}
#: As a value: the device's compute capability, 90 for sm_90.
CAPABILITY = "capability"


@dataclass(frozen=True)
class Parameter:
    """A parameter that is passed, as `program` computes it, or else compiled in."""

    name: str
    #: Triton's name for the type, or "constexpr".
    type: str
    program: Program = ()
    #: For a constant: its value, from the value of `program` if there is one and the capability.
    decode: Callable[[int, int], Any] | None = None
    #: Whether a multiple of 16 gets a variant of its own, in which loads can be vectors.
    alignment_matters: bool = False
    #: Where this gives 1, the parameter is compiled in as `substitute`.
    replaced_if: Program = ()
    substitute: Any = None

    @property
    def key_programs(self) -> dict[str, Program]:
        """What a call's variant depends on."""
        programs = {
            "value": self.program if self.decode else (),
            "aligned": is_aligned(self.program) if self.alignment_matters else (),
            "replaced": self.replaced_if,
        }
        return {aspect: program for aspect, program in programs.items() if program}


def _fixed(name: str, value: Any) -> Parameter:
    return Parameter(name, "constexpr", decode=lambda *_: value)


def _absent(position: int) -> Program:
    return apply("equal", (("present", position, 0),), constant(0))


def _dtype_from_bits(bits: int) -> Any:
    return compiler.language_type(dtype(struct.unpack("<BBH4x", struct.pack("<q", bits))))


_SCALAR_CONSTANTS: dict[str, tuple[str, Callable[[int], Any]]] = {
    "int": ("integer", int),
    "bool": ("integer", bool),
    "float": ("float64", lambda bits: struct.unpack("<d", struct.pack("<q", bits))[0]),
    "str": ("text", lambda address: string_at(address).decode()),
    "dtype": ("dtype", _dtype_from_bits),
}


class Binder:
    def __init__(
        self,
        signature: Signature,
        types: Mapping[str, DType],
        values: Mapping[str, Any],
        raw_bytes: bool,
    ) -> None:
        self.scope = Scope(signature, values)
        self._types = types
        self._values = values
        self._raw_bytes = raw_bytes

    def bind(self, declared: Any) -> Parameter:
        """`declared` is Triton's description of one parameter."""
        name = declared.name
        has_default = declared.default is not inspect.Parameter.empty
        source = self._values.get(name, name)
        if not isinstance(source, str):
            return self._given(declared, source)
        if source in self._types:
            return _fixed(name, compiler.language_type(self._types[source]))
        position, argument = self.scope.arguments.get(source, (0, None))
        if isinstance(argument, Array):
            return self._pointer(declared, position, argument)
        if isinstance(argument, Scalar):
            if argument.kind == "tuple":
                raise SignatureError(
                    f"{source} is a tuple; give {name} an item, such as {source}[0]"
                )
            bound = self._scalar(declared, position, argument)
            return (
                replace(bound, replaced_if=_absent(position), substitute=None)
                if argument.optional
                else bound
            )
        if name in self._values and source == CAPABILITY:
            return Parameter(name, "constexpr", decode=lambda _, capability: capability)
        try:
            program = self.scope.integer(source, frozenset({name}))
        except SignatureError:
            if has_default and name not in self._values:
                return self._given(declared, declared.default)
            raise
        return self._integer(declared, program)

    def _given(self, declared: Any, value: Any) -> Parameter:
        if declared.is_constexpr or not isinstance(value, int | float):
            return _fixed(declared.name, value)
        if isinstance(value, int) and declared.annotation_type not in _FLOATS:
            return self._integer(declared, constant(value), isinstance(value, bool))
        kind = _annotated(declared, _FLOATS, "fp32")
        bits = struct.unpack("<q", struct.pack(_FLOATS[kind][1], value))[0]
        return Parameter(declared.name, kind, constant(bits))

    def _pointer(self, declared: Any, position: int, array: Array) -> Parameter:
        if declared.annotation.startswith("*"):
            kind = declared.annotation
        elif declared.is_constexpr or declared.annotation_type:
            raise SignatureError(f"{array.name} is an array, but {declared.name} is no pointer")
        else:
            element = self._types.get(array.dtype) if isinstance(array.dtype, str) else array.dtype
            if element is None:  # Only an absent array leaves its type open.
                return _fixed(declared.name, None)
            raw = self._raw_bytes and element.bits == 8
            kind = "*u8" if raw else "*" + compiler.type_name(element)
        return Parameter(
            declared.name,
            kind,
            (("pointer", position, 0),),
            alignment_matters=_specializes(declared),
            replaced_if=_absent(position) if array.optional else (),
        )

    def _scalar(self, declared: Any, position: int, scalar: Scalar) -> Parameter:
        if declared.is_constexpr or scalar.kind in ("str", "dtype"):
            operation, decode = _SCALAR_CONSTANTS[scalar.kind]
            program = ((operation, position, 0),)
            return Parameter(declared.name, "constexpr", program, lambda bits, _: decode(bits))
        if scalar.kind == "float":
            kind = _annotated(declared, _FLOATS, "fp32")
            return Parameter(declared.name, kind, ((_FLOATS[kind][0], position, 0),))
        return self._integer(declared, (("integer", position, 0),), scalar.kind == "bool")

    def _integer(self, declared: Any, program: Program, boolean: bool = False) -> Parameter:
        if declared.is_constexpr:
            return Parameter(declared.name, "constexpr", program, lambda value, _: value)
        kind = _annotated(declared, _INTEGERS, "u1" if boolean else "i64")
        # A stride of 1 is compiled in, or nothing along that axis would be known to be contiguous.
        is_stride = program[-1][0] == "stride" and not declared.do_not_specialize
        return Parameter(
            declared.name,
            kind,
            program if kind == "i64" else (*program, ("within", *_INTEGERS[kind])),
            alignment_matters=_specializes(declared)
            and kind != "u1"
            and program[-1][0] != "constant",
            replaced_if=apply("equal", program, constant(1)) if is_stride else (),
            substitute=1,
        )


def _specializes(declared: Any) -> bool:
    return not (declared.do_not_specialize or declared.do_not_specialize_on_alignment)


def _annotated(declared: Any, allowed: Mapping[str, Any], default: str) -> str:
    if declared.annotation.startswith("*"):
        raise SignatureError(f"{declared.name} is a pointer, but its value is a number")
    kind: str = declared.annotation_type or default
    if kind not in allowed:
        raise SignatureError(f"{declared.name} is {kind}, but its value needs {', '.join(allowed)}")
    return kind

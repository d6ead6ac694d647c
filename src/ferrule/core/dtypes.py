"""Element types, and their names and numbers in other systems.

Every fact comes from `dtypes.csv` beside this file. The native code gets the same rows.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
import os
import re
from collections.abc import Hashable
from typing import Any, Final, TypeAlias, TypeVar, overload

import numpy as np

from ferrule.core import frameworks
from ferrule.core.errors import DTypeError
from ferrule.core.saving import saved_in
from ferrule.core.tracing import traced_as_constant

_T = TypeVar("_T")

SYSTEMS: Final = (
    *("numpy", "torch", "jax", "paddle", "tvm", "dlpack"),
    *("xla", "iree", "te", "paddle_proto", "nccl", "safetensors"),
)
_NUMBERED: Final = ("paddle", "xla", "iree", "te", "paddle_proto", "nccl")
_REQUIRED: Final[Any] = object()


def _read_table() -> dict[str, dict[str, str]]:
    # pathlib and csv would be a tenth of the time that importing Ferrule takes.
    with open(os.path.join(os.path.dirname(__file__), "dtypes.csv")) as file:  # noqa: PTH118, PTH120, PTH123
        header, *rows = (line.split(",") for line in file.read().splitlines())
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


_TABLE: Final = _read_table()


@saved_in("ferrule")
class DType(enum.Enum):
    """An element type. There is one object per type; get it from `ferrule.dtype`."""

    # An enum, because tracers and pickle already treat its members as constants.
    _ignore_ = "_members _index _name"
    _members = vars()
    for _index, _name in enumerate(_TABLE):
        _members[_name] = _index
    __hash__ = object.__hash__

    def __init__(self, index: int) -> None:
        row = _TABLE[self._name_]
        self.bits = int(row["bits"])
        #: Bytes that one element takes on its own.
        self.itemsize = -(-self.bits // 8)
        # Fields of a floating-point format; zero for other types.
        self.exponent_bits = int(row["exponent_bits"] or 0)
        self.mantissa_bits = int(row["mantissa_bits"] or 0)
        self.bias = int(row["bias"] or 0)
        largest = row["max"] or "0"
        self.max = float.fromhex(largest) if "x" in largest else float(largest)
        self.emax = math.frexp(self.max)[1] - 1 if self.max else 0
        #: Elements per byte when packed. Six-bit types keep a byte each.
        self._lanes = 8 // self.bits if self.bits <= 4 else 1
        #: Whether uint8 may stand in, as few frameworks have the type.
        self._byte_carried = self.bits < 8 or self._name_ == "float8_e8m0fnu"

    def nbytes(self, count: int = 1) -> int:
        """Bytes that `count` elements take when packed with no gaps."""
        return -(-count * self.bits // 8)

    def to(self, system: str, default: Any = _REQUIRED) -> Any:
        """This type in `system`: a dtype object, an enum's number, a name or a DLPack triple.

        `ferrule.dtype` lists the systems. If that one lacks the type, this returns `default`, or
        raises DTypeError.
        """
        found = _translate(self, _known_system(system))
        if found is not None:
            return found
        if default is _REQUIRED:
            raise DTypeError(f"{system} has no {self.name}")
        return default

    def as_scale(self) -> DType:
        """The type that a scale stored as this one means: uint8 is E8M0, others are themselves."""
        return DType["float8_e8m0fnu"] if self is DType["uint8"] else self

    def __str__(self) -> str:
        return self._name_

    def __repr__(self) -> str:
        return f"ferrule.dtype({self._name_!r})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # By name. Version 1 saved the row's number, so rows are only ever added at the end.
        return dtype, (self._name_,)


#: A `DType`, a name, or the dtype of any framework.
DTypeLike: TypeAlias = DType | str | Hashable


DTYPES: Final = tuple(DType)
UINT8: Final = DType["uint8"]


class DTypeNames:
    """A framework's dtype objects. Its `naming` module has a subclass."""

    def of(self, value: Any) -> DType | None:
        """The type that one of the framework's objects means."""
        return None

    def to(self, element: DType) -> Any:
        """None where the framework lacks the type."""
        raise NotImplementedError

    def spelling(self, element: DType) -> str | int | None:
        """As `to`, but a name or a number, which needs no import of the framework."""
        raise NotImplementedError


def _names(framework: str) -> DTypeNames:
    return frameworks.load(framework, "naming").DTYPES  # type: ignore[no-any-return]


def lanes(element: DType) -> int:
    """Elements in each byte of a packed array; 1 for types that are not packed."""
    return element._lanes


def byte_carried(element: DType) -> bool:
    """Whether uint8 is accepted where `element` is declared."""
    return element._byte_carried


def column(element: DType, system: str) -> str:
    """The table's entry, empty where `system` lacks the type. It imports no framework."""
    return _TABLE[element.name][system]


def spelling(element: DType, system: str) -> Any:
    """As `element.to(system)`, but a name or a number wherever that would import a framework."""
    if system in frameworks.having("naming"):
        return _names(system).spelling(element)
    return element.name if system == "numpy" else _translate(element, system)


def _known_system(system: str) -> str:
    if system not in SYSTEMS:
        raise DTypeError(f"unknown system {system!r}; the systems are {', '.join(SYSTEMS)}")
    return system


def _translate(element: DType, system: str) -> Any:
    if system in frameworks.having("naming"):
        return _names(system).to(element)
    if system == "numpy":
        if element.name in np.sctypeDict:
            return np.dtype(element.name)
        import ml_dtypes  # Takes most of a second, so it waits until one of its types is needed.

        found = getattr(ml_dtypes, element.name, None)
        return None if found is None else np.dtype(found)
    entry = column(element, system)
    if not entry:
        return None
    if system == "dlpack":
        return int(entry), element.bits, 1
    return entry if system == "safetensors" else int(entry, 0)


_SYNONYMS: Final = {
    "half": "float16",
    "single": "float32",
    "double": "float64",
    "bool_": "bool",
    "short": "int16",
    "long": "int64",
    "chalf": "complex32",
    "cdouble": "complex128",
    "fp4": "float4_e2m1fn",
    "bf16": "bfloat16",
    "c64": "complex64",
    "c128": "complex128",
    "e4m3": "float8_e4m3fn",
    "e8m0": "float8_e8m0fnu",
    "e2m1": "float4_e2m1fn",
    "e2m3": "float6_e2m3fn",
    "e3m2": "float6_e3m2fn",
    "float4_e2m1fn_x2": "float4_e2m1fn",
    "float4_e2m1fnx2": "float4_e2m1fn",
}
# NumPy reads these names as twice as wide.
_NARROW: Final = {"float": "float32", "int": "int32", "cfloat": "complex64"}
_SYNONYMS_IN: Final = {"torch": _NARROW, "paddle": _NARROW}
_AMBIGUOUS: Final = {
    "float": "float32 or float64",
    "int": "int32 or int64",
    "uint": "uint32 or uint64",
    "complex": "complex64 or complex128",
    "byte": "int8 or uint8",
    "fp8": "float8_e4m3fn or float8_e5m2",
    "float8": "float8_e4m3fn or float8_e5m2",
    "fp6": "float6_e2m3fn or float6_e3m2fn",
}
_MODULES: Final = ("torch", "paddle", "np", "numpy", "jnp", "jax.numpy", "ml_dtypes")
_WORDS: Final = {"f": "float", "fp": "float", "i": "int", "s": "int", "u": "uint"}


def from_name(text: str, system: str | None) -> DType | None:
    module, _, name = text.strip().lower().rpartition(".")
    if module and module not in _MODULES:
        return None
    name = _SYNONYMS_IN.get(module or system or "", {}).get(name, name)
    if name in _AMBIGUOUS:
        raise DTypeError(f"{text!r} is ambiguous: say {_AMBIGUOUS[name]}")
    if re.fullmatch(r"[fiu][1248]", name):
        raise DTypeError(f"{text!r} is ambiguous: NumPy counts bytes and others count bits")
    if short := re.fullmatch(r"(fp?|[isu])(16|32|64)", name):
        name = _WORDS[short[1]] + short[2]
    elif small := re.fullmatch(r"(?:fp?([468])_?)?(e\dm\d\w*)", name):
        # A bare E4M3 is the finite kind, as in safetensors, CUDA and Transformer Engine.
        full = _SYNONYMS.get(small[2], "").partition("_")[2] or small[2]
        prefix = f"float{small[1] or ''}"
        name = next((n for n in _TABLE if n.startswith(prefix) and n.endswith(f"_{full}")), name)
    return DType.__members__.get(_SYNONYMS.get(name, name))


def from_number(number: int, system: str) -> DType | None:
    if system == "iree" and number >> 24 == 0x10:
        number += 1 << 24  # IREE's signless integers read as signed.
    return next((d for d in DTYPES if int(column(d, system) or "-1", 0) == number >= 0), None)


def _from_dlpack(code: int, bits: int, count: int) -> DType | None:
    found = next((d for d in DTYPES if d.to("dlpack")[:2] == (code, bits)), None)
    return found if found and count in (1, lanes(found)) else None


def _find(value: Any, system: str | None) -> DType | None:
    if isinstance(value, str):
        if system == "safetensors":
            return next((d for d in DTYPES if value and column(d, system) == value.upper()), None)
        return from_name(str(value), system)
    if isinstance(value, tuple) and len(value) == 3 and system in (None, "dlpack"):
        return _from_dlpack(*value)
    cls: type = type(value)
    if owner := frameworks.owner_of_object(cls):
        return _names(owner).of(value)
    if isinstance(value, type) and issubclass(value, np.generic):
        try:
            value = np.dtype(value)
        except TypeError:  # An abstract type, such as np.floating.
            return None
    if isinstance(value, np.dtype):
        return DType.__members__.get(value.name)
    if isinstance(value, type):
        return from_name(value.__name__, None) if value.__module__ == "builtins" else None
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        if system not in _NUMBERED:
            raise DTypeError(f"the number {value} needs system=, one of {', '.join(_NUMBERED)}")
        return from_number(operator.index(value), system)
    return None


@overload
def dtype(value: DTypeLike, system: str | None = None) -> DType: ...


@overload
def dtype(value: DTypeLike, system: str | None = None, default: _T = ...) -> DType | _T: ...


@saved_in("ferrule")
def dtype(value: DTypeLike, system: str | None = None, default: Any = _REQUIRED) -> Any:
    """The type that `value` means: any framework's dtype, a name, or a number of `system`.

    A name may be in any letter case, and short or qualified: "bf16", "half", "e4m3",
    "torch.float32". Names that differ in meaning from place to place, such as "float" and "i8", are
    refused. The systems are numpy, torch, jax, paddle, tvm, dlpack, xla, iree, te (Transformer
    Engine), paddle_proto, nccl and safetensors, and `ferrule dtypes` prints their table. An unknown
    type raises DTypeError, unless there is a `default`.
    """
    if isinstance(value, DType):
        return value
    name = _name_of(value, system, default is _REQUIRED)
    return getattr(DType, name) if name else default


_find_hashable: Final = functools.lru_cache(maxsize=1024, typed=True)(_find)


@traced_as_constant
def _name_of(value: Any, system: str | None, required: bool) -> str:
    system = system and _known_system(system)
    try:
        found = _find_hashable(value, system)
    except TypeError:
        found = _find(value, system)
    if found is not None:
        return found.name
    if not required:
        return ""
    shown = repr(value) if len(repr(value)) < 80 else f"a {type(value).__name__}"
    where = f" in {system}" if system else ""
    raise DTypeError(f"{shown} is no known dtype{where}; `ferrule dtypes` lists them")

"""Reads a TileLang program's parameters, and the signature that they imply."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from ferrule.core.dtypes import DType, dtype
from ferrule.core.errors import DTypeError, SignatureError

_READ, _WRITE = 1, 2
#: Calls that wrap a load of a buffer, and which of their arguments says what is done with it.
_ACCESS_MASK_AT: Final = {"region": 1, "access_ptr": 2}
_OPERATORS: Final = {"Add": "+", "Sub": "-", "Mul": "*"}


class Parameter(NamedTuple):
    """A buffer or a scalar of the program."""

    name: str
    dtype: DType
    #: In the grammar of signatures; None for a scalar.
    dims: tuple[str, ...] | None = None
    written: bool = False
    output: bool = False
    strided: bool = False
    #: The width of the integers in which the program holds its sizes.
    index_bits: int = 64

    def __str__(self) -> str:
        if self.dims is None:
            kind = "float" if self.dtype.mantissa_bits else "int"
            return f"{self.name}: {'bool' if self.dtype.name == 'bool' else kind}"
        marks = "" if self.output else "mut " * self.written + "strided " * self.strided
        return f"{marks}{self.name}: {self.dtype}[{', '.join(self.dims)}]"


def read_parameters(tvm: Any, program: Any, out_idx: int | Sequence[int] | None) -> list[Parameter]:
    """In the program's order. A buffer that is written and never read is an output."""
    outputs = _chosen_outputs(program, out_idx)
    access = _accesses(tvm.tirx, program)
    parameters = []
    for index, variable in enumerate(program.params):
        buffer = program.buffer_map.get(variable)
        if buffer is None:
            parameters.append(Parameter(_identifier(variable.name), _dtype(variable)))
            continue
        mask = access.get(buffer.data, 0)
        output = mask == _WRITE if outputs is None else index in outputs
        sizes = (*buffer.shape, *buffer.strides)
        free_strides = {s for s in buffer.strides if isinstance(s, tvm.tirx.Var)} - {*buffer.shape}
        parameters.append(
            Parameter(
                _identifier(buffer.name),
                _dtype(buffer),
                tuple(_dim(tvm, size) for size in buffer.shape),
                written=output or bool(mask & _WRITE),
                output=output,
                strided=len(free_strides) == len(buffer.shape) > 0,
                index_bits=32 if any(str(size.dtype) == "int32" for size in sizes) else 64,
            )
        )
    return parameters


def declaration(program: Any, parameters: Sequence[Parameter], name: str | None) -> str:
    """The signature's text. Most programs are called main, so the namespace tells them apart."""
    if name is None:
        digest = hashlib.sha256(f"{program.script()}{parameters}".encode()).hexdigest()[:8]
        name = f"tilelang_{digest}::{_identifier(program.attrs['global_symbol'])}"
    inputs = ", ".join(str(p) for p in parameters if not p.output)
    outputs = ", ".join(str(p) for p in parameters if p.output)
    return f"{name}({inputs}) -> ({outputs})"


def _identifier(name: str) -> str:
    word = re.sub(r"\W", "_", str(name), flags=re.ASCII)
    return "out_" if word == "out" else word  # Calls take their outputs by that keyword.


def _dtype(value: Any) -> DType:
    found = dtype(str(value.dtype), default=None)
    if found is None:
        raise DTypeError(f"the parameter {value.name} is a {value.dtype}, which no array can hold")
    return found


def _chosen_outputs(program: Any, out_idx: int | Sequence[int] | None) -> set[int] | None:
    chosen = program.attrs.get("tilelang_out_idx") if out_idx is None else out_idx
    if chosen is None:
        return None
    count = len(program.params)
    indices = [chosen] if isinstance(chosen, int) else [int(index) for index in chosen]
    for index in indices:
        if not -count <= index < count or program.params[index] not in program.buffer_map:
            raise SignatureError(f"out_idx {index} is not a buffer of the program")
    return {index % count for index in indices}


def _accesses(tirx: Any, program: Any) -> dict[Any, int]:
    """What is done with the memory behind each buffer. A use that is not understood does both."""
    loads: dict[Any, int] = {}
    access: dict[Any, int] = {}

    def note(memory: Any, mask: int) -> None:
        access[memory] = access.get(memory, 0) | mask

    def visit(node: Any) -> None:
        if isinstance(node, tirx.BufferStore):
            note(node.buffer.data, _WRITE)
        elif isinstance(node, tirx.BufferLoad):
            loads.setdefault(node, _READ)
        elif isinstance(node, tirx.Call):
            call = getattr(node.op, "name", "").rpartition(".")[2]
            if call in _ACCESS_MASK_AT and isinstance(node.args[0], tirx.BufferLoad):
                loads[node.args[0]] = int(node.args[_ACCESS_MASK_AT[call]])
            elif call == "address_of" and isinstance(node.args[0], tirx.BufferLoad):
                loads[node.args[0]] = _READ | _WRITE
            elif call == "tvm_access_ptr":
                note(node.args[1], int(node.args[4]))
            else:
                for argument in node.args:
                    if isinstance(argument, tirx.Var):
                        note(argument, _READ | _WRITE)

    tirx.stmt_functor.post_order_visit(program.body, visit)
    for load, mask in loads.items():
        note(load.buffer.data, mask)
    return access


def _dim(tvm: Any, size: Any, *, nested: bool = False) -> str:
    kind = type(size).__name__
    if kind == "IntImm":
        return str(size.value) if size.value >= 0 else f"(0 - {-size.value})"
    if isinstance(size, tvm.tirx.Var):
        return _identifier(size.name)
    if kind == "Cast":
        return _dim(tvm, size.value, nested=nested)
    if kind in _OPERATORS:
        left, right = (_dim(tvm, side, nested=True) for side in (size.a, size.b))
        text = f"{left} {_OPERATORS[kind]} {right}"
        return f"({text})" if nested else text
    if kind == "FloorDiv":
        # A signature's `/` must be exact, and a // b is cdiv(a - b + 1, b).
        numerator = tvm.arith.Analyzer().simplify(size.a - size.b + 1)
        return f"cdiv({_dim(tvm, numerator)}, {_dim(tvm, size.b)})"
    raise SignatureError(f"a signature cannot express the buffer size {size}")

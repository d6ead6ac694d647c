"""Lowers a signature to the numbers that the native checks read (native/call/plan.h)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple

from ferrule.core.devices import Device, from_dlpack
from ferrule.core.dtypes import DTYPES, DType
from ferrule.core.native import extension
from ferrule.signature.syntax import (
    SCALAR_KINDS,
    Array,
    Dim,
    Expression,
    Scalar,
    Signature,
    names_in,
)

_OPERATORS: Final = ("number", "name", "+", "-", "*", "/", "cdiv", "align")
_KINDS: Final = ("array", *SCALAR_KINDS)


class Resolved(NamedTuple):
    """An implementation that is ready for one device and one set of types."""

    #: A native function's capsule, or a Python callable.
    entry: object
    #: What it takes, as the native call numbers them: parameters, then dims.
    order: list[int]
    #: What `entry` was taken from, which must live as long.
    source: object


def dim_names(signature: Signature) -> list[str]:
    """The named dims, in the order of their native slots."""
    arrays = (*signature.arrays, *signature.outputs)
    return list(dict.fromkeys(n for a in arrays for dim in a.dims for n in names_in(dim)))


def make_plan(
    name: str,
    signature: Signature,
    resolve: Callable[[Device, Mapping[str, DType]], Resolved],
    make_error: Callable[[bytes, bytes, bytes], BaseException],
) -> Any:
    """The native checked call. XLA finds it by `name` only after its `publish()`.

    `resolve(device, types)` gives the implementation;
    `make_error(kind, message, backtrace)` gives the exception for a failed one.
    """
    dims = dim_names(signature)
    variables = [variable for variable, _ in signature.type_variables]
    groups = list(dict.fromkeys(a.group for a in signature.arrays if a.group is not None))

    def postfix(dim: Dim) -> list[tuple[int, int]]:
        if isinstance(dim, Expression):
            return [*postfix(dim.left), *postfix(dim.right), (_OPERATORS.index(dim.operator), 0)]
        return [(1, dims.index(dim)) if isinstance(dim, str) else (0, dim)]

    def slot(names: list[str], wanted: object) -> int:
        return names.index(wanted) if wanted in names else -1

    def lower(p: Array | Scalar) -> tuple[Any, ...]:
        if isinstance(p, Scalar):
            where = (-1, slot(variables, p.name), slot(dims, p.name), -1, 0)
            return p.name, _KINDS.index(p.kind), p.default, where, (False,) * 4, []
        fixed = p.dtype.value if isinstance(p.dtype, DType) else -1
        where = (fixed, slot(variables, p.dtype), -1, slot(groups, p.group), p.group_at)
        flags = (p.mut, p.strided, p.optional, p.scratch)
        return p.name, 0, None, where, flags, [postfix(dim) for dim in p.dims]

    def resolve_numbers(device_type: int, index: int, types: tuple[DType | None, ...]) -> Resolved:
        fixed = {name: found for name, found in zip(variables, types, strict=True) if found}
        return resolve(from_dlpack(device_type, index), fixed)

    masks = [sum(1 << d.value for d in types or DTYPES) for _, types in signature.type_variables]
    parameters = [lower(p) for p in (*signature.inputs, *signature.outputs)]
    return extension.Plan(
        name, parameters, len(signature.inputs), masks, resolve_numbers, make_error
    )

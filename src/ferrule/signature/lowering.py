"""Lowers a signature to the numbers that the native checks read (native/call/plan.h)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple

from ferrule.core.devices import Device, from_dlpack
from ferrule.core.dtypes import DTYPES, DType
from ferrule.core.native import extension
from ferrule.signature.expressions import (
    COMPARISONS,
    FUNCTIONS,
    SIZE,
    Constraint,
    Dim,
    Expression,
    names_in,
)
from ferrule.signature.syntax import SCALAR_KINDS, Array, Scalar, Signature

_OPERATORS: Final = (
    "number",
    "name",
    SIZE,
    "+",
    "-",
    "*",
    "/",
    "//",
    "%",
    *FUNCTIONS,
    *COMPARISONS,
)
_KINDS: Final = ("array", *SCALAR_KINDS)


class Resolved(NamedTuple):
    """An implementation that is ready for one device and one set of types."""

    #: A native function's capsule, or a Python callable.
    entry: object
    #: What it takes, as the native call numbers them: parameters, then dims.
    order: list[int]
    #: What `entry` was taken from, which must live as long.
    source: object
    #: Gets a Python callable's arguments and what it returned, until it answers true.
    on_result: Callable[[tuple[Any, ...], Any], bool]


def dim_names(signature: Signature) -> list[str]:
    """The named dims, in the order of their native slots."""
    dims = [dim for array in (*signature.arrays, *signature.outputs) for dim in array.dims]
    dims += [dim for constraint in signature.constraints for dim in constraint.operands]
    return list(dict.fromkeys(name for dim in dims for name in names_in(dim)))


def _as_expression(constraint: Constraint) -> Dim:
    """One that is not 0 where the constraint holds. A native comparison gives 0 or 1."""
    first, *others = constraint.operands
    if constraint.is_membership:
        joint, tests = "+", [Expression("==", first, other) for other in others]
    else:
        joint, tests = "*", [*map(Expression, constraint.operators, constraint.operands, others)]
    return functools.reduce(functools.partial(Expression, joint), tests)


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

    declared = (*signature.inputs, *signature.outputs)
    lists = [p.name for p in declared if isinstance(p, Array) and p.is_list]

    def postfix(dim: Dim) -> list[tuple[int, int]]:
        if isinstance(dim, Expression):
            return [*postfix(dim.left), *postfix(dim.right), (_OPERATORS.index(dim.operator), 0)]
        if isinstance(dim, str):
            return [(2, 0) if dim == SIZE else (1, dims.index(dim))]
        return [(0, dim)]

    def slot(names: list[str], wanted: object) -> int:
        return names.index(wanted) if wanted in names else -1

    def lower(p: Array | Scalar) -> tuple[Any, ...]:
        if isinstance(p, Scalar):
            where = (-1, slot(variables, p.name), -1, 0, -1, -1, p.length or -1)
            flags, fixes = (False, False, p.optional, False), [slot(dims, n) for n in p.dim_names]
            return p.name, _KINDS.index(p.kind), p.default, where, flags, fixes, []
        fixed = p.dtype.value if isinstance(p.dtype, DType) else -1
        condition = signature.position(p.condition) if p.condition else -1
        shape = (slot(groups, p.group), p.group_at, slot(lists, p.name))
        where = (fixed, slot(variables, p.dtype), *shape, condition, -1)
        flags = (p.mut, p.strided, p.optional, p.scratch)
        fixes = [slot(dims, p.length_name)] if p.is_list else []
        return p.name, 0, None, where, flags, fixes, [*map(postfix, p.dims)]

    def of_items(names: list[str]) -> int:
        return sum(1 << i for i, name in enumerate(names) if name in signature.item_names)

    def resolve_numbers(device_type: int, index: int, types: tuple[DType | None, ...]) -> Resolved:
        fixed = {name: found for name, found in zip(variables, types, strict=True) if found}
        return resolve(from_dlpack(device_type, index), fixed)

    masks = [sum(1 << d.value for d in types or DTYPES) for _, types in signature.type_variables]
    rules = (
        [
            (i, dim, dims.index(found), postfix(value))
            for i, dim, found, value in signature.solutions
        ],
        [postfix(_as_expression(constraint)) for constraint in signature.constraints],
        of_items(dims),
        of_items(groups),
    )
    parameters, input_count = [*map(lower, declared)], len(signature.inputs)
    return extension.Plan(name, parameters, input_count, masks, rules, resolve_numbers, make_error)

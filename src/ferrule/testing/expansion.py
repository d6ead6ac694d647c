"""A signature with its lists written out, so that a check meets single arrays alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ferrule.signature.expressions import Dim, substitute
from ferrule.signature.nesting import SINGLE, Nesting
from ferrule.signature.syntax import Array, Scalar, Signature

_P = TypeVar("_P", bound=Array | Scalar)


def origin(name: str) -> str:
    """The declared name behind one such as "xs#2"."""
    return name.partition("#")[0]


def item_of(name: str) -> int:
    return int(name.partition("#")[2] or 0)


class Expansion:
    def __init__(self, declared: Signature, length: int) -> None:
        self.declared, self.length = declared, length
        lengths = {array.length_name: length for array in declared.arrays if array.is_list}
        self._names: list[dict[str, Dim]] = [
            {**lengths, **{name: f"{name}#{item}" for name in declared.item_names}}
            for item in range(max(length, 1))
        ]
        constraints = {
            one._replace(operands=tuple(substitute(dim, names) for dim in one.operands)): None
            for one in declared.constraints
            for names in self._names
            if length or declared.item_names.isdisjoint(one.names)
        }
        self.signature = replace(
            declared,
            inputs=self._written_out(declared.inputs),
            outputs=self._written_out(declared.outputs),
            constraints=tuple(constraints),
        )

    def nest(self, parameters: Sequence[Array | Scalar], values: Sequence[Any]) -> list[Any]:
        """One value for each of the declared `parameters`. A list of Nones is an absent list."""
        nested = self._nesting(parameters).nest(values)
        return [
            None if _is_list(p) and value and value[0] is None else value
            for p, value in zip(parameters, nested, strict=True)
        ]

    def flatten(self, parameters: Sequence[Array | Scalar], values: Sequence[Any]) -> list[Any]:
        return self._nesting(parameters).flatten(values)

    def _nesting(self, parameters: Sequence[Array | Scalar]) -> Nesting:
        return Nesting(tuple(self.length if _is_list(p) else SINGLE for p in parameters))

    def _written_out(self, parameters: Sequence[_P]) -> tuple[_P, ...]:
        found: list[Any] = []
        for p in parameters:
            if not isinstance(p, Array):
                found.append(p)
                continue
            for item, names in enumerate(self._names[: self.length if p.is_list else 1]):
                name = f"{p.name}#{item}" if p.is_list else p.name
                dims = tuple(substitute(dim, names) for dim in p.dims)
                group = p.group and str(names.get(p.group, p.group))
                found.append(replace(p, name=name, dims=dims, group=group, is_list=False))
        return tuple(found)


def _is_list(parameter: Array | Scalar) -> bool:
    return isinstance(parameter, Array) and parameter.is_list

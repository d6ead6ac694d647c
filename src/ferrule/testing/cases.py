"""One call of a kernel that is being checked."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.signature.binding import ArraySpec
from ferrule.signature.syntax import Array, Signature
from ferrule.testing.arrays import Values
from ferrule.testing.expansion import Expansion, origin


@dataclasses.dataclass(frozen=True)
class Case:
    """One call. Its arrays are contiguous, with an array element for each logical one."""

    expansion: Expansion
    #: One for each argument: an array, None or a scalar.
    values: tuple[Any, ...]
    #: For each array argument and output, by name.
    specs: Mapping[str, ArraySpec]
    #: The value of each dim, axis group, type variable and scalar.
    named: Mapping[str, Any]
    #: How its arrays are to lie in memory, where the signature allows that.
    layout: str = "contiguous"
    #: The declared names of the optional arrays and outputs that it leaves out.
    absent: frozenset[str] = frozenset()

    @property
    def signature(self) -> Signature:
        """With the lists written out."""
        return self.expansion.signature

    @property
    def results(self) -> list[Array]:
        """What the call returns, other than None."""
        return [*filter(self.has, self.signature.results)]

    @property
    def empty(self) -> bool:
        has_no_items = self.expansion.length == 0 and not self.expansion.declared.is_flat
        return has_no_items or any(0 in spec.shape for spec in self.specs.values())

    def arrays(self) -> Iterator[tuple[int, Array, Values]]:
        """The arrays that are present, each after its position and its declaration."""
        for index, (parameter, value) in enumerate(
            zip(self.signature.inputs, self.values, strict=True)
        ):
            if isinstance(parameter, Array) and value is not None:
                yield index, parameter, value

    def has(self, parameter: Array) -> bool:
        return origin(parameter.name) not in self.absent

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        """`values`, which are like the case's own, with the items of each list together."""
        inputs = self.expansion.declared.inputs
        pairs = zip(inputs, self.expansion.nest(inputs, values), strict=True)
        return [None if p.name in self.absent else value for p, value in pairs]

    def flat_results(self, results: Sequence[Any]) -> list[Any]:
        """One for each of `self.results`, from one for each declared result."""
        flat = self.expansion.flatten(self.expansion.declared.results, results)
        return [r for p, r in zip(self.signature.results, flat, strict=True) if self.has(p)]

    def layout_of(self, parameter: Array) -> str:
        written = parameter.mut or parameter in self.signature.outputs
        allowed = self.layout == "unaligned" or (parameter.strided and self.layout != "broadcast")
        return self.layout if allowed or not written else "contiguous"

    def with_arrays(self, arrays: Mapping[int, Values]) -> Case:
        values = tuple(arrays.get(index, value) for index, value in enumerate(self.values))
        return dataclasses.replace(self, values=values)

    def __str__(self) -> str:
        shown = [
            f"{p.name}: {value.dtype}{list(value.shape)}"
            if isinstance(value, np.ndarray)
            else f"{p.name}={value}"
            for p, value in zip(self.signature.inputs, self.values, strict=True)
        ]
        return ", ".join(shown) + ("" if self.layout == "contiguous" else f" ({self.layout})")

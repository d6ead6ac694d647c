"""A call's arrays as one flat list, which is all that autograd, vmap and compilers take."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, NamedTuple

from ferrule.signature.syntax import Array, Scalar

#: As a length: an array that is in no list.
SINGLE: Final = -1


class Nesting(NamedTuple):
    """How a call's arrays belong to its arguments, or to its results."""

    #: For each: the length of its list, `SINGLE`, or None for a scalar and for an absent array.
    lengths: tuple[int | None, ...]

    @classmethod
    def of(cls, parameters: Sequence[Array | Scalar], values: Sequence[Any]) -> Nesting:
        lengths = [
            None if v is None or isinstance(p, Scalar) else len(v) if p.is_list else SINGLE
            for p, v in zip(parameters, values, strict=True)
        ]
        return cls(tuple(lengths))

    @property
    def positions(self) -> list[int]:
        """For each array, the position of what it belongs to."""
        return [i for i, length in enumerate(self.lengths) for _ in range(abs(length or 0))]

    def flatten(self, values: Sequence[Any]) -> list[Any]:
        """None stands for each item of a list that is None here."""
        arrays = []
        for length, value in zip(self.lengths, values, strict=True):
            if length == SINGLE:
                arrays.append(value)
            elif length:
                arrays += [None] * length if value is None else value
        return arrays

    def nest(self, arrays: Iterable[Any], others: Sequence[Any] | None = None) -> list[Any]:
        """Undoes `flatten`. What has no arrays is taken from `others`, or is None."""
        remaining, values = iter(arrays), [*(others or [None] * len(self.lengths))]
        for position, length in enumerate(self.lengths):
            if length == SINGLE:
                values[position] = next(remaining)
            elif length is not None:
                values[position] = [*itertools.islice(remaining, length)]
        return values


def map_arrays(function: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    """`values` are each an array, a list of them or None."""
    return [
        None if v is None else [*map(function, v)] if isinstance(v, list) else function(v)
        for v in values
    ]


def arrays_in(values: Iterable[Any]) -> list[Any]:
    """The arrays among values that are each an array, a list of them or None."""
    lists = (value if isinstance(value, list) else [value] for value in values)
    return [array for arrays in lists for array in arrays if array is not None]

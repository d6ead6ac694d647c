"""Notices a Python implementation that returns its output instead of writing it."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from ferrule.signature.syntax import Signature


class IgnoredResultCheck:
    """Warns once if a Python implementation returns an array in place of writing it."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self._has_warned = signature, False

    def __call__(self, arguments: tuple[Any, ...], returned: Any) -> bool:
        """False until a call has shown what the implementation does."""
        written = [array for array in _arrays_in(arguments) if array.flags.writeable]
        if not any(array.size for array in written):
            return False

        results = _arrays_in([returned])
        pairs = [*itertools.product(results, written)]
        if self._has_warned or any(np.may_share_memory(*pair) for pair in pairs):
            return True
        if copied := [array for result, array in pairs if _holds(array, result)]:
            return any(array.any() for array in copied)  # New memory often holds zeros.
        if results:
            self._has_warned = True
            names = " and ".join(result.name for result in self._signature.results)
            warnings.warn(
                f"{self._signature.short_name}: the implementation returned a new array, which is "
                f"ignored; it has to write into {names}, as with `[...] =` or `out=`",
                stacklevel=3,
            )
        return True


def _holds(array: Any, result: Any) -> bool:
    """Whether `array` is what assigning `result` to it gives."""
    if result.size != array.size or result.dtype.kind in "OSU":
        return False
    with np.errstate(all="ignore"):
        values = result if np.iscomplexobj(array) else result.real
        return bool(values.astype(array.dtype).tobytes() == array.tobytes())


def _arrays_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, tuple | list):
            found += _arrays_in(value)
        elif isinstance(value, np.ndarray | np.generic):
            found.append(value)
    return found

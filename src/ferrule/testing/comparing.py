"""The reference's answers, and whether a kernel's agree with them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from ferrule.core.dtypes import DType, byte_carried
from ferrule.core.errors import Code, Error
from ferrule.testing.arrays import Values, decode, is_complex, is_float
from ferrule.testing.cases import Case

#: Types of eight bits or fewer are to be rounded once, from a float32 result.
_RTOL: Final = {"float64": 1e-9, "complex128": 1e-9, "float16": 2e-3, "bfloat16": 1.6e-2}
_FLOAT32_RTOL: Final = 3e-5


class CheckError(Error, AssertionError):
    """`ferrule.testing.check` found a fault in the kernel."""

    code = Code.FAILED_PRECONDITION


class Fault(Exception):
    """What is wrong, before `as_check_error` says where."""


@contextlib.contextmanager
def as_check_error(case: Case, where: str) -> Iterator[None]:
    """Turns a Fault, or an exception of the kernel's, into a CheckError that names the case."""
    try:
        yield
    except CheckError:
        raise
    except Exception as error:
        ours = isinstance(error, Fault)
        problem = error if ours else f"the call raised {type(error).__name__}: {error}"
        raise CheckError(
            f"{case.signature.short_name}: {problem}\n  in: {where}\n  case: {case}"
        ) from (None if ours else error)


class Reference(NamedTuple):
    """The caller's function, which takes a kernel's arguments and returns its results."""

    function: Callable[..., Any]
    widen: bool

    def __call__(self, case: Case) -> list[Values]:
        """One array for each of the case's results."""
        values, declared = list(case.values), case.expansion.declared
        for index, parameter, array in case.arrays():
            element = case.specs[parameter.name].dtype
            widened = self.widen and (is_float(element) or is_complex(element))
            values[index] = _wide(array) if widened else array.copy()
        label, arguments = declared.short_name, case.arguments(values)
        try:
            with warnings.catch_warnings(action="ignore"):
                returned = self.function(*arguments)
        except Exception as error:
            raise Error(f"{label}: the reference raised {error!r}\n  case: {case}") from error
        last = (declared.returned or declared.results)[-1:]
        is_one = len(declared.returned or declared.results) == 1
        is_one_list = is_one and last[0].is_list and isinstance(returned, list)
        found = (
            list(returned) if isinstance(returned, tuple | list) and not is_one_list else [returned]
        )
        if returned is None and not (is_one and declared.returned):
            found = []
        if len(found) == len(declared.returned):  # It changed its `mut` arrays in place.
            found[:0] = [arguments[position] for position in declared.mut_positions]
        if len(found) != len(declared.results):
            raise Error(
                f"{label}: the reference is expected to return {len(declared.results)} arrays, "
                f"but returned {len(found)}"
            )
        for p, items in zip(declared.results, found, strict=True):
            if p.is_list and items is not None and len(items) != case.expansion.length:
                raise Error(
                    f"{label}: the reference's {p.name} has {len(items)} items\n  case: {case}"
                )
        pairs = zip(case.results, case.flat_results(found), strict=True)
        return [self._checked(case, p.name, array) for p, array in pairs]

    def _checked(self, case: Case, name: str, result: Any) -> Values:
        element, shape, _ = case.specs[name]
        array = decode(np.asarray(result), element)
        if array.shape != shape:
            raise Error(
                f"{case.signature.short_name}: the reference's {name} is expected to have the "
                f"shape {shape}, but has {array.shape}\n  case: {case}"
            )
        return array


class Tolerance(NamedTuple):
    """None stands for a default that suits the type."""

    rtol: float | None
    atol: float | None

    def compare(
        self,
        case: Case,
        actual: Sequence[Values],
        expected: Sequence[Values],
        other: str = "the reference",
    ) -> None:
        """Raises a Fault unless each result agrees. They may have leading axes of a vmap."""
        names = [parameter.name for parameter in case.results]
        narrow = any(is_float(s.dtype) and s.dtype.bits < 64 for s in case.specs.values())
        for name, found, wanted in zip(names, actual, expected, strict=True):
            element = case.specs[name].dtype
            found = decode(found, element)
            if (found.dtype, found.shape) != (element.to("numpy"), wanted.shape):
                raise Fault(
                    f"{name} is expected to be {element}{list(wanted.shape)}, "
                    f"but is {found.dtype}{list(found.shape)}"
                )
            least = _FLOAT32_RTOL if narrow else 0.0
            rtol = max(_RTOL.get(element.name, _FLOAT32_RTOL), least)
            report(name, self._agreement(found, wanted, element, rtol), found, wanted, other)

    def _agreement(self, found: Values, wanted: Values, element: DType, rtol: float) -> Values:
        inexact = is_float(element) or is_complex(element)
        if not inexact and self == (None, None):
            plain = np.int64 if byte_carried(element) else None
            return np.asarray(np.asarray(found, plain) == wanted)
        rtol = (rtol if inexact else 0.0) if self.rtol is None else self.rtol
        actual, exact = _wide(found), _wide(wanted)
        with np.errstate(all="ignore"):
            # A small value may be the difference of typical ones, and carries their errors.
            atol = rtol * typical_size(exact) if self.atol is None else self.atol
            allowed = np.where(np.isfinite(exact), atol + rtol * np.abs(exact), 0)
            agree = (np.abs(actual - exact) <= allowed) | (actual == exact)
            if is_float(element):
                low, nearest, high = (
                    _wide(np.asarray(exact + sign * allowed).astype(found.dtype))
                    for sign in (-1, 0, 1)
                )
                agree |= (low <= actual) & (actual <= high)
                exact = nearest  # A type with no infinity rounds an overflow to NaN.
        return np.asarray(agree | (np.isnan(actual) & np.isnan(exact)))


def typical_size(values: Values) -> float:
    """The median magnitude, which a few huge values such as a mask's do not move."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes)) if sizes.size else 0.0


def report(name: str, agree: Values, found: Values, wanted: Values, other: str) -> None:
    """Raises a Fault that shows the first disagreement, if there is one."""
    if not agree.all():
        at = tuple(map(int, np.argwhere(~agree)[0]))
        raise Fault(
            f"{name} differs from {other} in {np.count_nonzero(~agree)} of {agree.size} values; "
            f"at {list(at)} it is {found[at]}, but is expected to be {wanted[at]}"
        )


def _wide(array: Values) -> Values:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)

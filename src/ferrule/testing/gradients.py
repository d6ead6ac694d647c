"""The reference's derivatives, by finite differences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from ferrule.core.dtypes import DType
from ferrule.signature.binding import ArraySpec
from ferrule.signature.syntax import Array
from ferrule.testing.arrays import Values, is_float, random_values
from ferrule.testing.cases import Case
from ferrule.testing.comparing import Fault, Reference, typical_size
from ferrule.testing.expansion import origin

# Large enough for a reference that computes in float32.
_STEP: Final = 2.0**-10
_SAMPLES: Final = 64
_RTOL: Final = {"float16": 2e-2, "bfloat16": 8e-2}
_FLOAT32_RTOL: Final = 3e-3
_FLOAT32_EPSILON: Final = 2.0**-23


def differentiable(element: DType) -> bool:
    return is_float(element) and element.bits >= 16


def _live_inputs(case: Case, names: Sequence[str]) -> list[tuple[int, Array, Values]]:
    return [
        (index, p, array)
        for index, p, array in case.arrays()
        if origin(p.name) in names and differentiable(case.specs[p.name].dtype)
    ]


def _live_results(case: Case) -> dict[int, ArraySpec]:
    specs = {index: case.specs[p.name] for index, p in enumerate(case.results) if not p.aux}
    return {index: spec for index, spec in specs.items() if differentiable(spec.dtype)}


def _compare(what: str, element: DType, found: Values, slopes: _Slopes, noise: float) -> None:
    wanted = (slopes.left + slopes.right) / 2
    rtol, tried = _RTOL.get(element.name, _FLOAT32_RTOL), found.reshape(-1)[slopes.indices]
    # At a kink, anything between the two sides is right.
    allowed = np.abs(slopes.right - wanted) + rtol * (np.abs(wanted) + typical_size(wanted))
    wrong = np.isfinite(wanted) & ~(np.abs(tried - wanted) <= allowed + noise)
    if wrong.any():
        first = int(np.argmax(wrong))
        at = [int(i) for i in np.unravel_index(slopes.indices[first], found.shape)]
        raise Fault(
            f"the {what} of {slopes.name} differs from the reference's in {wrong.sum()} "
            f"of {wrong.size} values tried; at {at} it is {tried[first]:.6g}, but is "
            f"expected to be {wanted[first]:.6g}"
        )


def _noise(values: Values) -> float:
    return _FLOAT32_EPSILON * typical_size(values) / _STEP * 8


class _Slopes(NamedTuple):
    """Derivatives for some elements of one array, from the left and from the right."""

    name: str
    indices: Values
    left: Values
    right: Values


class Gradients:
    """The gradient of `sum(result * cotangent)`, over the results that have a float type."""

    def __init__(
        self, case: Case, reference: Reference, names: Sequence[str], rng: np.random.Generator
    ) -> None:
        self._case = case
        self._reference = reference
        #: By the result's position.
        self.cotangents = {
            index: random_values(rng, spec.shape, spec.dtype)
            for index, spec in _live_results(case).items()
        }
        inputs = _live_inputs(case, names)
        #: Of the arguments that have a gradient.
        self.positions = [index for index, _, _ in inputs]
        self._center = self._terms(case)
        self._slopes = [self._measure(index, p.name, array, rng) for index, p, array in inputs]

    def compare(self, gradients: Sequence[Values | None]) -> None:
        """Takes one for each of `positions`. None counts as zeros, as it does in training."""
        for slopes, gradient in zip(self._slopes, gradients, strict=True):
            element, shape, _ = self._case.specs[slopes.name]
            whole = np.zeros(shape) if gradient is None else gradient.astype(np.float64)
            _compare("gradient", element, whole, slopes, _noise(self._center))

    def _terms(self, case: Case) -> Values:
        results = self._reference(case)
        terms = [
            (results[index].astype(np.float64) * cotangent.astype(np.float64)).reshape(-1)
            for index, cotangent in self.cotangents.items()
        ]
        return np.concatenate([np.zeros(0), *terms])

    def _measure(self, index: int, name: str, array: Values, rng: np.random.Generator) -> _Slopes:
        indices = np.sort(rng.choice(array.size, min(array.size, _SAMPLES), replace=False))
        start = array.astype(np.float64) if self._reference.widen else array

        def slope(at: int, sign: int) -> float:
            moved = start.copy()
            old = float(start.flat[at])
            moved.flat[at] = old + sign * _STEP * max(1.0, abs(old))
            change = (self._terms(self._case.with_arrays({index: moved})) - self._center).sum()
            return float(change / (float(moved.flat[at]) - old))

        with np.errstate(all="ignore"):
            left, right = (np.array([slope(at, sign) for at in indices]) for sign in (-1, 1))
        return _Slopes(name, indices, left, right)


class Tangents:
    """The derivative of each result along one random direction of the inputs."""

    def __init__(
        self, case: Case, reference: Reference, names: Sequence[str], rng: np.random.Generator
    ) -> None:
        self._case, inputs = case, _live_inputs(case, names)
        #: By the argument's position.
        self.direction = {
            index: random_values(rng, array.shape, case.specs[p.name].dtype)
            for index, p, array in inputs
        }
        #: Of the results that have a tangent.
        self.positions = [*_live_results(case)]

        def at(step: float) -> list[Values]:
            moved = {
                i: (a + step * self.direction[i].astype(np.float64)).astype(
                    np.float64 if reference.widen else a.dtype
                )
                for i, _, a in inputs
            }
            return [r.astype(np.float64).ravel() for r in reference(case.with_arrays(moved))]

        self._before, self._center, self._after = at(-_STEP), at(0), at(_STEP)

    def compare(self, tangents: Sequence[Values | None]) -> None:
        """Takes one for each of `positions`. None counts as zeros."""
        for index, tangent in zip(self.positions, tangents, strict=True):
            name, center = self._case.results[index].name, self._center[index]
            element, shape, _ = self._case.specs[name]
            left, right = (
                (center - self._before[index]) / _STEP,
                (self._after[index] - center) / _STEP,
            )
            found = np.zeros(shape) if tangent is None else tangent.astype(np.float64)
            slopes = _Slopes(name, np.arange(center.size), left, right)
            _compare("tangent", element, found, slopes, _noise(center))

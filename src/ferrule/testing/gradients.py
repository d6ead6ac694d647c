"""The reference's gradient, by finite differences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from ferrule.core.dtypes import DType
from ferrule.testing.arrays import Values, is_float, random_values
from ferrule.testing.cases import Case
from ferrule.testing.comparing import Fault, Reference, typical_size

# Large enough for a reference that computes in float32.
_STEP: Final = 2.0**-10
_SAMPLES: Final = 64
_RTOL: Final = {"float16": 2e-2, "bfloat16": 8e-2}
_FLOAT32_RTOL: Final = 3e-3
_FLOAT32_EPSILON: Final = 2.0**-23


def differentiable(element: DType) -> bool:
    return is_float(element) and element.bits >= 16


class _Slopes(NamedTuple):
    """Derivatives for some elements of one input, from the left and from the right."""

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
        specs = [case.specs[p.name] for p in case.signature.returned]
        #: By the result's position.
        self.cotangents = {
            index: random_values(rng, spec.shape, spec.dtype)
            for index, spec in enumerate(specs)
            if differentiable(spec.dtype)
        }
        inputs = [
            (i, p, a)
            for i, p, a in case.arrays()
            if p.name in names and differentiable(case.specs[p.name].dtype)
        ]
        #: Of the arguments that have a gradient.
        self.positions = [index for index, _, _ in inputs]
        self._center = self._terms(case)
        self._slopes = [self._measure(index, p.name, array, rng) for index, p, array in inputs]

    def compare(self, gradients: Sequence[Values | None]) -> None:
        """Takes one for each of `positions`. None counts as zeros, as it does in training."""
        noise = _FLOAT32_EPSILON * typical_size(self._center) / _STEP * 8
        for slopes, gradient in zip(self._slopes, gradients, strict=True):
            element, shape, _ = self._case.specs[slopes.name]
            whole = np.zeros(shape) if gradient is None else gradient.astype(np.float64)
            found = whole.reshape(-1)[slopes.indices]
            wanted = (slopes.left + slopes.right) / 2
            rtol = _RTOL.get(element.name, _FLOAT32_RTOL)
            # At a kink, anything between the two sides is right.
            allowed = np.abs(slopes.right - wanted) + rtol * (np.abs(wanted) + typical_size(wanted))
            wrong = np.isfinite(wanted) & ~(np.abs(found - wanted) <= allowed + noise)
            if wrong.any():
                first = int(np.argmax(wrong))
                at = [int(i) for i in np.unravel_index(slopes.indices[first], shape)]
                raise Fault(
                    f"the gradient of {slopes.name} differs from the reference's in {wrong.sum()} "
                    f"of {wrong.size} values tried; at {at} it is {found[first]:.6g}, but is "
                    f"expected to be {wanted[first]:.6g}"
                )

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

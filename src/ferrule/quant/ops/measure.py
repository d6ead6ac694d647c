"""How far an approximation lies from its original."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant.ops.operation import ANY_FLOAT, Operation


class ErrorStats(NamedTuple):
    """The sums and the largest error cover the elements that are finite on both sides."""

    #: The sum of the original's squares.
    signal: float = 0.0
    #: The sum of the squared differences.
    noise: float = 0.0
    #: How many elements are NaN or Inf on either side.
    nonfinite: int = 0
    #: How many elements differ, where the caller has counted them.
    changed: int = 0
    max_error: float = 0.0

    def plus(self, other: ErrorStats) -> ErrorStats:
        return ErrorStats(
            self.signal + other.signal,
            self.noise + other.noise,
            self.nonfinite + other.nonfinite,
            self.changed + other.changed,
            max(self.max_error, other.max_error),
        )

    @property
    def snr_db(self) -> float:
        """Signal to noise in decibels; Inf where nothing changed."""
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf


@dataclass(frozen=True)
class Measure(Operation):
    """The sums are signal, noise, the largest error, and the count of what is not finite."""

    name = "measure"
    has_gpu_kernel = False

    def signature(self) -> str:
        return (
            "ferrule::measure(x: T[*s], y: U[*s]) -> (sums: float64[4])"
            f" where T in {ANY_FLOAT}, U in {ANY_FLOAT}"
        )


def measure(original: Tensor, approximation: Tensor) -> ErrorStats:
    """Compares two CPU arrays of one shape, each float32, bfloat16 or float16."""
    sums = Measure().kernel()(original, approximation)
    signal, noise, max_error, nonfinite = adapter_for(sums).to_numpy(sums).tolist()
    return ErrorStats(signal, noise, int(nonfinite), max_error=max_error)

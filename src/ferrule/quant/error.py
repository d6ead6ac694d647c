"""How far an approximation lies from its original."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ferrule.core.adapters import adapter_for
from ferrule.kernels.registry import lookup
from ferrule.quant.declare import kernel_for
from ferrule.quant.static import static
from ferrule.quant.variants import Measure


@dataclass(frozen=True)
class Measurement:
    """The first three fields cover the elements that are finite on both sides. `+` joins two."""

    #: The sum of the original's squares.
    signal: float = 0.0
    #: The sum of the squared differences.
    noise: float = 0.0
    #: The largest difference, in magnitude.
    max_error: float = 0.0
    #: How many elements are NaN or Inf on either side.
    nonfinite: int = 0

    def __add__(self, other: Measurement) -> Measurement:
        return Measurement(
            self.signal + other.signal,
            self.noise + other.noise,
            max(self.max_error, other.max_error),
            self.nonfinite + other.nonfinite,
        )

    @property
    def snr_db(self) -> float:
        """Signal to noise in decibels; Inf where nothing changed."""
        if not self.noise:
            return math.inf
        return 10 * math.log10(self.signal / self.noise) if self.signal else -math.inf


@static
def _kernel() -> str:
    return kernel_for(Measure()).name


def measure(original: Any, approximation: Any) -> Measurement:
    """Compares two CPU arrays of one shape, each float32, bfloat16 or float16."""
    sums = lookup(_kernel())(original, approximation)
    signal, noise, max_error, nonfinite = adapter_for(sums).to_numpy(sums).tolist()
    return Measurement(signal, noise, max_error, int(nonfinite))

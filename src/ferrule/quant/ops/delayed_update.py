"""The step of delayed scaling from one state to the next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.core import cpu
from ferrule.core.dtypes import DType
from ferrule.core.errors import ShapeError
from ferrule.core.tracing import number_kind
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant import arrays
from ferrule.quant.delayed import DelayedState
from ferrule.quant.formats import PER_TENSOR, Format, Rule
from ferrule.quant.ops.operation import Operation, kernel_name
from ferrule.quant.storage import product


@dataclass(frozen=True)
class DelayedUpdate(Operation):
    """For a batch of states. The fields are `Delayed`'s."""

    element: DType
    margin: int
    algo: str
    hold_on_zero: bool
    name = "delayed_update"

    def signature(self) -> str:
        margin = f"margin{self.margin}".replace("-", "minus")
        options = (margin, self.algo, "hold" if self.hold_on_zero else "")
        name = kernel_name("update", Format(self.element, PER_TENSOR), Rule("delayed"), *options)
        return (
            f"{name}(multiplier: float32[..., 1], history: float32[..., h], amax: float32[..., 1])"
            " -> (new_multiplier: float32[..., 1], new_history: float32[..., h])"
        )

    def cpu_options(self, types: Mapping[str, DType]) -> cpu.Options:
        return vars(self)


def update(options: tuple[Any, ...], state: DelayedState, amax: float | Tensor) -> DelayedState:
    """`options` are the operation's fields, since Paddle's tracer cannot build a dataclass."""
    # NumPy's arrays and numbers follow the other argument into its framework.
    is_on_host = isinstance(amax, (int, float, np.ndarray, np.generic))
    like = state.multiplier if is_on_host else amax
    return adapter_for(like, "update: amax").untraced(_update, (options,), (like, state, amax))


def _update(
    options: tuple[Any, ...], like: Tensor, state: DelayedState, amax: float | Tensor
) -> DelayedState:
    adapter = adapter_for(like)
    multiplier = arrays.to_framework_of(like, state.multiplier, "update: state")
    history = arrays.to_framework_of(like, state.history, "update: state")
    if number_kind(amax) is not None:
        amax = arrays.one_float(like, amax, "update: amax")
    maxima = arrays.as_float32(arrays.to_framework_of(like, amax, "update: amax"), "update: amax")
    maxima = adapter.stop_gradient(maxima)
    wanted, shape = tuple(multiplier.shape), tuple(maxima.shape)
    if shape != wanted:
        if shape != wanted[:-1] and (product(shape), product(wanted)) != (1, 1):
            raise ShapeError(
                f"update: shape of amax is expected to be {wanted} or {wanted[:-1]}, one value "
                f"for each state, but got {shape}"
            )
        maxima = adapter.reshape(maxima, wanted)
    return DelayedState(*DelayedUpdate(*options).kernel()(multiplier, history, maxima))

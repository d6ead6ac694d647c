"""The state of delayed scaling."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule.core.errors import ShapeError
from ferrule.quant import pytrees


@dataclass(frozen=True, eq=False)
class DelayedState(pytrees.Node):
    """What `Delayed.init` and `Delayed.update` return. Leading axes make a batch of states."""

    #: float32[..., 1]: what the next tensor is multiplied by before the cast.
    multiplier: Any
    #: float32[..., history_len]: earlier maxima, the newest last. Entry 0 is kept free.
    history: Any

    def __getitem__(self, index: Any) -> DelayedState:
        """One state of a batch."""
        if len(self.history.shape) < 2:
            raise ShapeError("this is one state and no batch; init(count) makes a batch")
        count = self.history.shape[0]
        if isinstance(index, int) and not -count <= index < count:  # JAX would clamp it.
            raise IndexError(f"there is no state {index} in a batch of {count}")
        return DelayedState(self.multiplier[index], self.history[index])


pytrees.register(
    DelayedState,
    lambda state: ({"multiplier": state.multiplier, "history": state.history}, ""),
    lambda _, leaves: DelayedState(*leaves),
)

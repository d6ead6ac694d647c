"""The state of delayed scaling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.core import saving
from ferrule.core.errors import ShapeError
from ferrule.frameworks import pytrees
from ferrule.kernels.adapter import Tensor


@saving.saved_in("ferrule.recipes")
@dataclass(frozen=True, eq=False)
class DelayedState(pytrees.Node):
    """What `Delayed.init` and `Delayed.update` return. Leading axes make a batch of states.

    It is an immutable pytree. PyTorch's `scan` carries only tensors, so there carry `multiplier`
    and `history`, and build a `DelayedState` from them.
    """

    #: float32[..., 1]: what the next tensor is multiplied by before the cast.
    multiplier: Tensor
    #: float32[..., history_len]: earlier maxima, the newest last. Entry 0 is kept free.
    history: Tensor

    def __getitem__(self, index: int | slice | Tensor) -> DelayedState:
        """One state of a batch."""
        if len(self.history.shape) < 2:
            raise ShapeError("this is one state and no batch; init(count) makes a batch")
        count = self.history.shape[0]
        if isinstance(index, int) and not -count <= index < count:  # JAX would clamp it.
            raise IndexError(f"there is no state {index} in a batch of {count}")
        return DelayedState(self.multiplier[index], self.history[index])

    def _flatten(self) -> tuple[dict[str, Tensor], str]:
        return {"multiplier": self.multiplier, "history": self.history}, ""

    @classmethod
    def _unflatten(cls, context: str, leaves: Sequence[Tensor]) -> DelayedState:
        return cls(*leaves)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": saving.VERSION, **vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saving.check_version(state, "DelayedState")
        vars(self).update(multiplier=state["multiplier"], history=state["history"])


pytrees.register(DelayedState)

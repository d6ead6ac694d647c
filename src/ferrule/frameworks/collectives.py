"""What the quantized collectives ask of a framework's engine."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Sequence
from typing import Any

from ferrule.kernels.adapter import Adapter, Tensor


class Communicator(abc.ABC):
    """The ranks of one call. All of them call the same methods in the same order."""

    adapter: Adapter
    #: `torch` or `jax.numpy`, for the functions that they spell alike.
    xp: Any
    size: int

    @property
    @abc.abstractmethod
    def rank(self) -> int | Tensor: ...

    def checking(self) -> contextlib.AbstractContextManager[None]:
        """Around the checks before `agree`, so that other ranks do not wait for one that fails."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def agree(self, description: str, values: Tensor = None) -> Tensor:
        """Returns the largest `values`. In PyTorch, it fails unless all ranks' descriptions match.

        They are an int32 vector, whose length the description must fix. Only a call's first
        description is compared.
        """

    @abc.abstractmethod
    def gather(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Each part from every rank, along a new first axis."""

    @abc.abstractmethod
    def exchange(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Sends entry i of each part's first axis to rank i, and puts rank i's answer there."""

    @abc.abstractmethod
    def pad(self, rows: Tensor, count: int) -> Tensor:
        """A matrix with `count` more columns of zeros."""

    def add_rows(self, rows: Tensor) -> Tensor:
        """The sum of a float32 matrix's rows."""
        return rows.sum(0)

    @abc.abstractmethod
    def amax_bits(self, x: Tensor) -> Tensor:
        """The bits of the largest magnitude in `x` as int32[1]. NaN is the largest of all."""

    @abc.abstractmethod
    def nan_if(self, x: Tensor, condition: Tensor) -> Tensor:
        """`x`, or NaN throughout. `x` may be overwritten."""

    @abc.abstractmethod
    def shared(self, value: Tensor, differs: Tensor, problem: str) -> Tensor:
        """`value`, which is expected to be the same on all ranks."""

    def varies(self, value: Tensor) -> bool:
        """Whether its type says that it may differ between ranks."""
        return False

    @abc.abstractmethod
    def without_gradient(self, result: Tensor, source: Tensor) -> Tensor:
        """`result`, with an error for whoever wants the gradient of `source` through it."""

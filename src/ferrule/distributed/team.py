"""What the collectives ask of a framework's engine."""

from __future__ import annotations

import functools
import hashlib
import importlib
import numbers
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Final, Protocol, TypeVar, cast

from ferrule.core.adapters import Adapter, adapter_for
from ferrule.core.errors import DeviceError, Error

_F = TypeVar("_F", bound=Callable[..., Any])

TIMEOUT: Final = 300.0
#: The bits of float32's infinity. As integers, magnitudes keep their order, and NaN comes last.
INFINITY_BITS: Final = 0x7F800000


class Team(Protocol):
    """The ranks of one call. All of them call the same methods in the same order."""

    adapter: Adapter
    #: `torch` or `jax.numpy`, for the functions that they spell alike.
    xp: Any
    rank: Any
    size: int

    def checking(self) -> AbstractContextManager[None]:
        """Around the checks before `agree`, so that other ranks do not wait for one that fails."""

    def agree(self, description: str, values: Any = None) -> Any:
        """Returns the largest `values`. In PyTorch, it fails unless all ranks' descriptions match.

        They are an int32 vector, whose length the description must fix. Only a call's first
        description is compared.
        """

    def gather(self, parts: Sequence[Any]) -> list[Any]:
        """Each part from every rank, along a new first axis."""

    def exchange(self, parts: Sequence[Any]) -> list[Any]:
        """Sends entry i of each part's first axis to rank i, and puts rank i's answer there."""

    def pad(self, rows: Any, count: int) -> Any:
        """A matrix with `count` more columns of zeros."""

    def add_rows(self, rows: Any) -> Any:
        """The sum of a float32 matrix's rows."""

    def peak(self, x: Any) -> Any:
        """The bits of the largest magnitude in `x` as int32[1]. NaN is the largest of all."""

    def spoil(self, x: Any, is_spoilt: Any) -> Any:
        """`x`, or NaN throughout. `x` may be overwritten."""

    def shared(self, value: Any, differs: Any, problem: str) -> Any:
        """`value`, which is expected to be the same on all ranks."""

    def varies(self, value: Any) -> bool:
        """Whether its type says that it may differ between ranks."""

    def without_gradient(self, result: Any, source: Any) -> Any: ...


def uncompiled(function: _F) -> _F:
    """Keeps Dynamo out of a function that talks to other ranks: its graph breaks there."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules:
            return sys.modules["torch"].compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(_F, call)


def team_for(caller: str, array: Any, group: Any, timeout: Any) -> Team:
    framework = adapter_for(array, f"{caller}: the tensor").name
    if framework not in ("torch", "jax"):
        raise DeviceError(f"{caller}: it takes PyTorch and JAX arrays, but got a {framework} array")
    if not isinstance(timeout, numbers.Real) or not 0.001 <= float(timeout) <= 10**6:
        raise Error(
            f"{caller}: timeout is expected to be 0.001 to 1e6 seconds, but got {timeout!r}"
        )
    module = importlib.import_module(f"ferrule.distributed.{framework}_team")
    return module.Ranks(caller, array, group, float(timeout))  # type: ignore[no-any-return]


def fingerprint(description: str) -> list[int]:
    """Two int32 and their complements: the maxima of these are a rank's own only if all agree."""
    digest = hashlib.blake2b(description.encode(), digest_size=8).digest()
    words = [int.from_bytes(digest[start : start + 4], "little", signed=True) for start in (0, 4)]
    return [*words, *(~word for word in words)]

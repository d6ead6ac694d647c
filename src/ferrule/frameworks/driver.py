"""What `testing.check` asks of a framework: to compile, map and differentiate a function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from ferrule.core.dtypes import DType, byte_carried
from ferrule.kernels.adapter import Adapter, Tensor, adapter_named

#: Takes a call's arrays, and returns its results.
Function: TypeAlias = Callable[..., tuple[Tensor, ...]]


class Driver:
    """The defaults suit a framework with no compiler, no vmap and no autograd."""

    name: ClassVar[str]
    #: What the framework calls its compiler.
    compiler: ClassVar[str | None] = None
    has_vmap: ClassVar[bool] = False
    has_autograd: ClassVar[bool] = False
    has_forward_mode: ClassVar[bool] = False
    #: On the CPU.
    has_autocast: ClassVar[bool] = False

    @property
    def adapter(self) -> Adapter:
        return adapter_named(self.name)

    def has_cpu(self) -> bool:
        return True

    def holds(self, element: DType) -> bool:
        return byte_carried(element) or element.to(self.name, default=None) is not None

    def scope(self, types: Iterable[DType]) -> contextlib.AbstractContextManager[Any]:
        """The settings under which a call on these types can run."""
        return contextlib.nullcontext()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        raise NotImplementedError

    def compile(self, function: Function) -> Function:
        raise NotImplementedError

    def vmap(self, function: Function, axes: tuple[int | None, ...]) -> Function:
        raise NotImplementedError

    def pull_back(
        self,
        function: Function,
        arrays: list[Tensor],
        wanted: Sequence[int],
        cotangents: Mapping[int, Tensor],
    ) -> Sequence[Tensor | None]:
        """A gradient for each of the `wanted` arrays, given cotangents by a result's position."""
        raise NotImplementedError

    def push_forward(
        self,
        function: Function,
        arrays: list[Tensor],
        tangents: Mapping[int, Tensor],
        wanted: Sequence[int],
    ) -> Sequence[Tensor | None]:
        """A tangent for each of the `wanted` results, given tangents by an array's position."""
        raise NotImplementedError


def restricted(
    function: Function, arrays: Sequence[Tensor], inputs: Iterable[int], results: Iterable[int]
) -> Function:
    """`function` of the arrays at `inputs` alone, with only the results at `results`."""

    def call(*moving: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(inputs, moving, strict=True))
        every = function(*(given.get(index, array) for index, array in enumerate(arrays)))
        return tuple(every[index] for index in results)

    return call

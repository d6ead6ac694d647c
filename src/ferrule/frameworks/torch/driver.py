"""PyTorch in `testing.check`."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ferrule.core.dtypes import DType
from ferrule.frameworks.driver import Driver, Function, restricted


class TorchDriver(Driver):
    name, compiler = "torch", "torch.compile"
    has_vmap = has_autograd = has_forward_mode = has_autocast = True

    def scope(self, types: Iterable[DType]) -> contextlib.AbstractContextManager[Any]:
        return torch.enable_grad()  # type: ignore[no-any-return]

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast("cpu", torch.bfloat16)  # type: ignore[no-any-return]

    def compile(self, function: Function) -> Function:
        # Dynamo limits how often it compiles one code object, so each use gets a copy of its own.
        code = function.__code__.replace()
        copy = types.FunctionType(code, function.__globals__, closure=function.__closure__)
        # All that is a kernel's happens while tracing; Inductor would only add seconds.
        return torch.compile(copy, fullgraph=True, dynamic=False, backend="aot_eager")  # type: ignore[no-any-return]

    def vmap(self, function: Function, axes: tuple[int | None, ...]) -> Function:
        return torch.vmap(function, axes)  # type: ignore[no-any-return]

    def pull_back(
        self,
        function: Function,
        arrays: list[torch.Tensor],
        wanted: Sequence[int],
        cotangents: Mapping[int, torch.Tensor],
    ) -> Sequence[torch.Tensor | None]:
        inputs = [arrays[index].requires_grad_() for index in wanted]
        results = function(*arrays)
        outputs = [results[index] for index in cotangents]
        return torch.autograd.grad(outputs, inputs, [*cotangents.values()], allow_unused=True)  # type: ignore[no-any-return]

    def push_forward(
        self,
        function: Function,
        arrays: list[torch.Tensor],
        tangents: Mapping[int, torch.Tensor],
        wanted: Sequence[int],
    ) -> Sequence[torch.Tensor | None]:
        partial = restricted(function, arrays, tangents, wanted)
        primals = tuple(arrays[index] for index in tangents)
        return torch.func.jvp(partial, primals, (*tangents.values(),))[1]  # type: ignore[no-any-return]


DRIVER = TorchDriver()

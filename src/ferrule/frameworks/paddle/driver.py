"""Paddle in `testing.check`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import paddle

from ferrule.core.dtypes import DType
from ferrule.frameworks.driver import Driver, Function


class PaddleDriver(Driver):
    name, compiler = "paddle", "paddle.jit.to_static"
    has_autograd = True

    def scope(self, types: Iterable[DType]) -> contextlib.AbstractContextManager[Any]:
        return paddle.enable_grad()  # type: ignore[no-any-return]

    def compile(self, function: Function) -> Function:
        def call(arrays: list[Any]) -> tuple[Any, ...]:  # to_static cannot count *arguments.
            return function(*arrays)

        static = paddle.jit.to_static(call, full_graph=True)
        return lambda *arrays: static(list(arrays))

    def pull_back(
        self,
        function: Function,
        arrays: list[paddle.Tensor],
        wanted: Sequence[int],
        cotangents: Mapping[int, paddle.Tensor],
    ) -> Sequence[paddle.Tensor | None]:
        for index in wanted:
            arrays[index].stop_gradient = False
        results = function(*arrays)
        paddle.autograd.backward([results[index] for index in cotangents], [*cotangents.values()])
        return [arrays[index].grad for index in wanted]


DRIVER = PaddleDriver()

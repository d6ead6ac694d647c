"""The jitted functions behind a kernel's calls.

Scalars are compiled into a program, and a program for the CPU takes over a megabyte. So a kernel
keeps few, and where XLA allows it, scalars that keep changing go to one program as an operand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Final

import jax
import numpy as np

from ferrule.frameworks.jax.custom_call import Call, emit
from ferrule.frameworks.jax.sharding import is_sharded
from ferrule.frameworks.jax.transforms import trace
from ferrule.kernels.kernel import Kernel, Rule
from ferrule.signature.lowering import dim_names
from ferrule.signature.syntax import Scalar

#: The most functions that a kernel keeps.
_KEPT: Final = 32
#: Passing the scalars costs a transfer in each call, so the first values do get their own programs.
_BEFORE_SHARING: Final = 8


def _jit(call: Call, function: Callable[..., Any]) -> Any:
    function.__name__ = function.__qualname__ = call.kernel.signature.short_name
    return jax.jit(function, inline=True)


def _with_fixed_scalars(call: Call, vjp: Rule | None, jvp: Rule | None) -> Any:
    """The rules are in the key because JAX keeps the derivatives that it has traced."""
    return _jit(call, lambda *operands: call.nest(operands, trace(call, operands)))


def _with_scalar_operand(call: Call) -> Any:
    return _jit(
        call, lambda numbers, *operands: call.nest(operands, emit(call, *operands, numbers=numbers))
    )


def _is_on_one_cpu(array: Any) -> bool:
    return (
        not isinstance(array, jax.core.Tracer)
        and not is_sharded(array)
        and array.device.platform == "cpu"
    )


class _Programs:
    """Those of one kernel."""

    def __init__(self, kernel: Kernel) -> None:
        dims = dim_names(kernel.signature)
        #: For each argument, whether it is a number on which no shape depends.
        self._free = [
            isinstance(p, Scalar) and p.kind in ("int", "float") and p.name not in dims
            for p in kernel.signature.inputs
        ]
        self._first: set[Call] = set()
        self._fixed = functools.lru_cache(_KEPT)(_with_fixed_scalars)
        self._shared = functools.lru_cache(_KEPT)(_with_scalar_operand)

    def run(self, call: Call, operands: Sequence[Any]) -> Any:
        if len(self._first) < _BEFORE_SHARING:
            self._first.add(call)
        elif call not in self._first and (numbers := self._numbers(call, operands)) is not None:
            pairs = zip(call.numbers, self._free, strict=True)
            blank = call._replace(numbers=tuple(0 if free else number for number, free in pairs))
            return self._shared(blank)(numbers, *operands)
        return self._fixed(call, call.kernel._vjp, call.kernel._jvp)(*operands)

    def _numbers(self, call: Call, operands: Sequence[Any]) -> Any:
        """The scalars as an operand; None unless this is a plain eager call on the CPU."""
        if not any(self._free) or not jax.sharding.get_abstract_mesh().empty:
            return None
        if not all(map(_is_on_one_cpu, operands)):
            return None
        # Under `jit` this is a tracer, even if the operands are constants.
        numbers = jax.device_put(np.array(call.numbers, np.int64).view(np.uint32))
        return numbers if _is_on_one_cpu(numbers) else None


_programs_of = functools.cache(_Programs)


def run(call: Call, operands: Sequence[Any]) -> Any:
    """Runs or traces the call."""
    return _programs_of(call.kernel).run(call, operands)

"""Casts a call's arguments as `Kernel.autocast` asks, in any framework that has autocast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

from ferrule.core.dtypes import DType, dtype
from ferrule.kernels.adapter import Adapter, Tensor
from ferrule.kernels.kernel import Kernel
from ferrule.signature.syntax import Array, Signature

_CAST: Final = (DType["float32"], DType["bfloat16"], DType["float16"])


def cast_arguments(adapter: Adapter, kernel: Kernel, values: Sequence[Any]) -> list[Any]:
    """`values` are arranged. Where autocast is off, they stay as they are."""

    def cast(parameter: Array, array: Tensor) -> Tensor:
        lower = adapter.autocast_type(array)
        if lower is None:
            return array
        wanted = dtype(lower) if kernel._autocast == "lower" else DType["float32"]
        target = _target(kernel.signature, values, parameter, wanted)
        return adapter.astype(array, target) if target in _CAST else array

    values = [*values]
    for position, p in zip(kernel.signature.array_positions, kernel.signature.arrays, strict=True):
        if (value := values[position]) is not None and not p.mut:
            values[position] = [cast(p, item) for item in value] if p.is_list else cast(p, value)
    return values


def _target(signature: Signature, values: Sequence[Any], parameter: Array, wanted: DType) -> Any:
    variable = parameter.dtype
    if isinstance(variable, DType):
        return variable
    for other, value in zip(signature.inputs, values, strict=True):
        if other.name == variable and value is not None:  # A dtype argument says it.
            return value
        if isinstance(other, Array) and other.mut and other.dtype == variable and value is not None:
            # A written array cannot be cast, so the others follow it.
            for array in value[:1] if other.is_list else [value]:
                return dtype(array.dtype, default=None)
    allowed = dict(signature.type_variables)[variable]
    return wanted if not allowed or wanted in allowed else None

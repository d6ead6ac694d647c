"""`torch.vmap` over an operator: one call where the signature allows it, and else a loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ferrule.core.batching import batch_positions, folds_into_batch
from ferrule.core.errors import ShapeError
from ferrule.core.operation import Operation, bare
from ferrule.frameworks.torch.tensors import (
    ADAPTER,
    arranged,
    as_integers,
    check_arguments,
    contiguous_copy,
    describe,
    empty,
)


def map_over(
    operation: Operation, operator: Any, info: Any, axes: Sequence[int | None], *args: Any
) -> tuple[Any, Any]:
    """Returns the outputs, and where their mapped axes are."""
    check_arguments(operation, args)
    mapped = {i: args[i].movedim(axis, 0) for i, axis in enumerate(axes) if axis is not None}
    # Checked on one example, so that an error shows the shapes that the caller sees.
    example = [_example(mapped[i]) if i in mapped else value for i, value in enumerate(args)]
    binding = operation.bind(ADAPTER, arranged(operation, example))
    for position in operation.mut_positions:
        if position not in mapped:
            raise ShapeError(
                f"{operation.label}: {operation.signature.inputs[position].name} is written, so "
                "vmap must map over it too"
            )
    values = [mapped.get(i, value) for i, value in enumerate(args)]
    # Moving the mapped axis to the front may leave a written array with other strides.
    staged = [i for i in operation.mut_positions if not mapped[i].is_contiguous()]
    for position in staged:
        values[position] = contiguous_copy(mapped[position])
    size = info.batch_size
    if folds_into_batch(operation.signature, {i: array.ndim - 1 for i, array in mapped.items()}):
        for i in batch_positions(operation.signature):
            if i not in mapped and i < len(values) and values[i] is not None:
                values[i] = values[i].expand(size, *values[i].shape)
        returned = operator(*values)
    elif size == 0:
        pairs = zip(operation.signature.outputs, binding.outputs, strict=True)
        specs = [spec._replace(shape=(0, *spec.shape)) for p, spec in pairs if not p.scratch]
        returned = bare([empty(spec, next(iter(mapped.values()))) for spec in specs])
    else:
        calls = [
            operator(*(value[step] if i in mapped else value for i, value in enumerate(values)))
            for step in range(size)
        ]
        rows = [(call,) if operation.output_count == 1 else call or () for call in calls]
        returned = bare([_stack(column) for column in zip(*rows, strict=True)])
    for position in staged:
        as_integers(mapped[position]).copy_(as_integers(values[position]))
    return returned, bare([0] * operation.output_count)


def _example(mapped: torch.Tensor) -> torch.Tensor:
    if mapped.shape[0] > 0:
        return mapped[0]
    spec = describe(mapped)
    return empty(spec._replace(shape=spec.shape[1:]), mapped)


def _stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if tensors[0].dtype != torch.float4_e2m1fn_x2:
        return torch.stack(tensors)
    return torch.stack([as_integers(tensor) for tensor in tensors]).view(tensors[0].dtype)

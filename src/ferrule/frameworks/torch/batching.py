"""`torch.vmap` over an operator: one call where the signature allows it, and else a loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ferrule.core.errors import ShapeError
from ferrule.frameworks.torch.tensors import (
    DISPATCH,
    arranged,
    as_integers,
    check_arguments,
    contiguous_copy,
    describe,
    empty,
)
from ferrule.kernels.dispatch import as_tuple, unwrap_single
from ferrule.kernels.kernel import Kernel
from ferrule.signature.batching import batch_positions, folds_into_batch


def map_over(
    kernel: Kernel, operator: Any, info: Any, axes: Sequence[int | None], *args: Any
) -> tuple[Any, Any]:
    """Returns the outputs, and where their mapped axes are."""
    check_arguments(kernel, args)
    mapped = {i: args[i].movedim(axis, 0) for i, axis in enumerate(axes) if axis is not None}
    # Checked on one example, so that an error shows the shapes that the caller sees.
    example = [_example(mapped[i]) if i in mapped else value for i, value in enumerate(args)]
    binding = DISPATCH.bind(kernel, arranged(kernel, example))
    for position in kernel.signature.mut_positions:
        if position not in mapped:
            raise ShapeError(
                f"{kernel.signature.short_name}: {kernel.signature.inputs[position].name} is "
                "written, so vmap must map over it too"
            )
    values = [mapped.get(i, value) for i, value in enumerate(args)]
    # Moving the mapped axis to the front may leave a written array with other strides.
    staged = [i for i in kernel.signature.mut_positions if not mapped[i].is_contiguous()]
    for position in staged:
        values[position] = contiguous_copy(mapped[position])
    size = info.batch_size
    if folds_into_batch(kernel.signature, {i: array.ndim - 1 for i, array in mapped.items()}):
        for i in batch_positions(kernel.signature):
            if i not in mapped and i < len(values) and values[i] is not None:
                values[i] = values[i].expand(size, *values[i].shape)
        returned = operator(*values)
    elif size == 0:
        pairs = zip(kernel.signature.outputs, binding.outputs, strict=True)
        specs = [spec._replace(shape=(0, *spec.shape)) for p, spec in pairs if not p.scratch]
        returned = unwrap_single([empty(spec, next(iter(mapped.values()))) for spec in specs])
    else:
        calls = [
            operator(*(value[step] if i in mapped else value for i, value in enumerate(values)))
            for step in range(size)
        ]
        returned = unwrap_single(
            [_stack(column) for column in zip(*map(as_tuple, calls), strict=True)]
        )
    for position in staged:
        as_integers(mapped[position]).copy_(as_integers(values[position]))
    return returned, unwrap_single([0] * len(kernel.signature.returned))


def _example(mapped: torch.Tensor) -> torch.Tensor:
    if mapped.shape[0] > 0:
        return mapped[0]
    spec = describe(mapped)
    return empty(spec._replace(shape=spec.shape[1:]), mapped)


def _stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if tensors[0].dtype != torch.float4_e2m1fn_x2:
        return torch.stack(tensors)
    return torch.stack([as_integers(tensor) for tensor in tensors]).view(tensors[0].dtype)

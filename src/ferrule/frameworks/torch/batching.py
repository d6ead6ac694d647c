"""`torch.vmap` over an operator: one call where the signature allows it, and else a loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ferrule.core.errors import ShapeError
from ferrule.frameworks.torch import schema
from ferrule.frameworks.torch.tensors import (
    DISPATCH,
    as_integers,
    check_arguments,
    contiguous_copy,
    describe,
    empty,
)
from ferrule.kernels.dispatch import unwrap_single
from ferrule.kernels.kernel import Kernel
from ferrule.signature.batching import batch_positions, folds_into_batch
from ferrule.signature.nesting import Nesting


def map_over(
    kernel: Kernel, operator: Any, info: Any, axes: Sequence[Any], *args: Any
) -> tuple[Any, Any]:
    """Returns the outputs, and where their mapped axes are."""
    check_arguments(kernel, args)
    signature, size = kernel.signature, info.batch_size
    values = schema.from_arguments(kernel, args)
    inputs = Nesting.of(signature.inputs, values)
    positions, tensors = inputs.positions, inputs.flatten(values)
    pairs = zip(tensors, inputs.flatten([*axes, *[None] * (len(values) - len(axes))]), strict=True)
    mapped = {i: t.movedim(axis, 0) for i, (t, axis) in enumerate(pairs) if axis is not None}

    def having(others: dict[int, torch.Tensor]) -> list[Any]:
        return inputs.nest([others.get(i, tensor) for i, tensor in enumerate(tensors)], values)

    # Checked on one example, so that an error shows the shapes that the caller sees.
    example = having({i: _example(tensor) for i, tensor in mapped.items()})
    specs = DISPATCH.bind(kernel, example).returned(signature)
    outputs = Nesting.of(signature.returned, specs)

    def call(others: dict[int, torch.Tensor]) -> list[torch.Tensor]:
        result = operator(*schema.to_arguments(kernel, having(others)))
        return outputs.flatten([result] if len(specs) == 1 else result or ())

    written = [i for i, position in enumerate(positions) if position in signature.mut_positions]
    if unmapped := [signature.inputs[positions[i]].name for i in written if i not in mapped]:
        raise ShapeError(
            f"{signature.short_name}: {unmapped[0]} is written, so vmap must map over it too"
        )
    # Moving the mapped axis to the front may leave a written array with other strides.
    staged = {i: contiguous_copy(mapped[i]) for i in written if not mapped[i].is_contiguous()}
    given = mapped | staged
    if folds_into_batch(signature, {positions[i]: t.ndim - 1 for i, t in mapped.items()}):
        batched = [i for i, p in enumerate(positions) if p in batch_positions(signature)]
        results = call({i: tensors[i].expand(size, *tensors[i].shape) for i in batched} | given)
    elif size == 0:
        like = next(iter(mapped.values()))
        results = [empty(s._replace(shape=(0, *s.shape)), like) for s in outputs.flatten(specs)]
    else:
        calls = [call({i: t[step] for i, t in given.items()}) for step in range(size)]
        results = [_stack(column) for column in zip(*calls, strict=True)]
    for i, tensor in staged.items():
        as_integers(mapped[i]).copy_(as_integers(tensor))
    absent: list[Any] = [[] if output.is_list else None for output in signature.returned]
    places = unwrap_single(outputs.nest([0] * len(results), absent))
    return schema.to_result(kernel, args, outputs.nest(results)), places


def _example(mapped: torch.Tensor) -> torch.Tensor:
    if mapped.shape[0] > 0:
        return mapped[0]
    spec = describe(mapped)
    return empty(spec._replace(shape=spec.shape[1:]), mapped)


def _stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if tensors[0].dtype != torch.float4_e2m1fn_x2:
        return torch.stack(tensors)
    return torch.stack([as_integers(tensor) for tensor in tensors]).view(tensors[0].dtype)

"""What `check` would find in the values of a job's source, at the price of reading its scales."""

from __future__ import annotations

from functools import partial

import numpy as np

from ferrule.checkpoint.checking import other_dtypes
from ferrule.checkpoint.checking.values import IMPLAUSIBLE, value_error
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.io import Buffers, read_into
from ferrule.checkpoint.findings import Finding, grouped
from ferrule.checkpoint.model.values import byte_values, read_global_scale
from ferrule.checkpoint.model.weight import Weight
from ferrule.checkpoint.parallel.coordinator import Coordinator
from ferrule.checkpoint.parallel.workers import Task, Workers
from ferrule.core.memory import RawArray
from ferrule.quant.formats import FLOAT32

_CHUNK_BYTES = 1 << 21


def value_warnings(model: Model, coordinator: Coordinator) -> list[str]:
    """Every rank calls it. The job itself finds NaN among the codes and the plain floats."""
    tasks = [
        Task(
            weight.name,
            min((weight.scale or weight.data).size, _CHUNK_BYTES),
            partial(_error, weight),
        )
        for weight in model.weights.values()
        if weight.format or not (weight.has_values or other_dtypes.is_exact(weight))
    ]
    results = Workers(coordinator, 0, None).share(tasks, range(coordinator.size), counts=False)
    errors = (Finding("error", *fault) for _, fault in results if fault)
    return [f"in the source, {finding}" for finding in grouped(errors)]


def _error(weight: Weight, buffers: Buffers) -> tuple[str, str, str] | None:
    if not weight.count or (weight.format and _has_plausible_scales(weight, buffers)):
        return None
    found = value_error(weight, buffers)
    return (found.kind, found.tensor, found.message) if found else None


def _has_plausible_scales(weight: Weight, buffers: Buffers) -> bool:
    """Whether its scales are sound, and too small for any code to give an implausible value."""
    format, scale = weight.format, weight.scale
    assert format is not None and format.scale is not None and scale is not None
    bound = IMPLAUSIBLE[weight.global_scale is not None] / format.element.max
    if weight.global_scale:
        count = weight.global_scale.count
        numbers = np.array([read_global_scale(weight, matrix) for matrix in range(count)], float)
        if not (numbers.min() > 0 and numbers.max() < np.inf):
            return False
        bound *= numbers.min() if weight.divides else 1 / numbers.max()
    for start in range(0, scale.size, _CHUNK_BYTES):
        chunk = read_into(
            scale, start, buffers.take("scales", min(_CHUNK_BYTES, scale.size - start))
        )
        if format.scale is FLOAT32:
            values = RawArray.from_bytes(chunk, scale.dtype).to_float32()
        else:  # The bytes ascend with their values, and then come NaN and the negative ones.
            values = byte_values(format.scale)[: int(chunk.max()) + 1]
        if not (values.min() >= 0 and values.max() <= bound):
            return False
    return True

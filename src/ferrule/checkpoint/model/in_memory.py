"""Weights whose tensors are arrays in memory, and in no file."""

from __future__ import annotations

import numpy as np

from ferrule.checkpoint.files.io import Array
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.model.weight import Weight
from ferrule.core.dtypes import UINT8, DType
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant import arrays
from ferrule.quant.formats import E8M0, FLOAT32
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import NVFP4


def weight(
    name: str, q: Quantized | Tensor, transposed: bool = False, input_scale: Tensor = None
) -> Weight:
    """`q` is an array, or a rowwise `Quantized` with compact scales, of any framework."""
    if not isinstance(q, Quantized):
        return Weight.dense(tensor(name, arrays.on_host(q), adapter_for(q).describe(q).dtype))
    format, storage, shape = q._spec.format, q._spec.storage, tuple(q.shape)
    assert format.scale is not None and not storage.colwise and q.scale_layout == "compact"
    scales = arrays.on_host(q.scale)
    if storage.scale_transposed:
        scales = scales.swapaxes(-1, -2)
    if format.has_blocks:
        scales = scales.reshape(*shape[:-2], *format.grid(*shape[-2:]))
    overall = q._tensor_scale if format.has_tensor_scale else None
    if q.amax is not None and isinstance(q.recipe, NVFP4):
        overall = q.recipe.tensor_scale(q.amax)[0]

    def number(leaf: str, value: Tensor) -> TensorInfo | None:
        return None if value is None else tensor(name + leaf, arrays.on_host(value), FLOAT32)

    return Weight(
        name,
        shape,
        tensor(name, arrays.on_host(q.data), UINT8 if format.is_packed else format.element),
        format,
        tensor(f"{name}_scale", scales, UINT8 if format.scale is E8M0 else format.scale),
        number("_global_scale", overall),
        number("_input_scale", input_scale),
        divides=q.global_scale is None,
        transposed=transposed,
    )


def tensor(name: str, values: Array, element: DType) -> TensorInfo:
    content = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return TensorInfo(name, element, values.shape, content=content)

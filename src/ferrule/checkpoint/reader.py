"""A checkpoint's weights as arrays and `Quantized` objects, in any framework."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.io import Array, Buffers, read_into, read_whole
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.files.source import Location
from ferrule.checkpoint.model.tiles import Tile
from ferrule.checkpoint.model.values import (
    as_quantized,
    read_codes,
    read_global_scale,
    read_scales,
    tensor_scale_option,
)
from ferrule.checkpoint.model.weight import COMPACT, Weight
from ferrule.core import frameworks
from ferrule.core.dtypes import DType
from ferrule.core.errors import CheckpointError, Code, Error
from ferrule.core.memory import RawArray, aligned_bytes, stored_shape, unpack
from ferrule.kernels.adapter import Tensor
from ferrule.quant.formats import BFLOAT16, FLOAT32, Format
from ferrule.quant.quantized import Quantized

_FRAMEWORKS = frameworks.having("adapter")


class Checkpoint(Mapping[str, Any]):
    """Maps each weight's unquantized name to a `Quantized` or an array, read when asked for."""

    def __init__(self, source: Location, framework: str = "numpy") -> None:
        if framework not in _FRAMEWORKS:
            raise Error(f"unknown framework {framework!r}; there are {', '.join(_FRAMEWORKS)}")
        self._model = Model.readable(source)
        self._framework = framework

    @property
    def dialect(self) -> str | None:
        return self._model.dialect.name if self._model.dialect else None

    @property
    def config(self) -> Json:
        """The contents of config.json, or an empty dict."""
        return copy.deepcopy(self._model.source.config)

    def __getitem__(self, name: str) -> Any:
        weight = self._model.weights[name]
        if weight.format is None:
            return self._array(read_dense(weight.data))
        try:
            return self._quantized(weight, weight.format)
        except CheckpointError:
            raise
        except Error as error:
            raise CheckpointError(
                f"no Quantized can hold {name} ({error}); `dequantize` reads it",
                code=Code.UNIMPLEMENTED,
            ) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._model.weights)

    def __len__(self) -> int:
        return len(self._model.weights)

    def __contains__(self, name: object) -> bool:
        return name in self._model.weights

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        """No file stays open between reads."""

    def __repr__(self) -> str:
        kind = self.dialect or "unquantized"
        return f"<Checkpoint {self._model.source.label!r}: {len(self)} weights, {kind}>"

    def _array(self, values: Array) -> Tensor:
        from ferrule.frameworks.exchange import to  # It would slow every command's start.

        return to(values, self._framework)  # type: ignore[call-overload]

    def _quantized(self, weight: Weight, format: Format) -> Quantized:
        assert weight.scale is not None
        if weight.packing == COMPACT:
            codes = read_whole(weight.data)
            scales = _floats(weight.scale) if format.scale is FLOAT32 else read_whole(weight.scale)
        else:
            codes, scales = _repacked(weight, format)
        codes = codes.reshape(stored_shape(weight.shape, format.element))
        if format.has_blocks:
            scales = scales.reshape(*weight.shape[:-2], *format.grid(weight.rows, weight.columns))
        overall = None
        if format.has_tensor_scale:
            count = weight.global_scale.count if weight.global_scale else 1
            numbers = [read_global_scale(weight, matrix) for matrix in range(count)]
            overall = self._array(np.ravel(np.array(numbers)))
        dtype = self._model.architecture.dtype or BFLOAT16
        options = tensor_scale_option(weight, overall)
        return as_quantized(format, codes, scales, self._array, dtype=dtype, **options)


def open(source: Location, framework: str = "numpy") -> Checkpoint:
    """Reads the headers of a file, a folder or a hub id.

    `framework` is "numpy", "torch", "jax" or "paddle". A `Quantized` has its blocks along the last
    axis, so gpt-oss's experts are `[experts, out, in]`. Reading a weight from a file that has
    changed since raises an error with the code `ABORTED`.
    """
    return Checkpoint(source, framework)


def read_matrices(
    matrices: Sequence[tuple[Weight, int]],
    convert: Callable[[Array], Tensor],
    dtype: DType | None,
    *,
    is_stack: bool,
) -> Quantized:
    """Matrices of one format and shape, each by its weight and its number there, as one tensor."""
    first, buffers = matrices[0][0], Buffers()
    format = first.format
    assert format is not None
    shape = stored_shape((len(matrices), first.rows, first.columns), format.element)
    codes, grids = aligned_bytes(math.prod(shape)).reshape(shape), []
    for matrix, (weight, number) in zip(codes, matrices, strict=True):
        tile = Tile(number, range(first.rows), range(first.columns))
        if weight.packing == COMPACT:
            read_into(weight.data, number * matrix.size, matrix.reshape(-1))
        else:
            matrix[:] = read_codes(weight, tile, buffers, "codes")
        grids.append(read_scales(weight, tile, buffers, "scales").copy())
    scales = np.stack(grids) if is_stack else grids[0]
    overall = None
    if format.has_tensor_scale:
        overall = convert(np.ravel(np.array([read_global_scale(*matrix) for matrix in matrices])))
    options = tensor_scale_option(first, overall)
    codes = codes if is_stack else codes[0]
    return as_quantized(format, codes, scales, convert, dtype=dtype or BFLOAT16, **options)


def read_dense(tensor: TensorInfo) -> Array:
    stored = read_whole(tensor)
    if tensor.dtype.bits == 4:
        stored = unpack(stored, tensor.dtype)
    elif tensor.dtype.bits < 8:
        raise CheckpointError(f"{tensor.name} is packed {tensor.dtype}", code=Code.UNIMPLEMENTED)
    values: Array = stored.view(tensor.dtype.to("numpy"))
    return values.reshape(tensor.shape)


def _repacked(weight: Weight, format: Format) -> tuple[Array, Array]:
    """All codes and scales of a weight, in compact rowwise storage."""
    assert weight.scale is not None
    whole = [Tile(n, range(weight.rows), range(weight.columns)) for n in range(weight.matrices)]
    codes = np.stack([read_codes(weight, tile, Buffers(), "codes") for tile in whole])
    if format.has_one_scale:
        return codes, _floats(weight.scale)
    return codes, np.stack([read_scales(weight, tile, Buffers(), "scales") for tile in whole])


def _floats(tensor: TensorInfo) -> Array:
    return RawArray.from_bytes(read_whole(tensor), tensor.dtype).to_float32()

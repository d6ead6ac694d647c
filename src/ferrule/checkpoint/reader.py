"""A checkpoint's weights as arrays and `Quantized` objects, in any framework."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

import ferrule
from ferrule.checkpoint import arithmetic
from ferrule.checkpoint.documents import Json
from ferrule.checkpoint.files import Array, read_whole
from ferrule.checkpoint.formats import PER_TENSOR, Format
from ferrule.checkpoint.header import Stored
from ferrule.checkpoint.model import Model
from ferrule.checkpoint.source import Location
from ferrule.checkpoint.weight import Weight
from ferrule.core.errors import CheckpointError, Code, Error

if TYPE_CHECKING:
    from ferrule.quant.recipes import Recipe

_FRAMEWORKS = ("numpy", "torch", "jax", "paddle")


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
            return self._array(_read_dense(weight.data))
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

    def _array(self, values: Array) -> Any:
        return values if self._framework == "numpy" else ferrule.to(values, self._framework)

    def _quantized(self, weight: Weight, form: Format) -> Any:
        assert weight.scale is not None
        codes = read_whole(weight.data).reshape(
            *weight.shape[:-1], weight.columns >> form.is_packed
        )
        scales = read_whole(weight.scale)
        if form.scale == "float":
            scales = _floats(weight.scale)
        elif form.scale == "e8m0" and form.block != (1, 32):
            form, scales = form._replace(scale="float"), arithmetic.powers_of_two()[scales]
        if form.block != PER_TENSOR:
            scales = scales.reshape(*weight.shape[:-2], *form.grid(weight.rows, weight.columns))
        if form.scale == "float" and form.block[0] == 1 and form.block[1]:
            scales = np.ascontiguousarray(np.moveaxis(scales, -1, 0))  # As `quantize` stores them.
        overall = {}
        if weight.global_scale:
            keyword = "global_divisor" if weight.divides else "global_scale"
            overall[keyword] = self._array(_floats(weight.global_scale))
        return ferrule.Quantized.from_parts(
            self._array(codes),
            self._array(scales),
            _recipe(form),
            dtype=self._model.architecture.dtype or "bfloat16",
            **overall,
        )


def open(source: Location, framework: str = "numpy") -> Checkpoint:
    """Reads the headers of a file, a folder or a hub id."""
    return Checkpoint(source, framework)


def _read_dense(tensor: Stored) -> Array:
    stored = read_whole(tensor)
    if tensor.dtype.bits == 4:
        stored = np.stack([stored & 15, stored >> 4], axis=-1).reshape(-1)
    elif tensor.dtype.bits < 8:
        raise CheckpointError(f"{tensor.name} is packed {tensor.dtype}", code=Code.UNIMPLEMENTED)
    values: Array = stored.view(tensor.dtype.to("numpy"))
    return values.reshape(tensor.shape)


def _floats(tensor: Stored) -> Array:
    return arithmetic.widen(arithmetic.as_raw(read_whole(tensor), tensor.dtype))


def _recipe(form: Format) -> Recipe:
    from ferrule.quant import recipes

    if form.scale != "float":
        return recipes.NVFP4() if form.has_global_scale else recipes.MX(form.element)
    rows, columns = form.block
    if rows is None:
        return recipes.Current(form.element)
    return recipes.Blockwise(form.element, block=(rows, columns), pow2=False)

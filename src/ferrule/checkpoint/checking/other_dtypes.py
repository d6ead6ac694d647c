"""Compares tensors of the dtypes that the kernels do not read, such as integers and float64."""

from __future__ import annotations

import math

import numpy as np

from ferrule.checkpoint.files.io import Array, Buffers, read_into
from ferrule.checkpoint.model.tiles import Tile
from ferrule.checkpoint.model.values import read_values
from ferrule.checkpoint.model.weight import Weight
from ferrule.quant.ops.measure import ErrorStats


def is_exact(weight: Weight) -> bool:
    """Whether it holds indices, flags or bare codes, of which a near value is a wrong one."""
    name = weight.data.dtype.name
    return weight.format is None and (name.startswith(("bool", "int", "uint")) or is_packed(weight))


def is_packed(weight: Weight) -> bool:
    """Whether it is unquantized, and has less than a byte for each element."""
    return weight.format is None and weight.data.dtype.bits < 8


def read_numbers(weight: Weight, tile: Tile, buffers: Buffers, purpose: str) -> Array:
    """A tile as NumPy's own numbers, or as bytes where they are packed."""
    if is_packed(weight):
        bits = weight.data.dtype.bits
        start, stop = tile.columns.start * bits // 8, tile.columns.stop * bits // 8
        return read_into(weight.data, start, buffers.take(purpose, stop - start))[None]
    values = read_values(weight, tile, buffers, purpose)
    if weight.has_values:
        return values.to_float32()
    numbers: Array = values.bits.view(values.dtype.to("numpy"))
    return numbers.astype(np.float32) if values.dtype.name.startswith("float8") else numbers


def compare(reference: Array, values: Array) -> ErrorStats:
    """As `measure`, and counts the values that differ."""
    is_finite = np.isfinite(reference) & np.isfinite(values)
    reference, values = reference[is_finite], values[is_finite]
    changed = int(np.count_nonzero(reference != values))
    wide = np.result_type(reference, values, np.float64)
    with np.errstate(all="ignore"):
        signal = float(np.sum(np.abs(reference.astype(wide)) ** 2))
        noise = float(np.sum(np.abs(reference.astype(wide) - values.astype(wide)) ** 2))
    if changed and not noise:  # Large integers can differ by less than float64 resolves.
        noise = math.ulp(signal) or 1.0
    return ErrorStats(signal, noise, int(is_finite.size - np.count_nonzero(is_finite)), changed)

"""Chooses each FP8 row's scale for the least squared error.

Rounding to FP8 changes a value by a fraction that depends only on the significands of the value
and of the scale. So a row's energy, summed by significand, prices all scales in one product.
"""

from __future__ import annotations

import functools

import numpy as np

from ferrule.checkpoint.files import Array

#: The significands of bfloat16. Values are sorted by them, and each is tried as a scale's.
_BINS = 128
_SHIFT = 16
# Energies and errors are whole numbers up to this, so that their products add up exactly in
# float32, and every machine makes the same choice.
_UNITS = 4000
# With more rows in one product, BLAS wakes its threads, and they spin beside ours.
_BATCH = 16
_CHUNK_ELEMENTS = 1 << 15  # Stays in the cache.


def best_scales(values: Array, least: Array, source: str, scale_dtype: str) -> Array:
    """For each row, the best scale from its `least`, which saturates nothing, to twice that."""
    with np.errstate(all="ignore"):
        energy = _energy(values)
        shares = np.zeros((-(-len(energy) // _BATCH), _BATCH, _BINS), np.float32)
        energy *= _UNITS / energy.sum(1, keepdims=True)
        np.rint(energy, out=shares.reshape(-1, _BINS)[: len(energy)])
        errors = (shares @ _errors(source == "bfloat16")).reshape(-1, _BINS)[: len(energy)]
        significands = errors.argmin(1).astype(np.uint32).reshape(least.shape) << _SHIFT
        found = (least.view(np.uint32) & 0xFF800000 | significands).view(np.float32)
        found = np.where(found < least, 2 * found, found)
        survives = found.astype(np.float16) == found if scale_dtype == "float16" else True
    # Far from 1, energies leave float32's range; and a row of zeros has none.
    is_sound = np.isfinite(errors[:, 0]).reshape(least.shape) & (least > 2.0**-60)
    return np.where(survives & is_sound, found, least)


def _energy(values: Array) -> Array:
    """The sum of squares for each row and significand."""
    rows, columns = values.shape
    energy = np.empty((rows, _BINS))
    step = max(_CHUNK_ELEMENTS // columns, 1)
    firsts = np.arange(step)[:, None] * _BINS
    for top in range(0, rows, step):
        chunk, sums = values[top : top + step], energy[top : top + step].reshape(-1)
        bins = firsts[: len(chunk)] + (chunk.view(np.uint32) >> _SHIFT & _BINS - 1)
        sums[:] = np.bincount(bins.reshape(-1), np.square(chunk).reshape(-1), sums.size)
    return energy


@functools.cache
def _errors(is_exact: bool) -> Array:
    """E4M3's squared relative error, by the value's bin and the scale's significand."""
    significands = 1 + np.arange(_BINS) / _BINS
    values = significands if is_exact else significands + 0.5 / _BINS
    steps = np.frexp(values[:, None] / significands)[0] * 16
    errors = np.square(np.rint(steps) / steps - 1)
    table: Array = np.rint(errors * (_UNITS / errors.max()))
    return table.astype(np.float32)

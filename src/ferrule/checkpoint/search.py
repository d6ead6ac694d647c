"""Chooses each FP8 block's float scale for the least squared error.

Rounding to FP8 changes a value by a fraction that depends only on the significands of the value
and of the scale. So a block's energy, summed by significand, prices all scales in one product.
"""

from __future__ import annotations

import functools

import numpy as np

from ferrule.checkpoint.files import Array
from ferrule.checkpoint.formats import Format

#: The significands of bfloat16. Values are sorted by them, and each is tried as a scale's.
_BINS = 128
_SHIFT = 16
# Energies and errors are whole numbers up to this, so that their products add up exactly in
# float32, and every machine makes the same choice.
_UNITS = 4000
# With more blocks in one product, BLAS wakes its threads, and they spin beside ours.
_BATCH = 16
_CHUNK_ELEMENTS = 1 << 15


def best_scales(values: Array, least: Array, form: Format, source: str, scale_dtype: str) -> Array:
    """For each block, the best scale from its `least`, which saturates nothing, to twice that."""
    energy = _energy(values, form, least.shape)
    with np.errstate(all="ignore"):
        shares = np.zeros((-(-len(energy) // _BATCH), _BATCH, _BINS), np.float32)
        energy *= _UNITS / energy.sum(1, keepdims=True)
        np.rint(energy, out=shares.reshape(-1, _BINS)[: len(energy)])
        errors = (shares @ _errors(source == "bfloat16")).reshape(-1, _BINS)[: len(energy)]
        significands = errors.argmin(1).astype(np.uint32).reshape(least.shape) << _SHIFT
        found = (least.view(np.uint32) & 0xFF800000 | significands).view(np.float32)
        found = np.where(found < least, 2 * found, found)
        survives = found.astype(np.float16) == found if scale_dtype == "float16" else True
    # Far from 1, energies leave float32's range; and a block of zeros has none.
    is_sound = np.isfinite(errors[:, 0]).reshape(least.shape) & (least > 2.0**-60)
    return np.where(survives & is_sound, found, least)


def _energy(values: Array, form: Format, grid: tuple[int, ...]) -> Array:
    """The sum of squares for each block and significand."""
    rows, columns = values.shape
    height, width = form.block[0] or rows, form.block[1] or columns
    energy = np.zeros((grid[0], grid[1] * _BINS))
    # A chunk stays in the cache. It is whole blocks of one row, or part of one band of blocks.
    step = min(1 << max(_CHUNK_ELEMENTS // columns, 1).bit_length() - 1, 128)
    firsts = np.arange(step)[:, None] // height * grid[1] + np.arange(columns) // width
    firsts *= _BINS
    for top in range(0, rows, step):
        chunk = values[top : top + step]
        bins = firsts[: len(chunk)] + (chunk.view(np.uint32) >> _SHIFT & _BINS - 1)
        sums = energy[top // height : (top + len(chunk) - 1) // height + 1].reshape(-1)
        with np.errstate(all="ignore"):
            sums += np.bincount(bins.reshape(-1), np.square(chunk).reshape(-1), sums.size)
    return energy.reshape(-1, _BINS)


@functools.cache
def _errors(is_exact: bool) -> Array:
    """E4M3's squared relative error, by the value's bin and the scale's significand."""
    significands = 1 + np.arange(_BINS) / _BINS
    values = significands if is_exact else significands + 0.5 / _BINS
    steps = np.frexp(values[:, None] / significands)[0] * 16
    errors = np.square(np.rint(steps) / steps - 1)
    table: Array = np.rint(errors * (_UNITS / errors.max()))
    return table.astype(np.float32)

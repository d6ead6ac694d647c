"""Chooses each FP8 row's scale for the least squared error.

Rounding to FP8 changes a value by a fraction that depends only on the significands of the value
and of the scale. So a row's energy, summed by significand, prices all scales in one product.
"""

from __future__ import annotations

import functools

import numpy as np

from ferrule.checkpoint.files import Array
from ferrule.core.native import library_function, package_library
from ferrule.core.raw import RawArray
from ferrule.kernels.kernel import Kernel
from ferrule.kernels.registry import kernel
from ferrule.quant.scheme import WIDE

#: The significands of bfloat16. Values are sorted by them, and each is tried as a scale's.
_BINS = 128
_SHIFT = 16
# Energies and errors are whole numbers up to this, so that their products add up exactly in
# float32, and every machine makes the same choice.
_UNITS = 4000
# With more rows in one product, BLAS wakes its threads, and they spin beside ours.
_BATCH = 16
_SIGNATURES = {
    "energy_shares": f"(x: T[..., n], units: float) -> (shares: float32[..., {_BINS}])",
    "divide_rows": "(x: T[..., n], scales: float32[..., 1]) -> (y: float32[..., n])",
}


@functools.cache
def _kernel(name: str) -> Kernel:
    declared = kernel(f"ferrule::{name}{_SIGNATURES[name]} where T in {{{', '.join(WIDE)}}}")
    declared.implement(library_function(package_library("libferrule_checkpoint.so"), name))
    return declared


def divide_rows(values: RawArray, scales: Array, out: RawArray) -> None:
    _kernel("divide_rows")(values, RawArray(scales, "float32"), out=out)


def best_scales(values: RawArray, least: Array, scale_dtype: str) -> Array:
    """For each row, the best scale from its `least`, which saturates nothing, to twice that."""
    rows = len(least)
    shares = np.zeros((-(-rows // _BATCH), _BATCH, _BINS), np.float32)
    used = RawArray(shares.reshape(-1, _BINS)[:rows], "float32")
    _kernel("energy_shares")(values, _UNITS, out=used)
    with np.errstate(all="ignore"):
        errors = (shares @ _errors(values.dtype.name == "bfloat16")).reshape(-1, _BINS)[:rows]
        significands = errors.argmin(1).astype(np.uint32).reshape(least.shape) << _SHIFT
        found = (least.view(np.uint32) & 0xFF800000 | significands).view(np.float32)
        found = np.where(found < least, 2 * found, found)
        survives = found.astype(np.float16) == found if scale_dtype == "float16" else True
    # Far from 1, energies leave float32's range; and a row of zeros has none.
    is_sound = np.isfinite(errors[:, 0]).reshape(least.shape) & (least > 2.0**-60)
    return np.where(survives & is_sound, found, least)


@functools.cache
def _errors(is_exact: bool) -> Array:
    """E4M3's squared relative error, by the value's bin and the scale's significand."""
    significands = 1 + np.arange(_BINS) / _BINS
    values = significands if is_exact else significands + 0.5 / _BINS
    steps = np.frexp(values[:, None] / significands)[0] * 16
    errors = np.square(np.rint(steps) / steps - 1)
    table: Array = np.rint(errors * (_UNITS / errors.max()))
    return table.astype(np.float32)

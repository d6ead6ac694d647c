"""The step of delayed scaling from one state to the next."""

from __future__ import annotations

import math
from collections.abc import Mapping

import triton
import triton.language as tl

from ferrule.core.dtypes import DType
from ferrule.quant.ops.delayed_update import DelayedUpdate
from ferrule.quant.triton import launches, scales
from ferrule.quant.triton.constants import float_bits
from ferrule.quant.triton.elements import as_float, larger
from ferrule.sources.triton.implementation import TritonImplementation


@triton.jit(do_not_specialize=["h"])
def update_delayed(
    multiplier: tl.tensor,
    history: tl.tensor,
    amax: tl.tensor,
    new_multiplier: tl.tensor,
    new_history: tl.tensor,
    h: tl.tensor,
    TARGET_BITS: tl.constexpr,
    WHOLE_HISTORY: tl.constexpr,
    HOLD_ON_ZERO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each state. TARGET_BITS is MAX * 2^-margin."""
    state = tl.program_id(0).to(tl.int64)
    latest = tl.load(amax + state)
    held = (latest == 0.0) & HOLD_ON_ZERO
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, h, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        here = history + state * h + slot
        kept = tl.load(here, slot < h, 0.0)
        largest = larger(tl.where(slot == 0, latest, kept), largest)
        rotated = tl.where(slot == h - 1, latest, tl.load(here + 1, slot + 1 < h, 0.0))
        entry = tl.where(slot == 0, 0.0, tl.where(held, kept, rotated))
        # The new history may be the old one's memory.
        tl.debug_barrier()
        tl.store(new_history + state * h + slot, entry, slot < h)
    chosen = tl.max(largest) if WHOLE_HISTORY else latest
    target = as_float(tl.full((), TARGET_BITS, tl.int32))
    updated = tl.minimum(tl.div_rn(target, chosen), scales.FMAX)
    keep = held | ~scales.is_usable(chosen)
    tl.store(new_multiplier + state, tl.where(keep, tl.load(multiplier + state), updated))


def implementation(operation: DelayedUpdate, types: Mapping[str, DType]) -> TritonImplementation:
    launch = launches.launch(
        update_delayed,
        "amax.size",
        4,
        TARGET_BITS=float_bits(math.ldexp(operation.element.max, -operation.margin)),
        WHOLE_HISTORY=operation.algo == "max",
        HOLD_ON_ZERO=operation.hold_on_zero,
        BLOCK=1024,
    )
    return TritonImplementation([launch])

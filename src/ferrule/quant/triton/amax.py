"""The largest magnitude of a tensor."""

from __future__ import annotations

from collections.abc import Mapping

import triton
import triton.language as tl

from ferrule.core.dtypes import DType
from ferrule.quant.ops.amax import Amax
from ferrule.quant.triton import launches
from ferrule.quant.triton.elements import as_bits, larger
from ferrule.sources.triton.implementation import TritonImplementation

_BLOCK = 16384


@triton.jit
def raise_amax(amax: tl.tensor, values: tl.tensor) -> None:
    # Non-negative floats are ordered as their bits are.
    largest = as_bits(larger(tl.max(tl.abs(values)), 0.0))
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), largest, sem="relaxed")


@triton.jit
def tensor_amax(x: tl.tensor, amax: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """`amax` starts as zero."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    raise_amax(amax, tl.load(x + index, index < size, 0.0).to(tl.float32))


def implementation(operation: Amax, types: Mapping[str, DType]) -> TritonImplementation:
    launch = launches.launch(tensor_amax, f"cdiv(x.size, {_BLOCK})", 8, size="x.size", BLOCK=_BLOCK)
    return TritonImplementation([launch], zero=["amax"])

"""From a tensor's maximum to the scale that the whole tensor shares."""

from __future__ import annotations

from collections.abc import Mapping

import triton
import triton.language as tl

from ferrule.core.dtypes import DType
from ferrule.quant.ops.tensor_scale import TensorScale
from ferrule.quant.triton import launches, scales
from ferrule.quant.triton.constants import rule_constants
from ferrule.sources.triton.implementation import TritonImplementation


@triton.jit
def tensor_scale(
    amax: tl.tensor, multiplier: tl.tensor, scale: tl.tensor, RULE: tl.constexpr
) -> None:
    if RULE.scale == "e4m3":
        forward = scales.global_multiplier(tl.load(amax), RULE)
        backward = scales.over(1.0, forward)
    else:
        backward, forward = scales.float_scale(tl.load(amax), RULE)
    tl.store(multiplier, forward)
    tl.store(scale, backward)


def implementation(operation: TensorScale, types: Mapping[str, DType]) -> TritonImplementation:
    rule = rule_constants(operation.format, operation.rule)
    return TritonImplementation([launches.launch(tensor_scale, "1", 1, RULE=rule)])

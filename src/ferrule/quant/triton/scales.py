"""Each recipe's way from an amax to a scale and a multiplier, in Triton.

Every division is `div_rn`: Triton's `/` is approximate. The search is defined in
native/cpu/simd/search.h.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ferrule.core.dtypes import dtype
from ferrule.quant.triton.elements import (
    as_bits,
    as_float,
    constant,
    decode,
    encode,
    larger,
    nearest,
)
from ferrule.quant.triton.tiles import part_sum

FMAX = tl.constexpr(dtype("float32").max)


@triton.jit
def over(numerator: tl.constexpr, denominator: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(denominator.shape, numerator, tl.float32), denominator)


@triton.jit
def is_usable(amax: tl.tensor) -> tl.tensor:
    return (amax > 0.0) & (amax <= FMAX)


@triton.jit
def _round_up(scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == "bfloat16":
        rounded = tl.maximum(as_float((as_bits(scale) + 0xFFFF) & -0x10000), 2.0**-126)
    else:
        # Beside 0.5, float32 has the spacing of float16's subnormals.
        tiny = (scale + 0.5) - 0.5
        tiny = tl.where(tiny < scale, tiny + 2.0**-24, tiny)
        normal = tl.minimum(as_float((as_bits(scale) + 0x1FFF) & -0x2000), 65504.0)
        rounded = tl.where(scale < 2.0**-14, tiny, normal)
    return rounded


@triton.jit
def float_scale(amax: tl.tensor, RULE: tl.constexpr) -> tl.tuple:
    """The scale and multiplier of Current and Blockwise."""
    floor = as_float(tl.full(amax.shape, RULE.epsilon_bits, tl.int32))
    amax = tl.where(amax < floor, floor, amax)
    # MAX / MAX is the 1 that such a block gets, and stays off the slow path of the division.
    amax = tl.where(is_usable(amax), amax, RULE.element.max)
    if RULE.pow2:
        # The quotient's exponent needs no division: the difference of the bits borrows from it
        # exactly when the amax has the larger significand.
        exponent = ((RULE.element.max_bits - as_bits(amax)) >> 23) + 127
        exponent = tl.where(exponent > 254, RULE.limit_exponent, exponent)
        multiplier, scale = as_float(exponent << 23), e8m0_value(254 - exponent)
    else:
        multiplier = over(RULE.element.max, amax)
        multiplier = tl.where(multiplier > FMAX, RULE.limit, multiplier)
        scale = over(1.0, multiplier)
    if RULE.scale_dtype != "float32":
        scale = _round_up(scale, constant(RULE.scale_dtype))
        multiplier = over(1.0, scale)
    return scale, multiplier


@triton.jit
def e8m0_value(code: tl.tensor) -> tl.tensor:
    """2^(code - 127) for codes up to 254. That of 0 is subnormal."""
    return as_float(tl.maximum(code << 23, 0x400000))


@triton.jit
def global_multiplier(tensor_amax: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    """NVFP4's G."""
    quotient = tl.minimum(over(RULE.element.max * RULE.e4m3.max, tensor_amax), FMAX)
    return tl.where(is_usable(tensor_amax), quotient, 1.0)


@triton.jit
def _default_code(
    amax: tl.tensor, tensor_amax: tl.tensor, RULE: tl.constexpr, CAPABILITY: tl.constexpr
) -> tl.tensor:
    if RULE.scale == "e4m3":
        wanted = amax * (global_multiplier(tensor_amax, RULE) * RULE.reciprocal)
        code = encode(wanted, constant(RULE.e4m3), CAPABILITY).to(tl.int32)
    elif RULE.rule == "up" or RULE.rule == "search":
        bits = as_bits(amax * RULE.reciprocal)
        code = tl.where(bits <= 0x400000, 0, tl.minimum((bits + 0x7FFFFF) >> 23, 254))
    else:
        code = tl.maximum(((as_bits(amax) + RULE.carry) >> 23) - RULE.element.emax, 0)
    return code


@triton.jit
def _effect(
    code: tl.tensor, tensor_amax: tl.tensor, RULE: tl.constexpr, CAPABILITY: tl.constexpr
) -> tl.tuple:
    """What quantizing and dequantizing multiply by, for a scale code."""
    if RULE.scale == "e4m3":
        scale = decode(code, constant(RULE.e4m3), CAPABILITY)
        inverse = over(1.0, global_multiplier(tensor_amax, RULE))
        multiplier = tl.minimum(over(1.0, scale * inverse), FMAX)
        factor = (scale * tensor_amax) * RULE.tensor_reciprocal
    else:
        multiplier, factor = e8m0_value(254 - code), e8m0_value(code)
    return multiplier, factor


@triton.jit
def _error(
    magnitudes: tl.tensor,
    weight: tl.tensor,
    effect: tl.tuple,
    RULE: tl.constexpr,
    STORAGE: tl.constexpr,
) -> tl.tensor:
    multiplier, factor = effect
    rounded = nearest(tl.minimum(magnitudes * multiplier, RULE.element.max), constant(RULE.element))
    difference = (magnitudes - rounded * factor) * weight
    return part_sum(difference * difference, STORAGE)


@triton.jit
def byte_scale(
    parts: tl.tensor,
    amax: tl.tensor,
    tensor_amax: tl.tensor,
    RULE: tl.constexpr,
    STORAGE: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> tl.tuple:
    """The scale code and multiplier of MX and NVFP4, for blocks with the given `amax`."""
    default = _default_code(amax, tensor_amax, RULE, CAPABILITY)
    code = default
    if RULE.rule == "search":
        IS_MX: tl.constexpr = RULE.scale == "e8m0"
        magnitudes = larger(tl.abs(parts), 0.0)
        weight = e8m0_value(254 - tl.minimum(tl.maximum(as_bits(amax) >> 23, 1), 253))
        bar = _error(
            magnitudes, weight, _effect(code, tensor_amax, RULE, CAPABILITY), RULE, STORAGE
        )
        bar *= 1 - 2.0**-16
        for turn in range(1 if IS_MX else 2, -1 if IS_MX else -7, -1):
            if turn != 0:
                candidate = default - turn
                effect = _effect(candidate, tensor_amax, RULE, CAPABILITY)
                error = _error(magnitudes, weight, effect, RULE, STORAGE)
                exists = candidate >= 0 if IS_MX else (candidate >= 1) & (candidate <= 0x7E)
                better = exists & (error < bar)
                code, bar = tl.where(better, candidate, code), tl.where(better, error, bar)
    multiplier, _ = _effect(code, tensor_amax, RULE, CAPABILITY)
    return code, multiplier

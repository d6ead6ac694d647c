"""Element casts in Triton: the hardware's where it has them, and the same bits elsewhere.

No result of the kernels depends on what `tl.minimum` and `tl.maximum` make of NaN, because Triton's
versions do not agree on it. They do agree that the reduction `tl.max` skips NaN, and the kernels
rely on that: removing NaN from each element first would take up to 30% more registers.
"""

from __future__ import annotations

from typing import TypeVar

import triton
import triton.language as tl

_T = TypeVar("_T")
_NEGATIVE_INFINITY_BITS = tl.constexpr(-0x800000)


@triton.constexpr_function
def constant(field: _T) -> _T:
    """Triton 3.6 forgets that a record or string in a constant's field is a constant too."""
    return field


@triton.jit
def as_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def larger(value: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """The maximum of the two, and `floor` where `value` is NaN."""
    return tl.where(value > floor, value, floor)


@triton.jit
def _binade(magnitude: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The bits of the power of two at or below `magnitude`, and at least the least normal value."""
    return tl.maximum(as_bits(magnitude) & 0x7F800000, (128 - FORMAT.bias) << 23)


@triton.jit
def nearest(magnitude: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The format's nearest value to a magnitude of at most MAX, ties to even."""
    # A sum with this power of two has its last place where the format has.
    shifter = as_float(_binade(magnitude, FORMAT)) * 2.0 ** (23 - FORMAT.mantissa_bits)
    return (magnitude + shifter) - shifter


@triton.jit
def encode_exactly(value: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Codes in the low byte of int32 values, without conversion instructions."""
    P: tl.constexpr = FORMAT.mantissa_bits
    LEAST: tl.constexpr = 128 - FORMAT.bias
    # Compared as integers, NaN is beyond MAX and is never negative, so it becomes +MAX.
    bits = as_bits(value)
    magnitude = as_float(tl.minimum(bits & 0x7FFFFFFF, FORMAT.max_bits))
    exponent = as_bits(tl.maximum(magnitude, 2.0 ** (LEAST - 127))) >> 23
    # As in `nearest`, and the shifter's own last bits count the codes of the binades below.
    shifter = exponent * (2**23 + 2**P) + (((23 - P) << 23) - (LEAST << P))
    code = as_bits(magnitude + as_float(shifter))
    code = tl.where(bits <= _NEGATIVE_INFINITY_BITS, code + (1 << (FORMAT.bits - 1)), code)
    if FORMAT.bits == 8:
        code = tl.where(value != value, 0x7F, code)
    return code


@triton.constexpr_function
def _conversion(name: str) -> str:
    """PTX that fills a register with four bytes. cvt puts its first source in the upper half."""
    convert = f"cvt.rn.satfinite.{name}x2.f32"
    if name == "e2m1":  # Operands 1 to 4 are the even elements, and 5 to 8 the odd ones.
        steps = "".join(f"{convert} b{i}, ${i + 5}, ${i + 1}; " for i in range(4))
        return f"{{ .reg .b8 b0, b1, b2, b3; {steps}mov.b32 $0, {{b0, b1, b2, b3}}; }}"
    steps = f"{convert} low, $2, $1; {convert} high, $4, $3; "
    return f"{{ .reg .b16 low, high; {steps}mov.b32 $0, {{low, high}}; }}"


@triton.jit
def encode(value: tl.tensor, FORMAT: tl.constexpr, CAPABILITY: tl.constexpr) -> tl.tensor:
    """The stored bytes. Four-bit codes are packed along the second of two axes."""
    if FORMAT.bits == 4:
        even, odd = tl.split(tl.reshape(value, (value.shape[0], value.shape[1] // 2, 2)))
        if FORMAT.hardware <= CAPABILITY:
            codes = tl.inline_asm_elementwise(
                _conversion(FORMAT.name), "=r" + ",r" * 8, [even, odd], tl.uint8, True, 4
            )
        else:
            codes = encode_exactly(even, FORMAT) + encode_exactly(odd, FORMAT) * 16
    elif FORMAT.hardware <= CAPABILITY:
        codes = tl.inline_asm_elementwise(
            _conversion(FORMAT.name), "=r" + ",r" * 4, [value], tl.uint8, True, 4
        )
    else:
        codes = encode_exactly(value, FORMAT)
    return codes.to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, FORMAT: tl.constexpr, CAPABILITY: tl.constexpr) -> tl.tensor:
    """The float32 values of codes in the low bits of integers."""
    if FORMAT.name == "e5m2":  # The upper byte of a float16.
        value = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif FORMAT.name == "e4m3" and FORMAT.hardware <= CAPABILITY:
        value = codes.to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        EXPONENT_BITS: tl.constexpr = FORMAT.bits - 1 - FORMAT.mantissa_bits
        # The shift right spreads the sign over the exponent bits that the format lacks.
        spread = (codes.to(tl.int32) << (32 - FORMAT.bits)) >> (8 - EXPONENT_BITS)
        value = as_float(spread & (-(2**31) + 2 ** (23 + EXPONENT_BITS) - 1))
        value *= 2.0 ** (127 - FORMAT.bias)
        if FORMAT.bits == 8:
            value = tl.where(tl.abs(value) > FORMAT.max, float("nan"), value)
    return value


@triton.jit
def _mix(value: tl.tensor, key: tl.tensor) -> tl.tensor:
    value = ((value ^ (value >> 16)) * 0x7FEB352D) ^ key
    value = (value ^ (value >> 15)) * 0x846CA68B
    return value ^ (value >> 16)


@triton.jit
def random_bits(seed_pointer: tl.tensor, index: tl.tensor) -> tl.tensor:
    """24 bits for each row-major index of the input, as native/cpu/runtime/noise.h defines them."""
    seed = tl.load(seed_pointer)
    low = seed.to(tl.uint32)
    high = tl.zeros_like(low)
    if seed.dtype.primitive_bitwidth == 64:
        high = (seed >> 32).to(tl.uint32)
    first = _mix(low + 0x9E3779B9, _mix(high, tl.zeros_like(low)))
    second = _mix(high + 0x85EBCA6B, first)
    return (_mix(index.to(tl.uint32) + first, second) >> 8).to(tl.int32)


@triton.jit
def round_stochastically(value: tl.tensor, random: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """One of the format's two values around `value`, which the cast then keeps."""
    magnitude = tl.minimum(tl.abs(value), FORMAT.max)
    step_bits = _binade(magnitude, FORMAT) - (FORMAT.mantissa_bits << 23)
    # 2^24 / step, by negating the exponent.
    units = as_float((254 << 23) - step_bits + (24 << 23))
    steps = ((magnitude * units).to(tl.int32) + random) >> 24
    rounded = as_bits(steps.to(tl.float32) * as_float(step_bits))
    return tl.where(value != value, value, as_float(rounded | (as_bits(value) & -(2**31))))

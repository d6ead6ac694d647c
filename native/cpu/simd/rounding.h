// Rounds float32 magnitudes to an element format.
#ifndef FERRULE_CPU_SIMD_ROUNDING_H_
#define FERRULE_CPU_SIMD_ROUNDING_H_

#include "float_types.h"

namespace ferrule::cpu {
namespace {

FERRULE_INLINE int sign_bit(const Element& element) {
  return 1 << (element.exponent_bits + element.mantissa_bits);
}

FERRULE_INLINE int largest_code(const Element& element) {
  return (bits_of(element.max) - ((127 - element.bias) << 23)) >> (23 - element.mantissa_bits);
}

// The sign and the range of codes, for a vector of them as two packs leave it.
class CodeBytes {
 public:
  FERRULE_INLINE explicit CodeBytes(const Element& element)
      : sign_(splat<I8>(sign_bit(element))), largest_(splat<U8>(largest_code(element))) {}

  // `magnitudes` may be too large. `signs` is negative where the value is.
  FERRULE_INLINE I8 join(I8 magnitudes, I8 signs) const {
    return (I8)min((U8)magnitudes, largest_) | ((signs < 0) & sign_);
  }
  FERRULE_INLINE I8 nan() const { return sign_ - 1; }

 private:
  I8 sign_;
  U8 largest_;
};

// The signs of a step of 16-bit values.
FERRULE_INLINE I8 signs_of(const char* x) { return pack(load<I16>(x), load<I16>(x + kBytes)); }

// Adding a power of two whose last place is the format's spacing at that magnitude makes the
// processor round to nearest even, for normals and subnormals alike. The "sum" has that power's
// exponent in its upper half, and the number of spacings in its lower. The power has an even offset
// in its own lower half, which takes the least such exponent away again.
class Rounder {
  static constexpr int32_t kOne = 127 << 23;

 public:
  FERRULE_INLINE explicit Rounder(const Element& element)
      : precision_(element.mantissa_bits),
        least_exponent_(128 - element.bias),
        max_(splat<U32>(bits_of(element.max))),
        least_normal_(splat<I32>(least_exponent_ << 23)),
        lift_(splat<I32>((23 - precision_) << 23)),
        offset_(0x10000 - ((least_exponent_ + 23 - precision_) << precision_)),
        per_spacing_(splat<F32>(power_of_two(24 + precision_ + 127 - least_exponent_))) {}

  // Past the format's range, the code is too large, not saturated.
  FERRULE_INLINE I32 sum(F32 magnitude) const {
    return (I32)fused((F32)binade(magnitude), (F32)(lift_ + (kOne + offset_)), magnitude);
  }

  // `random` has 24 bits, which are added below the code. Up to the least normal value, the code is
  // proportional to the magnitude. From there on, it grows with the magnitude's bits.
  FERRULE_INLINE I32 stochastic_code(F32 magnitude, I32 random) const {
    const auto bounded = (I32)saturated(magnitude), normal = max(bounded, least_normal_);
    const F32 subnormal = (F32)min(bounded, least_normal_) * per_spacing_;
    const I32 above = (normal - least_normal_) << (precision_ + 1);
    return (above + __builtin_convertvector(subnormal, I32) + random) >> 24;
  }

  FERRULE_INLINE F32 value(F32 magnitude) const {
    const F32 bounded = saturated(magnitude);
    const auto power = (F32)(binade(bounded) + lift_);
    return bounded + power - power;
  }

  FERRULE_INLINE I32 code(F32 magnitude) const {
    const I32 sum = this->sum(saturated(magnitude));
    return (sum << 16 >> 16) + (sum >> 23 << precision_);
  }

  // The codes of two interleaved sums.
  FERRULE_INLINE I16 codes(I32 low, I32 high) const {
    const int unused = 7 - precision_;
    return fold(low, high, 1 << unused) >> unused;
  }

  // The magnitude of a finite code.
  FERRULE_INLINE F32 value_of(I32 code) const {
    const auto normal = (F32)((code << (23 - precision_)) + least_normal_ - (1 << 23));
    const F32 subnormal =
        __builtin_convertvector(code, F32) * power_of_two(least_exponent_ - 127 - precision_);
    return code < 1 << precision_ ? subnormal : normal;
  }

 private:
  // On the bits, so that NaN saturates too.
  FERRULE_INLINE F32 saturated(F32 magnitude) const { return (F32)min((U32)magnitude, max_); }
  FERRULE_INLINE I32 binade(F32 magnitude) const {
    return max((I32)magnitude & kInfinity, least_normal_);
  }

  int precision_, least_exponent_;
  U32 max_;
  I32 least_normal_, lift_;
  int32_t offset_;
  F32 per_spacing_;
};

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_ROUNDING_H_

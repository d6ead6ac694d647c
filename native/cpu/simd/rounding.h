// Rounds float32 magnitudes to an element format.
#ifndef FERRULE_CPU_SIMD_ROUNDING_H_
#define FERRULE_CPU_SIMD_ROUNDING_H_

#include "wide.h"

namespace ferrule::cpu {
namespace {

FERRULE_INLINE int sign_bit(const Element& element) {
  return 1 << (element.exponent_bits + element.mantissa_bits);
}

FERRULE_INLINE int largest_code(const Element& element) {
  return (bits_of(element.max) - ((127 - element.bias) << 23)) >> (23 - element.mantissa_bits);
}

// Adding a power of two whose last place is the format's spacing at that magnitude makes the
// processor round to nearest even, for normals and subnormals alike. The "sum" has that power's
// exponent in its upper half, and the number of spacings in its lower.
class Rounder {
 public:
  FERRULE_INLINE explicit Rounder(const Element& element)
      : precision_(element.mantissa_bits),
        least_exponent_(128 - element.bias),
        max_(splat<U32>(bits_of(element.max))),
        least_normal_(splat<I32>(least_exponent_ << 23)),
        lift_(splat<I32>((23 - precision_) << 23)),
        lift_factor_(splat<F32>(power_of_two(23 - precision_))) {}

  // Past the format's range, the code is too large, not saturated.
  FERRULE_INLINE I32 sum(F32 magnitude) const {
    return (I32)fused((F32)binade(magnitude), lift_factor_, magnitude);
  }

  // `random` has 24 bits.
  FERRULE_INLINE I32 stochastic_sum(F32 magnitude, I32 random) const {
    const F32 bounded = saturated(magnitude);
    const I32 exponent = binade(bounded);
    const auto per_spacing = (F32)(((254u + 24 + precision_) << 23) - (U32)exponent);
    const I32 spacings = (__builtin_convertvector(bounded * per_spacing, I32) + random) >> 24;
    return exponent + lift_ + spacings;
  }

  FERRULE_INLINE F32 value(F32 magnitude) const {
    const F32 bounded = saturated(magnitude);
    const auto power = (F32)(binade(bounded) + lift_);
    return bounded + power - power;
  }

  FERRULE_INLINE I32 code(F32 magnitude) const {
    const I32 sum = this->sum(saturated(magnitude));
    return (sum & 0xFFFF) + (((sum >> 23) - first_sum_exponent()) << precision_);
  }

  // The codes of two interleaved sums.
  FERRULE_INLINE I16 codes(I32 low, I32 high) const {
    const int unused = 7 - precision_;
    return (fold(low, high, 1 << unused) - static_cast<int16_t>(first_sum_exponent() << 7)) >>
           unused;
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
  FERRULE_INLINE int first_sum_exponent() const { return least_exponent_ + 23 - precision_; }

  int precision_, least_exponent_;
  U32 max_;
  I32 least_normal_, lift_;
  F32 lift_factor_;
};

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_ROUNDING_H_

// Turns codes into scaled values.
#ifndef FERRULE_CPU_SIMD_DECODE_H_
#define FERRULE_CPU_SIMD_DECODE_H_

#include "rounding.h"
#include "steps.h"

namespace ferrule::cpu {
namespace {

// Every element format fits in float16 with its exponent field as it is, subnormals included. So
// shifts and the hardware's conversion decode it, up to a power of two, with no table and without
// the slow arithmetic on float32 subnormals.
template <Wide T, bool PerElement>
class GeneralDecoder {
 public:
  FERRULE_INLINE explicit GeneralDecoder(const Coding& coding)
      : shift_(coding.factors.shift),
        left_(0x80 / sign_bit(coding.element)),
        right_(5 - coding.element.exponent_bits),
        field_((sign_bit(coding.element) - 1) << (10 - coding.element.mantissa_bits)),
        // Only FP8 has NaN codes. With five exponent bits they are float16's already.
        nan_(left_ == 1 && right_ ? field_ : -1),
        rebias_(power_of_two(15 - coding.element.bias)) {}

  FERRULE_INLINE void put(U8 codes, const float* factors, int64_t i, char* y) {
    const U8 woven = weave(codes);
    half((I16)zip_low<int8_t>(U8{}, woven), factors, i, y);
    half((I16)zip_high<int8_t>(U8{}, woven), factors, i + kChunk, y + kChunk * Bits<T>::kSize);
  }
  FERRULE_INLINE bool succeeded() const { return true; }

 private:
  // `raised` has a code in the upper byte of each element.
  FERRULE_INLINE void half(I16 raised, const float* factors, int64_t i, char* y) const {
    const I16 shifted = (raised * left_) >> right_, magnitude = shifted & field_;
    const I16 unsigned_half = magnitude | ((magnitude == nan_) & 0x7E00);
    const Pair scaled = from_halves(unsigned_half | (shifted & splat<I16>(INT16_MIN)));
    store_rounded<T>(y, {scaled.low * rebias_ * factor(factors, i),
                         scaled.high * rebias_ * factor(factors, i + kFloats)});
  }

  FERRULE_INLINE F32 factor(const float* factors, int64_t i) const {
    return PerElement ? load<F32>(factors + i) : splat<F32>(factors[i >> shift_]);
  }

  int shift_;
  int16_t left_;
  int right_;
  int16_t field_, nan_;
  float rebias_;
};

// False if the values are not to be trusted.
template <Wide T, typename Decoder>
__attribute__((noinline)) bool decode_steps(const Steps& steps, const Coding& coding) {
  Decoder decoder(coding);
  const Source from = steps.from;
  const int64_t end = steps.first + from.count;
  const bool packed = coding.packed;
  for (int64_t r = 0; r < from.rows; ++r) {
    const float* const factors = coding.factors.values + (steps.row + r) * coding.factors.pitch;
    const char* at = from.data + r * from.pitch;
    char* y = steps.to.data + r * steps.to.pitch;
    for (int64_t i = steps.first; i < end; i += kBytes, y += kBytes * Bits<T>::kSize) {
      prefetch<kBytes>(at, from.ahead);
      const U8 codes = packed ? unpack_nibbles(at) : load<U8>(at);
      at += packed ? kBytes / 2 : kBytes;
      decoder.put(codes, factors, i, y);
    }
  }
  return decoder.succeeded();
}

template <Wide T, bool PerElement>
void decode_by(const Source& codes, const Coding& coding, Target y) {
  for_whole_steps(codes, coding.packed ? 4 : 8, y, 8 * Bits<T>::kSize, [&](const Steps& steps) {
    return decode_steps<T, GeneralDecoder<T, PerElement>>(steps, coding);
  });
}

template <Wide T>
void decode(const Source& codes, const Coding& coding, Target y) {
  (coding.factors.shift == kPerElement ? decode_by<T, true> : decode_by<T, false>)(codes, coding,
                                                                                   y);
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_DECODE_H_

// Turns codes into scaled values. Decoders work in stages, as encoders do.
#ifndef FERRULE_CPU_SIMD_DECODE_H_
#define FERRULE_CPU_SIMD_DECODE_H_

#include "fast_paths.h"

namespace ferrule::cpu {
namespace {

// Every element format fits in float16 with its exponent field as it is, subnormals included. So
// shifts and the hardware's conversion decode it, up to a power of two, with no table and without
// the slow arithmetic on float32 subnormals.
//
// Processors differ in the sign and payload of a NaN product, so `NonFinite` replaces each with one
// quiet NaN. Without it the decoder is faster, and fails on a code or factor that could give NaN.
template <FloatType T, bool PerElement, bool NonFinite>
class GeneralDecoder {
 public:
  struct Started {
    I16 low, high;
  };

  FERRULE_INLINE explicit GeneralDecoder(const Coding& coding)
      : factors_(coding.factors),
        left_(0x80 / sign_bit(coding.element)),
        right_(5 - coding.element.exponent_bits),
        field_((sign_bit(coding.element) - 1) << (10 - coding.element.mantissa_bits)),
        // Only FP8 has NaN codes. With five exponent bits they are float16's already.
        nan_(left_ == 1 && right_ ? field_ : -1),
        rebias_(power_of_two(15 - coding.element.bias)),
        magnitude_(sign_bit(coding.element) - 1),
        largest_(largest_code(coding.element)) {}

  FERRULE_INLINE Started start(U8 codes, int64_t, int64_t) {
    largest_seen_ = max(largest_seen_, codes & magnitude_);
    const U8 woven = weave(codes);
    return {halves((I16)zip_low<int8_t>(U8{}, woven)), halves((I16)zip_high<int8_t>(U8{}, woven))};
  }
  FERRULE_INLINE void finish(const Started& started, int64_t row, int64_t i, char* y) {
    const float* const factors = factors_.values + row * factors_.pitch;
    put(started.low, factors, i, y);
    put(started.high, factors, i + kChunk, y + kChunk * Bits<T>::kSize);
  }
  // Negative factors fail too, which is harmless and saves clearing the sign.
  FERRULE_INLINE bool succeeded() const {
    return NonFinite || !(any(largest_seen_ > largest_) || any(highest_factor_ >= kInfinity));
  }

 private:
  // `raised` has a code in the upper byte of each element.
  FERRULE_INLINE I16 halves(I16 raised) const {
    const I16 half = (raised * left_) >> right_ & splat<I16>(field_ | INT16_MIN);
    if constexpr (NonFinite) return half | (((half & field_) == nan_) & 0x7E00);
    return half;
  }

  static FERRULE_INLINE F32 canonical(F32 value) {
    if constexpr (NonFinite) return value == value ? value : kQuietNan;
    return value;
  }

  FERRULE_INLINE void put(I16 halves, const float* factors, int64_t i, char* y) {
    const auto factor = [&](int64_t at) FERRULE_INLINED {
      return PerElement ? load<F32>(factors + at) : splat<F32>(factors[at >> factors_.shift]);
    };
    const Pair scaled = from_halves(halves);
    constexpr bool kTwoFactors = PerElement || kChunk > 16;
    const F32 low = factor(i), high = kTwoFactors ? factor(i + kFloats) : low;
    highest_factor_ = max(highest_factor_, kTwoFactors ? max((U32)low, (U32)high) : (U32)low);
    store_rounded<T>(
        y, {canonical(scaled.low * rebias_ * low), canonical(scaled.high * rebias_ * high)});
  }

  Factors factors_;
  int16_t left_;
  int right_;
  int16_t field_, nan_;
  float rebias_;
  uint8_t magnitude_, largest_;
  U8 largest_seen_{};
  U32 highest_factor_{};
};

template <FloatType T, typename Decoder>
__attribute__((noinline)) bool decode_steps(const Steps& steps, const Coding& coding) {
  Decoder decoder(coding);
  const Source from = steps.from;
  const int64_t first = steps.first;
  const bool packed = coding.packed;

  for (int64_t r = 0; r < from.rows; ++r) {
    const int64_t row = steps.row + r;
    const char* const line = from.data + r * from.pitch;
    char* const y = steps.to.data + r * steps.to.pitch;
    const auto start = [&](int64_t i) FERRULE_INLINED {
      const int64_t at = (i - first) >> packed;
      prefetch<kBytes>(from.prefetch, r, at);
      const U8 codes = packed ? unpack_nibbles(line + at) : load<U8>(line + at);
      return decoder.start(codes, row, i);
    };
    const auto finish = [&](const auto& started, int64_t i) FERRULE_INLINED {
      decoder.finish(started, row, i, y + (i - first) * Bits<T>::kSize);
    };
    overlap_steps<kBytes>(first, first + from.count, start, finish);
  }
  return decoder.succeeded();
}

template <FloatType T, bool PerElement>
bool decode_quickly([[maybe_unused]] const Steps& steps, [[maybe_unused]] const Coding& coding) {
#if defined(FERRULE_SHORTCUTS)
  if constexpr (T == FloatType::kBFloat16) {
    if (coding.factors.fast_path == FastPath::kPowers) {
      return decode_steps<T, TableDecoder<PerElement, false>>(steps, coding);
    }
    if (coding.factors.fast_path == FastPath::kTables) {
      return decode_steps<T, TableDecoder<false, true>>(steps, coding);
    }
  }
#endif
  return false;
}

template <FloatType T, bool PerElement>
void decode_by(const Source& codes, const Coding& coding, Target y) {
  for_whole_steps(codes, coding.packed ? 4 : 8, y, 8 * Bits<T>::kSize, [&](const Steps& steps) {
    if (decode_quickly<T, PerElement>(steps, coding)) return;
    if (decode_steps<T, GeneralDecoder<T, PerElement, false>>(steps, coding)) return;
    decode_steps<T, GeneralDecoder<T, PerElement, true>>(steps, coding);
  });
}

template <FloatType T>
void decode(const Source& codes, const Coding& coding, Target y) {
  (coding.factors.shift == kPerElement ? decode_by<T, true> : decode_by<T, false>)(codes, coding,
                                                                                   y);
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_DECODE_H_

// Multiplies rows and casts them to codes.
#ifndef FERRULE_CPU_SIMD_ENCODE_H_
#define FERRULE_CPU_SIMD_ENCODE_H_

#include "../mix.h"
#include "rounding.h"
#include "steps.h"

namespace ferrule::cpu {
namespace {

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

// Where in its chunk each element of an interleaved `low` lies; those of `high` are 4 further.
template <int... I>
FERRULE_INLINE U32 low_positions(std::integer_sequence<int, I...>) {
  return U32{(I / 4 * 8 + I % 4)...};
}

// Serves every value and every multiplier.
template <Wide T, bool PerElement, bool Stochastic>
class GeneralEncoder {
 public:
  FERRULE_INLINE GeneralEncoder(const Coding& coding, const Noise* noise)
      : rounder_(coding.element),
        bytes_(coding.element),
        shift_(coding.factors.shift),
        noise_(Stochastic ? *noise : Noise{}) {}

  FERRULE_INLINE I8 codes(const char* x, const float* multipliers, int64_t row, int64_t i) {
    const Half first = half(x, multipliers, row, i);
    const Half second = half(x + kChunk * Bits<T>::kSize, multipliers, row, i + kChunk);
    const I8 codes = bytes_.join(pack(first.codes, second.codes), pack(first.signs, second.signs));
    return pack(first.nans, second.nans) < 0 ? bytes_.nan() : codes;
  }
  FERRULE_INLINE bool succeeded() const { return true; }

 private:
  struct Half {
    I16 codes, signs, nans;
  };

  FERRULE_INLINE Half half(const char* x, const float* multipliers, int64_t row, int64_t i) const {
    using B = Bits<Wide::kFloat32>;
    const Pair values = load_interleaved<T>(x);
    const Pair factors = factors_at<PerElement>(multipliers, shift_, i);
    const auto low = (I32)(values.low * factors.low), high = (I32)(values.high * factors.high);
    const U32 counters = low_positions(std::make_integer_sequence<int, kFloats>{}) +
                         static_cast<uint32_t>(noise_.counter + row * noise_.per_row + i);
    return {rounder_.codes(sum(low, counters), sum(high, counters + 4)), pack(low, high),
            pack(B::key(low), B::key(high))};
  }

  FERRULE_INLINE I32 sum(I32 bits, U32 counters) const {
    const auto magnitude = (F32)(bits & INT32_MAX);
    if constexpr (!Stochastic) return rounder_.sum(magnitude);
    return rounder_.stochastic_sum(magnitude, (I32)(mix(counters, noise_.key) >> 8));
  }

  Rounder rounder_;
  CodeBytes bytes_;
  int shift_;
  Noise noise_;
};

// Takes the signs from the 16-bit input, so the multipliers must be positive and finite. It fails
// on NaN, which is cheaper to notice than to handle.
template <Wide T, bool PerElement>
class HalfEncoder {
 public:
  FERRULE_INLINE HalfEncoder(const Coding& coding, const Noise*)
      : rounder_(coding.element), bytes_(coding.element), shift_(coding.factors.shift) {}

  FERRULE_INLINE I8 codes(const char* x, const float* multipliers, int64_t, int64_t i) {
    const I16 first = load<I16>(x), second = load<I16>(x + kBytes);
    const I16 low = half(first, multipliers, i), high = half(second, multipliers, i + kChunk);
    return bytes_.join(pack(low, high), pack(first, second));
  }
  FERRULE_INLINE bool succeeded() const { return !any(Bits<T>::key(largest_) < 0); }

 private:
  FERRULE_INLINE I16 half(I16 raw, const float* multipliers, int64_t i) {
    const I16 magnitudes = raw & INT16_MAX;
    largest_ = max(largest_, magnitudes);
    const Pair values = widen_interleaved<T>(magnitudes);
    const Pair factors = factors_at<PerElement>(multipliers, shift_, i);
    return rounder_.codes(rounder_.sum(values.low * factors.low),
                          rounder_.sum(values.high * factors.high));
  }

  Rounder rounder_;
  CodeBytes bytes_;
  int shift_;
  I16 largest_{};
};

// False if the codes are not to be trusted.
template <Wide T, typename Encoder>
__attribute__((noinline)) bool encode_steps(const Steps& steps, const Coding& coding,
                                            const Noise* noise) {
  constexpr int kStep = kBytes * Bits<T>::kSize;
  Encoder encoder(coding, noise);
  const Source from = steps.from;
  const int64_t end = steps.first + from.count;
  const bool packed = coding.packed;
  for (int64_t r = 0; r < from.rows; ++r) {
    const int64_t row = steps.row + r;
    const float* const multipliers = coding.factors.values + row * coding.factors.pitch;
    const char* x = from.data + r * from.pitch;
    char* to = steps.to.data + r * steps.to.pitch;
    for (int64_t i = steps.first; i < end; i += kBytes, x += kStep) {
      prefetch<kStep>(x, from.ahead);
      const auto codes = (U8)unweave(encoder.codes(x, multipliers, row, i));
      if (packed) {
        store(to, pack_nibbles(codes));
        to += kBytes / 2;
      } else {
        store(to, codes);
        to += kBytes;
      }
    }
  }
  return encoder.succeeded();
}

template <Wide T, bool PerElement>
void encode_by(const Source& x, const Coding& coding, const Noise* noise, Target codes) {
  // Only a tensor's multiplier comes from outside, and may be any float.
  const float first = coding.factors.values[0];
  const bool ordinary = first > 0 && first <= kLargest;
  for_whole_steps(x, 8 * Bits<T>::kSize, codes, coding.packed ? 4 : 8, [&](const Steps& steps) {
    if (noise) return encode_steps<T, GeneralEncoder<T, PerElement, true>>(steps, coding, noise);
    if constexpr (T != Wide::kFloat32) {
      if (ordinary && encode_steps<T, HalfEncoder<T, PerElement>>(steps, coding, noise))
        return true;
    }
    return encode_steps<T, GeneralEncoder<T, PerElement, false>>(steps, coding, noise);
  });
}

template <Wide T>
void encode(const Source& x, const Coding& coding, const Noise* noise, Target codes) {
  const bool each = coding.factors.shift == kPerElement;
  (each ? encode_by<T, true> : encode_by<T, false>)(x, coding, noise, codes);
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_ENCODE_H_

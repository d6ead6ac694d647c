// Multiplies rows and casts them to codes.
//
// An encoder takes a step of kBytes elements in two stages, `start` and `finish`. Afterwards it
// says whether it `succeeded`; if not, a slower one does the same rows again.
#ifndef FERRULE_CPU_SIMD_ENCODE_H_
#define FERRULE_CPU_SIMD_ENCODE_H_

#include "fast_paths.h"
#include "mix.h"

namespace ferrule::cpu {
namespace {

// Serves every value and every multiplier.
template <FloatType T, bool PerElement, bool Stochastic>
class GeneralEncoder {
 public:
  struct Half {
    I16 codes, signs, nans;
  };
  struct Started {
    I8 magnitudes, signs, nans;
  };

  FERRULE_INLINE GeneralEncoder(const Coding& coding, const Noise* noise)
      : rounder_(coding.element),
        bytes_(coding.element),
        factors_(coding.factors),
        noise_(Stochastic ? *noise : Noise{}) {}

  FERRULE_INLINE Started start(const char* x, int64_t row, int64_t i) const {
    const Half first = half(x, row, i), second = half(x + kChunk * Bits<T>::kSize, row, i + kChunk);
    return {pack(first.codes, second.codes), pack(first.signs, second.signs),
            pack(first.nans, second.nans)};
  }
  FERRULE_INLINE I8 finish(const Started& started, const char*) const {
    return started.nans < 0 ? bytes_.nan() : bytes_.join(started.magnitudes, started.signs);
  }
  FERRULE_INLINE bool succeeded() const { return true; }

 private:
  FERRULE_INLINE Half half(const char* x, int64_t row, int64_t i) const {
    using B = Bits<FloatType::kFloat32>;
    const Pair values = load_interleaved<T>(x), factors = factors_at<PerElement>(factors_, row, i);
    const auto low = (I32)(values.low * factors.low), high = (I32)(values.high * factors.high);
    const U32 counters =
        positions<2>() + static_cast<uint32_t>(noise_.counter + row * noise_.per_row + i);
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
  Factors factors_;
  Noise noise_;
};

// Takes the signs from the 16-bit input, so the multipliers must be positive and finite. It fails
// on NaN, which is cheaper to notice than to handle.
template <FloatType T, bool PerElement>
class HalfEncoder {
 public:
  struct Started {
    I32 sums[4];
  };

  FERRULE_INLINE HalfEncoder(const Coding& coding, const Noise*)
      : rounder_(coding.element), bytes_(coding.element), factors_(coding.factors) {}

  FERRULE_INLINE Started start(const char* x, int64_t row, int64_t i) {
    Started started;
    FERRULE_UNROLL
    for (int k = 0; k < 2; ++k) {
      const I16 magnitudes = load<I16>(x + k * kBytes) & INT16_MAX;
      largest_ = max(largest_, magnitudes);
      const Pair values = widen_interleaved<T>(magnitudes);
      const Pair factors = factors_at<PerElement>(factors_, row, i + k * kChunk);
      started.sums[2 * k] = rounder_.sum(values.low * factors.low);
      started.sums[2 * k + 1] = rounder_.sum(values.high * factors.high);
    }
    return started;
  }
  FERRULE_INLINE I8 finish(const Started& started, const char* x) const {
    const auto& sums = started.sums;
    return bytes_.join(pack(rounder_.codes(sums[0], sums[1]), rounder_.codes(sums[2], sums[3])),
                       signs_of(x));
  }
  FERRULE_INLINE bool succeeded() const { return !any(Bits<T>::key(largest_) < 0); }

 private:
  Rounder rounder_;
  CodeBytes bytes_;
  Factors factors_;
  I16 largest_{};
};

template <FloatType T, typename Encoder>
__attribute__((noinline)) bool encode_steps(const Steps& steps, const Coding& coding,
                                            const Noise* noise) {
  constexpr int kSize = Bits<T>::kSize;
  Encoder encoder(coding, noise);
  const Source from = steps.from;
  const int64_t first = steps.first;
  const bool packed = coding.packed;

  for (int64_t r = 0; r < from.rows; ++r) {
    const int64_t row = steps.row + r;
    const char* const x = from.data + r * from.pitch;
    char* to = steps.to.data + r * steps.to.pitch;
    const auto start = [&](int64_t i) FERRULE_INLINED {
      prefetch<kBytes * kSize>(from.prefetch, r, (i - first) * kSize);
      return encoder.start(x + (i - first) * kSize, row, i);
    };
    const auto finish = [&](const auto& started, int64_t i) FERRULE_INLINED {
      const auto codes = (U8)encoder.finish(started, x + (i - first) * kSize);

      if (packed) {
        store(to, pack_nibbles<true>(codes));
        to += kBytes / 2;
      } else {
        store(to, unweave(codes));
        to += kBytes;
      }
    };
    overlap_steps<kBytes>(first, first + from.count, start, finish);
  }
  return encoder.succeeded();
}

template <FloatType T, bool PerElement>
bool encode_quickly(const Steps& steps, const Coding& coding) {
#if defined(FERRULE_SHORTCUTS)
  if constexpr (T == FloatType::kBFloat16) {
    if (coding.factors.fast_path == FastPath::kPowers) {
      if (sign_bit(coding.element) == 8)
        return encode_steps<T, NibbleEncoder<PerElement>>(steps, coding, nullptr);
      return encode_steps<T, PowerEncoder<PerElement>>(steps, coding, nullptr);
    }
  }
#endif
  if constexpr (T != FloatType::kFloat32) {
    // Only a tensor's multiplier comes from outside, and may be any float.
    if (const float first = coding.factors.values[0]; first > 0 && first <= kLargest) {
      return encode_steps<T, HalfEncoder<T, PerElement>>(steps, coding, nullptr);
    }
  }
  return false;
}

template <FloatType T, bool PerElement>
void encode_by(const Source& x, const Coding& coding, const Noise* noise, Target codes) {
  for_whole_steps(x, 8 * Bits<T>::kSize, codes, coding.packed ? 4 : 8, [&](const Steps& steps) {
    if (noise) {
      encode_steps<T, GeneralEncoder<T, PerElement, true>>(steps, coding, noise);
    } else if (!encode_quickly<T, PerElement>(steps, coding)) {
      encode_steps<T, GeneralEncoder<T, PerElement, false>>(steps, coding, nullptr);
    }
  });
}

template <FloatType T>
void encode(const Source& x, const Coding& coding, const Noise* noise, Target codes) {
  const bool each = coding.factors.shift == kPerElement;
  (each ? encode_by<T, true> : encode_by<T, false>)(x, coding, noise, codes);
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_ENCODE_H_

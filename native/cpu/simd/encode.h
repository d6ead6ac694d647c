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

// Those of the low half of the interleaved chunk that starts at element i.
FERRULE_INLINE U32 counters_at(const Noise& noise, int64_t row, int64_t i) {
  return positions<2>() + static_cast<uint32_t>(noise.counter + row * noise.per_row + i);
}

FERRULE_INLINE I32 random_bits(U32 counters, const Noise& noise) {
  return (I32)(mix(counters, noise.key) >> 8);
}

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
    return {codes((F32)(low & INT32_MAX), (F32)(high & INT32_MAX), row, i), pack(low, high),
            pack(B::key(low), B::key(high))};
  }

  FERRULE_INLINE I16 codes(F32 low, F32 high, int64_t row, int64_t i) const {
    if constexpr (!Stochastic) return rounder_.codes(rounder_.sum(low), rounder_.sum(high));
    const U32 counters = counters_at(noise_, row, i);
    return pack(rounder_.stochastic_code(low, random_bits(counters, noise_)),
                rounder_.stochastic_code(high, random_bits(counters + 4, noise_)));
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

// The same with stochastic rounding. The hash's chain of steps is long, and its constants take
// registers, so it runs in a loop of its own for a few steps ahead.
template <FloatType T, bool PerElement>
class StochasticHalfEncoder {
 public:
  struct Started {
    I16 codes[2];
  };

  FERRULE_INLINE StochasticHalfEncoder(const Coding& coding, const Noise* noise)
      : rounder_(coding.element),
        bytes_(coding.element),
        factors_(coding.factors),
        noise_(*noise) {}

  FERRULE_INLINE Started start(const char* x, int64_t row, int64_t i) {
    if (row != row_ || i >= end_) draw(row, i);
    const int32_t* const random = random_ + (i + kAhead - end_);
    Started started;
    FERRULE_UNROLL
    for (int k = 0; k < 2; ++k) {
      const I16 magnitudes = load<I16>(x + k * kBytes) & INT16_MAX;
      largest_ = max(largest_, magnitudes);
      const Pair values = widen_interleaved<T>(magnitudes);
      const Pair factors = factors_at<PerElement>(factors_, row, i + k * kChunk);
      const int32_t* const own = random + k * kChunk;
      started.codes[k] =
          pack(rounder_.stochastic_code(values.low * factors.low, load<I32>(own)),
               rounder_.stochastic_code(values.high * factors.high, load<I32>(own + kFloats)));
    }
    return started;
  }
  FERRULE_INLINE I8 finish(const Started& started, const char* x) const {
    return bytes_.join(pack(started.codes[0], started.codes[1]), signs_of(x));
  }
  FERRULE_INLINE bool succeeded() const { return !any(Bits<T>::key(largest_) < 0); }

 private:
  static constexpr int kAhead = 256;

  FERRULE_INLINE void draw(int64_t row, int64_t i) {
    U32 counters = counters_at(noise_, row, i);
    const Noise noise = noise_;
    for (int at = 0; at < kAhead; at += kChunk, counters += kChunk) {
      store(random_ + at, random_bits(counters, noise));
      store(random_ + at + kFloats, random_bits(counters + 4, noise));
    }
    row_ = row;
    end_ = i + kAhead;
  }

  Rounder rounder_;
  CodeBytes bytes_;
  Factors factors_;
  Noise noise_;
  I16 largest_{};
  int64_t row_ = -1, end_ = 0;
  alignas(kBytes) int32_t random_[kAhead];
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
bool encode_quickly(const Steps& steps, const Coding& coding, const Noise* noise) {
#if defined(FERRULE_SHORTCUTS)
  if constexpr (T == FloatType::kBFloat16) {
    if (!noise && coding.factors.fast_path == FastPath::kPowers) {
      if (sign_bit(coding.element) == 8)
        return encode_steps<T, NibbleEncoder<PerElement>>(steps, coding, nullptr);
      return encode_steps<T, PowerEncoder<PerElement>>(steps, coding, nullptr);
    }
  }
#endif
  if constexpr (T != FloatType::kFloat32) {
    // Only a tensor's multiplier comes from outside, and may be any float.
    if (const float first = coding.factors.values[0]; first > 0 && first <= kLargest) {
      if (noise) return encode_steps<T, StochasticHalfEncoder<T, PerElement>>(steps, coding, noise);
      return encode_steps<T, HalfEncoder<T, PerElement>>(steps, coding, nullptr);
    }
  }
  return false;
}

template <FloatType T, bool PerElement>
void encode_by(const Source& x, const Coding& coding, const Noise* noise, Target codes) {
  for_whole_steps(x, 8 * Bits<T>::kSize, codes, coding.packed ? 4 : 8, [&](const Steps& steps) {
    if (encode_quickly<T, PerElement>(steps, coding, noise)) return;
    if (noise) {
      encode_steps<T, GeneralEncoder<T, PerElement, true>>(steps, coding, noise);
    } else {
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

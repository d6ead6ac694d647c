// The loops for float32 scales of any block, and for their search.
#ifndef FERRULE_CPU_SIMD_FLOAT_BLOCKS_H_
#define FERRULE_CPU_SIMD_FLOAT_BLOCKS_H_

#include "float_types.h"

namespace ferrule::cpu {
namespace {

inline void repeat(const float* entries, int64_t width, int64_t first, int64_t count, float* to) {
  entries += first / width;
  int64_t end = width - first % width;
  for (int64_t at = 0; at < count; at = end, end += width) {
    // What a vector writes past the end of a block, the next block overwrites.
    const auto entry = (F32)splat<I32>(bits_of(*entries++));
    for (int64_t i = at; i < min(end, count); i += kFloats) store(to + i, entry);
  }
}

inline void divide(float* values, const float* divisors, int64_t count) {
  for (int64_t i = 0; i < count; i += kFloats) {
    store(values + i, load<F32>(values + i) / load<F32>(divisors + i));
  }
}

inline void candidate_errors(const float* shares, const float* table, float* errors) {
  constexpr int kVectors = 2;
  for (int first = 0; first < kSignificands; first += kVectors * kFloats) {
    F32 sums[kPricedAtOnce][kVectors] = {};
    for (int bin = 0; bin < kSignificands; ++bin) {
      FERRULE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const F32 entries = load<F32>(table + bin * kSignificands + first + v * kFloats);
        FERRULE_UNROLL
        for (int k = 0; k < kPricedAtOnce; ++k) {
          sums[k][v] += entries * shares[k * kSignificands + bin];
        }
      }
    }
    FERRULE_UNROLL
    for (int k = 0; k < kPricedAtOnce; ++k) {
      FERRULE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(errors + k * kSignificands + first + v * kFloats, sums[k][v]);
      }
    }
  }
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_FLOAT_BLOCKS_H_

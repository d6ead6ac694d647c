// Walks a rectangle in steps of kBytes elements, for encoding and decoding alike.
#ifndef FERRULE_CPU_SIMD_STEPS_H_
#define FERRULE_CPU_SIMD_STEPS_H_

#include "wide.h"

namespace ferrule::cpu {
namespace {

// Rows that are a whole number of steps long. They start at element `first` of row `row`, which is
// what factors and random bits are looked up by.
struct Steps {
  Source from;
  Target to;
  int64_t row, first;
};

// Calls `body(steps)` on the rectangle, and on a padded copy of the ragged end of each row. The
// sizes are those of one element, in bits.
template <typename Body>
FERRULE_INLINE void for_whole_steps(const Source& from, int from_bits, Target to, int to_bits,
                                    const Body& body) {
  const int64_t rest = from.count % kBytes, whole = from.count - rest;
  if (whole) body(Steps{{from.data, from.pitch, from.rows, whole, from.ahead}, to, 0, 0});
  if (!rest) return;
  alignas(kBytes) char padded[kBytes * sizeof(float)] = {}, last[kBytes * sizeof(float)];
  for (int64_t row = 0; row < from.rows; ++row) {
    std::memcpy(padded, from.data + row * from.pitch + whole * from_bits / 8, rest * from_bits / 8);
    body(Steps{{padded, 0, 1, kBytes, 0}, {last, 0}, row, whole});
    std::memcpy(to.data + row * to.pitch + whole * to_bits / 8, last, rest * to_bits / 8);
  }
}

struct FirstHalves {
  static constexpr int source(int i, int n) { return i < n / 2 ? i : n + i; }
};

// The interleaved factors of the chunk that starts at element i.
template <bool PerElement>
FERRULE_INLINE Pair factors_at(const float* values, int shift, int64_t i) {
  if constexpr (PerElement && kLanes == 2) {
    return {(F32)load_lanes(values + i, 32), (F32)load_lanes(values + i + 4, 32)};
  } else if constexpr (PerElement) {
    return interleaved(load_pair(values + i));
  }
  F32 value = splat<F32>(values[i >> shift]);
  if constexpr (kChunk > 16) {
    value = shuffle<FirstHalves, float>(value, splat<F32>(values[(i + 16) >> shift]));
  }
  return {value, value};
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_STEPS_H_

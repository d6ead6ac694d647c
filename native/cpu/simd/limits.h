// What the benchmark compares with: loops that move the same bytes and do next to nothing else.
// Each is the fastest that was found; streamed stores and other prefetches only slowed them.
#ifndef FERRULE_CPU_SIMD_LIMITS_H_
#define FERRULE_CPU_SIMD_LIMITS_H_

#include "steps.h"

namespace ferrule::cpu {
namespace {

inline uint8_t limit_read(const char* wide, int64_t bytes) {
  const U8 all =
      reduce<U8>(wide, bytes, [](U8 value) { return value; }, [](U8 a, U8 b) { return a | b; });
  return any(all);
}

// Each result is the OR of some bytes that it stands for.
template <int Ratio>
void narrow_by(const char* wide, int64_t count, char* first, char* second) {
  int64_t i = 0;
  for (; i + kBytes <= count; i += kBytes) {
    U8 narrow{};
    FERRULE_UNROLL
    for (int k = 0; k < Ratio; ++k) narrow |= load<U8>(wide + i * Ratio + k * kBytes);
    store(first + i, narrow);
    if (second) store(second + i, narrow);
  }
  for (; i < count; ++i) {
    first[i] = wide[i * Ratio];
    if (second) second[i] = first[i];
  }
}

inline void limit_narrow(const char* wide, int64_t bytes, int ratio, char* first, char* second) {
  (ratio == 2 ? narrow_by<2> : narrow_by<4>)(wide, bytes / ratio, first, second);
}

template <int Ratio>
void widen_by(const char* narrow, int64_t count, char* wide) {
  int64_t i = 0;
  for (; i + kBytes <= count; i += kBytes) {
    const U8 value = load<U8>(narrow + i);
    prefetch<kBytes>(narrow + i, kReadAhead);
    prefetch<Ratio * kBytes>(wide + i * Ratio, kReadAhead);
    FERRULE_UNROLL
    for (int k = 0; k < Ratio; ++k) store(wide + i * Ratio + k * kBytes, value);
  }
  for (; i < count; ++i) std::memset(wide + i * Ratio, narrow[i], Ratio);
}

inline void limit_widen(const char* narrow, int64_t bytes, int ratio, char* wide) {
  (ratio == 2 ? widen_by<2> : widen_by<4>)(narrow, bytes / ratio, wide);
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_LIMITS_H_

// What the benchmark compares with: loops that move the same bytes and do next to nothing else.
#ifndef FERRULE_CPU_SIMD_LIMITS_H_
#define FERRULE_CPU_SIMD_LIMITS_H_

#include "intrinsics.h"

namespace ferrule::cpu {
namespace {

// Each result is the OR of the bytes that it stands for, in no particular order.
template <int Ratio>
FERRULE_INLINE U8 gather_step(const char* wide) {
  prefetch<Ratio * kBytes>(wide, kReadAhead);
  U8 all{};
  FERRULE_UNROLL
  for (int i = 0; i < Ratio; ++i) all |= load<U8>(wide + i * kBytes);
  return all;
}

inline uint8_t limit_read(const char* wide, int64_t bytes) {
  U8 all{};
  int64_t at = 0;
  for (; at + 4 * kBytes <= bytes; at += 4 * kBytes) all |= gather_step<4>(wide + at);
  uint8_t result = 0;
  for (int i = 0; i < kBytes; ++i) result |= all[i];
  for (; at < bytes; ++at) result |= wide[at];
  return result;
}

template <int Ratio>
void narrow_by(const char* wide, int64_t count, char* first, char* second) {
  int64_t i = 0;
  for (; i + kBytes <= count; i += kBytes) {
    const U8 narrow = gather_step<Ratio>(wide + i * Ratio);
    store(first + i, narrow);
    if (second) store(second + i, narrow);
  }
  for (; i < count; ++i) {
    first[i] = limit_read(wide + i * Ratio, Ratio);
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
    const U8 value = gather_step<1>(narrow + i);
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

// Signal and noise energy.
#ifndef FERRULE_CPU_SIMD_MEASURE_H_
#define FERRULE_CPU_SIMD_MEASURE_H_

#include "float_types.h"

namespace ferrule::cpu {
namespace {

inline Sums sum_squares(const float* x, const float* y, int64_t count) {
  // As many running sums as the widest vector has, so that every width adds in the same order.
  constexpr int kSums = 8, kVectors = kSums / kDoubles;
  F64 signal[kVectors] = {}, noise[kVectors] = {}, worst[kVectors] = {};
  for (int64_t i = 0; i < count; i += kSums) {
    FERRULE_UNROLL
    for (int k = 0; k < kVectors; ++k) {
      const F64 value = load_doubles(x + i + k * kDoubles);
      const F64 miss = value - load_doubles(y + i + k * kDoubles), square = miss * miss;
      signal[k] += value * value;
      noise[k] += square;
      worst[k] = max(square, worst[k]);
    }
  }
  Sums total{};
  FERRULE_UNROLL
  for (int i = 0; i < kSums; ++i) {
    total.signal += signal[i / kDoubles][i % kDoubles];
    total.noise += noise[i / kDoubles][i % kDoubles];
    total.worst = max<double>(total.worst, worst[i / kDoubles][i % kDoubles]);
  }
  // In binary floating point, the root of a rounded square is the magnitude again.
  total.worst = __builtin_sqrt(total.worst);
  return total;
}

inline Sums measure(float* x, float* y, int64_t count) {
  Sums total = sum_squares(x, y, count);
  if (total.noise <= __DBL_MAX__) return total;
  int64_t skipped = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (__builtin_isfinite(x[i]) && __builtin_isfinite(y[i])) continue;
    x[i] = y[i] = 0;
    ++skipped;
  }
  total = sum_squares(x, y, count);
  total.skipped = skipped;
  return total;
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_MEASURE_H_

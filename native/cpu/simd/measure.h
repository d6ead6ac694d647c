// Signal and noise energy.
#ifndef FERRULE_CPU_SIMD_MEASURE_H_
#define FERRULE_CPU_SIMD_MEASURE_H_

#include "wide.h"

namespace ferrule::cpu {
namespace {

inline Sums measure(const float* x, const float* y, int64_t count) {
  // As many running sums as the widest vector has floats, so that every width adds in one order.
  constexpr int kSums = 16, kDoubles = kFloats / 2, kVectors = kSums / kDoubles;
  F64 signal[kVectors] = {}, noise[kVectors] = {}, worst{};
  I32 skipped{};
  for (int64_t i = 0; i < count; i += kSums) {
    FERRULE_UNROLL
    for (int k = 0; k < kSums / kFloats; ++k) {
      const I32 first = load<I32>(x + i + k * kFloats), second = load<I32>(y + i + k * kFloats);
      const I32 skip = max(first & INT32_MAX, second & INT32_MAX) >= kInfinity;
      const Doubles values = to_doubles((F32)(first & ~skip));
      const Doubles others = to_doubles((F32)(second & ~skip));
      const F64 low = values.low - others.low, high = values.high - others.high;
      signal[2 * k] += values.low * values.low;
      signal[2 * k + 1] += values.high * values.high;
      noise[2 * k] += low * low;
      noise[2 * k + 1] += high * high;
      const auto magnitude = [](F64 value) { return (F64)((U64)value & INT64_MAX); };
      worst = max(worst, max(magnitude(low), magnitude(high)));
      skipped -= skip;
    }
  }
  Sums total{};
  FERRULE_UNROLL
  for (int i = 0; i < kSums; ++i) {
    total.signal += signal[i / kDoubles][i % kDoubles];
    total.noise += noise[i / kDoubles][i % kDoubles];
    if (i < kDoubles) total.worst = max<double>(total.worst, worst[i]);
    if (i < kFloats) total.skipped += skipped[i];
  }
  return total;
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_MEASURE_H_

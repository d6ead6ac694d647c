// The keys of stochastic rounding, and its definition for every back end.
//
// Scales are chosen as without a seed. An element's random bits depend only on the seed and on its
// row-major index i in the input, so threads, devices and the layout do not change them. All of
// this is unsigned 32-bit arithmetic, and the constants of `mix` are those of Chris Wellons's
// lowbias32:
//
//   mix(v, k):  v ^= v >> 16;  v *= 0x7FEB352D;  v ^= k
//               v ^= v >> 15;  v *= 0x846CA68B;  return v ^ (v >> 16)
//
//   lo, hi = the halves of the seed (hi = 0 for a 32-bit seed)
//   k0 = mix(lo + 0x9E3779B9, mix(hi, 0))
//   k1 = mix(hi + 0x85EBCA6B, k0)
//   r  = mix(i + k0, k1) >> 8                 24 bits; i is taken modulo 2^32
//
// Let a = min(|x * m|, MAX) for the multiplier m, and let `step` be the format's spacing at a:
// 2^(max(floor(log2 a), 1 - bias) - p) for p mantissa bits. The rounded magnitude is
// step * ((trunc(a / step * 2^24) + r) >> 24). Signs and NaN are as in the ordinary cast, and a
// value that the format holds never changes.
#ifndef FERRULE_CPU_RUNTIME_NOISE_H_
#define FERRULE_CPU_RUNTIME_NOISE_H_

#include <cstring>

#include "../simd/mix.h"
#include "operation.h"

namespace ferrule::cpu {

// For the first element of `x`. `seed` holds one 32-bit or 64-bit integer.
inline Noise noise_of(const Array& seed, const Array& x) {
  uint32_t halves[2] = {};
  std::memcpy(halves, seed.data, seed.item_bytes);
  const uint32_t first = mix(halves[0] + 0x9E3779B9u, mix(halves[1], 0));
  return {first, static_cast<uint32_t>(x.columns), mix(halves[1] + 0x85EBCA6Bu, first)};
}

// For the rectangle that starts at the row-major `index`.
inline Noise noise_at(Noise noise, int64_t index) {
  noise.counter += static_cast<uint32_t>(index);
  return noise;
}

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_RUNTIME_NOISE_H_

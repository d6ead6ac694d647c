// The keys of stochastic rounding.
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

// The hash behind stochastic rounding, for one uint32_t or a vector of them. runtime/noise.h
// defines it, and says where its constants come from.
#ifndef FERRULE_CPU_SIMD_MIX_H_
#define FERRULE_CPU_SIMD_MIX_H_

#include <cstdint>

namespace ferrule::cpu {

// Static, so that each instruction set keeps its own copy.
template <typename V>
static inline __attribute__((always_inline)) V mix(V value, uint32_t key) {
  value = (value ^ value >> 16) * 0x7FEB352Du ^ key;
  value = (value ^ value >> 15) * 0x846CA68Bu;
  return value ^ value >> 16;
}

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_MIX_H_

// Reads and writes float32, bfloat16 and float16, 2 * kFloats values at a time.
#ifndef FERRULE_CPU_SIMD_FLOAT_TYPES_H_
#define FERRULE_CPU_SIMD_FLOAT_TYPES_H_

#include "intrinsics.h"

namespace ferrule::cpu {
namespace {

constexpr int kChunk = 2 * kFloats;
constexpr int32_t kInfinity = 0x7F800000;
constexpr float kLargest = __FLT_MAX__;
constexpr float kQuietNan = __builtin_nanf("");

template <FloatType T>
struct Bits {
  using Scalar = std::conditional_t<T == FloatType::kFloat32, int32_t, int16_t>;
  using Signed = Vector<Scalar>;
  using Unsigned = Vector<std::make_unsigned_t<Scalar>>;
  static constexpr int kSize = sizeof(Scalar);
  static constexpr Scalar kMagnitude = T == FloatType::kFloat32 ? INT32_MAX : INT16_MAX;
  static constexpr Scalar kZeroKey = kMagnitude - (T == FloatType::kFloat32    ? kInfinity
                                                   : T == FloatType::kBFloat16 ? 0x7F80
                                                                               : 0x7C00);

  // Integers in the order of the magnitudes, in which NaN has wrapped round to below zero.
  static FERRULE_INLINE Signed key(Signed raw) {
    return (Signed)((Unsigned)(raw & kMagnitude) + kZeroKey);
  }
  static FERRULE_INLINE Signed magnitude(Signed key) {
    return max(key, splat<Signed>(kZeroKey)) - kZeroKey;
  }
};

// In natural order.
template <FloatType T>
FERRULE_INLINE Pair widen(I16 raw) {
  if constexpr (T == FloatType::kFloat16) return from_halves(raw);
  const I16 woven = weave(raw);
  return {(F32)zip_low<int16_t>(I16{}, woven), (F32)zip_high<int16_t>(I16{}, woven)};
}

FERRULE_INLINE Pair load_pair(const void* from) {
  return {load<F32>(from), load<F32>(bytes_after(from, kBytes))};
}

FERRULE_INLINE void store_pair(void* to, Pair values) {
  store(to, values.low);
  store(static_cast<char*>(to) + kBytes, values.high);
}

template <FloatType T>
FERRULE_INLINE Pair widen_interleaved(I16 raw) {
  if constexpr (T == FloatType::kFloat16) return from_halves(unweave(raw));
  return {(F32)zip_low<int16_t>(I16{}, raw), (F32)zip_high<int16_t>(I16{}, raw)};
}

template <FloatType T>
FERRULE_INLINE Pair load_interleaved(const void* from) {
  if constexpr (T == FloatType::kFloat32) return interleaved(load_pair(from));
  return widen_interleaved<T>(load<I16>(from));
}

// A NaN must not have all of its upper mantissa bits set, or rounding would carry out of it.
FERRULE_INLINE I32 round_to_bfloat16(F32 value) {
  const auto bits = (U32)value;
  return (I32)(bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <FloatType T>
FERRULE_INLINE void store_rounded(void* to, Pair values) {
  if constexpr (T == FloatType::kFloat32) {
    store_pair(to, values);
  } else if constexpr (T == FloatType::kFloat16) {
    store(to, to_halves(values));
  } else {
    store(to, unweave(pack(round_to_bfloat16(values.low), round_to_bfloat16(values.high))));
  }
}

// Fills the last chunk of `y` with zeros.
template <FloatType T>
void widen_row(const void* x, int64_t count, float* y) {
  constexpr int kSize = Bits<T>::kSize;
  for (int64_t i = 0; i < count; i += kChunk) {
    const char* from = bytes_after(x, i * kSize);
    const int64_t left = (count - i) * kSize;
    if constexpr (T == FloatType::kFloat32) {
      store(y + i, load_up_to<F32>(from, left));
      store(y + i + kFloats, load_up_to<F32>(from + kBytes, left - kBytes));
    } else {
      store_pair(y + i, widen<T>(load_up_to<I16>(from, left)));
    }
  }
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_FLOAT_TYPES_H_

// The compiler's vector types at this build's width, and the shuffles that the loops share.
//
// All of simd/ has internal linkage and calls no inline function of the standard library, so that
// no code for one instruction set can stand in for another's.
//
// A "lane" is 16 bytes. x86 zips and packs within lanes, and crossing them costs more.
#ifndef FERRULE_CPU_SIMD_VECTOR_H_
#define FERRULE_CPU_SIMD_VECTOR_H_

#include <cstring>
#include <type_traits>
#include <utility>

#include "../primitives.h"

#define FERRULE_INLINE inline __attribute__((always_inline))
#define FERRULE_INLINED __attribute__((always_inline))
#define FERRULE_UNROLL _Pragma("GCC unroll 16")

namespace ferrule::cpu {
namespace {

#if defined(FERRULE_ISA_Avx512)
constexpr int kBytes = 64;
#elif defined(FERRULE_ISA_Avx2)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
constexpr int kLanes = kBytes / 16;
constexpr int kFloats = kBytes / 4;
constexpr int kDoubles = kBytes / 8;
constexpr int kLine = 64;
// How far ahead a sequential read asks for memory, in bytes.
constexpr int kReadAhead = 1024;

template <typename T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <typename T, int Bytes = kBytes>
using Vector = typename VectorOf<T, Bytes>::type;

using I8 = Vector<int8_t>;
using U8 = Vector<uint8_t>;
using I16 = Vector<int16_t>;
using U16 = Vector<uint16_t>;
using I32 = Vector<int32_t>;
using U32 = Vector<uint32_t>;
using U64 = Vector<uint64_t>;
using F32 = Vector<float>;
using F64 = Vector<double>;
using HalfBytes = Vector<uint8_t, kBytes / 2>;

template <typename V>
using ScalarOf = std::decay_t<decltype(std::declval<V>()[0])>;
template <typename V>
constexpr int kCount = sizeof(V) / sizeof(ScalarOf<V>);

// 2 * kFloats values. "Interleaved" means that `low` has the first four of every eight, which is
// what a zip of 16-bit values gives and what a pack undoes.
struct Pair {
  F32 low, high;
};

template <typename V>
FERRULE_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

template <typename V>
FERRULE_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof(value));
}

// Zeros take the place of what lies past `bytes`.
template <typename V>
FERRULE_INLINE V load_up_to(const void* from, int64_t bytes) {
  if (__builtin_expect(bytes >= int64_t{sizeof(V)}, 1)) return load<V>(from);
  alignas(V) char padded[sizeof(V)] = {};
  if (bytes > 0) std::memcpy(padded, from, bytes);
  return load<V>(padded);
}

template <typename V>
FERRULE_INLINE V splat(ScalarOf<V> value) {
  return value - V{};
}

template <typename V>
FERRULE_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <typename V>
FERRULE_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

FERRULE_INLINE int32_t bits_of(float value) { return load<int32_t>(&value); }
FERRULE_INLINE float power_of_two(int exponent) {
  const int32_t bits = (exponent + 127) << 23;
  return load<float>(&bits);
}

FERRULE_INLINE const char* bytes_after(const void* start, int64_t bytes) {
  return static_cast<const char*>(start) + bytes;
}

template <int Bytes>
FERRULE_INLINE void prefetch(const void* near, int64_t distance) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(near) + distance;
  FERRULE_UNROLL
  for (int offset = 0; offset < Bytes; offset += kLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset));
  }
}

template <int Bytes>
FERRULE_INLINE void prefetch(const Prefetch& ahead, int64_t row, int64_t byte) {
  prefetch<Bytes>(nullptr, ahead.address + row * ahead.pitch + (byte >> ahead.shift));
}

template <typename Pattern, typename V, int... I>
FERRULE_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::source(I, sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::source(I, sizeof...(I))...});
#endif
}

// Element i of n is element Pattern::source(i, n) of a followed by b, all seen as T.
template <typename Pattern, typename T, typename V>
FERRULE_INLINE V shuffle(V a, V b) {
  using As = Vector<T, sizeof(V)>;
  return (V)shuffle<Pattern>((As)a, (As)b, std::make_integer_sequence<int, kCount<As>>{});
}

template <int Stride, int... I>
FERRULE_INLINE U32 positions(std::integer_sequence<int, I...>) {
  return U32{(I / 4 * 4 * Stride + I % 4)...};
}

// 0, 1, 2 and so on, with each lane starting `Stride` lanes after the last.
template <int Stride>
FERRULE_INLINE U32 positions() {
  return positions<Stride>(std::make_integer_sequence<int, kFloats>{});
}

// Alternates runs of `Run` elements from one half of each `Span` (0: the whole) of a and b.
template <int Half, int Span, int Run = 1>
struct Zip {
  static constexpr int source(int i, int n) {
    const int span = Span ? Span : n, at = i % span;
    return i - at + Half * span / 2 + at / (2 * Run) * Run + at % Run + at / Run % 2 * n;
  }
};

// The even or odd runs of `Run` elements.
template <int Odd, int Run = 1>
struct Unzip {
  static constexpr int source(int i, int) { return (i / Run * 2 + Odd) * Run + i % Run; }
};

template <typename T, typename V>
FERRULE_INLINE V zip_low(V a, V b) {
  return shuffle<Zip<0, 16 / sizeof(T)>, T>(a, b);
}

template <typename T, typename V>
FERRULE_INLINE V zip_high(V a, V b) {
  return shuffle<Zip<1, 16 / sizeof(T)>, T>(a, b);
}

struct Weave {
  static constexpr int source(int i, int n) { return i / 2 + i % 2 * n / 2; }
};
struct Unweave {
  static constexpr int source(int i, int n) { return 2 * i % n + 2 * i / n; }
};

// Before zips, so that zip_low holds the first half of the vector and zip_high the second.
template <typename V>
FERRULE_INLINE V weave(V value) {
  return shuffle<Weave, uint64_t>(value, value);
}

// After a pack, so that the first operand fills the first half.
template <typename V>
FERRULE_INLINE V unweave(V value) {
  return shuffle<Unweave, uint64_t>(value, value);
}

FERRULE_INLINE Pair interleaved(Pair natural) {
  return {shuffle<Unzip<0, 2>, uint64_t>(natural.low, natural.high),
          shuffle<Unzip<1, 2>, uint64_t>(natural.low, natural.high)};
}

template <typename V>
FERRULE_INLINE Vector<ScalarOf<V>, 16> lane(V value, int index) {
  return load<Vector<ScalarOf<V>, 16>>(bytes_after(&value, 16 * index));
}

// Transposes the square of T that the vectors form in each lane.
template <typename T, typename V, int N>
FERRULE_INLINE void transpose_lanes(V (&rows)[N]) {
  static_assert(N * sizeof(T) == 16);
  FERRULE_UNROLL
  for (int round = 1; round < N; round *= 2) {
    V zipped[N];
    FERRULE_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      zipped[2 * i] = zip_low<T>(rows[i], rows[i + N / 2]);
      zipped[2 * i + 1] = zip_high<T>(rows[i], rows[i + N / 2]);
    }
    FERRULE_UNROLL
    for (int i = 0; i < N; ++i) rows[i] = zipped[i];
  }
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_VECTOR_H_

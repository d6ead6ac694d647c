// Walks memory in steps of whole vectors.
#ifndef FERRULE_CPU_SIMD_STEPS_H_
#define FERRULE_CPU_SIMD_STEPS_H_

#include "float_types.h"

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
  if (whole) body(Steps{{from.data, from.pitch, from.rows, whole, from.prefetch}, to, 0, 0});
  if (!rest) return;
  alignas(kBytes) char padded[kBytes * sizeof(float)] = {}, last[kBytes * sizeof(float)];
  for (int64_t row = 0; row < from.rows; ++row) {
    std::memcpy(padded, from.data + row * from.pitch + whole * from_bits / 8, rest * from_bits / 8);
    body(Steps{{padded, 0, 1, kBytes, from.prefetch}, {last, 0}, row, whole});
    std::memcpy(to.data + row * to.pitch + whole * to_bits / 8, last, rest * to_bits / 8);
  }
}

// Combines `key` of each vector, with zeros past the end. Memory delivers four streams faster than
// one.
template <typename V, typename Key, typename Combine>
FERRULE_INLINE V reduce(const void* x, int64_t bytes, const Key& key, const Combine& combine) {
  constexpr int kStreams = 4;
  const int64_t part = bytes / (kStreams * kLine) * kLine;
  V totals[kStreams] = {};
  for (int64_t at = 0; at < part; at += kLine) {
    FERRULE_UNROLL
    for (int k = 0; k < kStreams; ++k) {
      const char* const line = bytes_after(x, k * part + at);
      prefetch<kLine>(line, kReadAhead);
      FERRULE_UNROLL
      for (int i = 0; i < kLine; i += kBytes)
        totals[k] = combine(totals[k], key(load<V>(line + i)));
    }
  }
  V total = combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]));
  for (int64_t at = kStreams * part; at < bytes; at += kBytes) {
    total = combine(total, key(load_up_to<V>(bytes_after(x, at), bytes - at)));
  }
  return total;
}

// The entry of type T that serves each part of the chunk that starts at element i.
template <typename T>
FERRULE_INLINE Vector<T> spread(const void* entries, int shift, int64_t i) {
  const auto entry = [&](int64_t at) FERRULE_INLINED {
    return load<T>(bytes_after(entries, (at >> shift) * sizeof(T)));
  };
#if defined(FERRULE_ISA_Avx512)
  using Sixteen = Vector<T, kBytes / 2>;
  return (Vector<T>)join((Half)splat<Sixteen>(entry(i)), (Half)splat<Sixteen>(entry(i + 16)));
#else
  return splat<Vector<T> >(entry(i));
#endif
}

// The interleaved factors of the chunk that starts at element i.
template <bool PerElement>
FERRULE_INLINE Pair factors_at(const Factors& factors, int64_t row, int64_t i) {
  const float* const values = factors.values + row * factors.pitch;
  if constexpr (PerElement && kLanes == 2) {
    return {(F32)load_lanes(values + i, 32), (F32)load_lanes(values + i + 4, 32)};
  } else if constexpr (PerElement) {
    return interleaved(load_pair(values + i));
  }
  const F32 value = spread<float>(values, factors.shift, i);
  return {value, value};
}

// Calls `finish(start(i), i)` for each step of a row. A step takes so long from its load to its
// store that the processor cannot look far enough ahead by itself, so the next one starts early.
template <int Step, typename Start, typename Finish>
FERRULE_INLINE void overlap_steps(int64_t first, int64_t end, const Start& start,
                                  const Finish& finish) {
  auto started = start(first);
  for (int64_t i = first + Step; i < end; i += Step) {
    const auto next = start(i);
    finish(started, i - Step);
    started = next;
  }
  finish(started, end - Step);
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_STEPS_H_

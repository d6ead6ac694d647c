// Transformer Engine's random Hadamard transform of 16 rows. Each value is multiplied by 1/4 or
// -1/4. Then rows 1, 2, 4 and 8 apart give their sum and difference, in that order, in float32.
#ifndef FERRULE_CPU_SIMD_HADAMARD_H_
#define FERRULE_CPU_SIMD_HADAMARD_H_

#include "maxima.h"

namespace ferrule::cpu {
namespace {

// Bit i says whether row i changes its sign.
constexpr int kNegatedRows = 0xD7E8;

FERRULE_INLINE void butterfly(Pair& a, Pair& b) {
  const Pair sum{a.low + b.low, a.high + b.high};
  b = {a.low - b.low, a.high - b.high};
  a = sum;
}

// The order of a chunk's values does not matter here, as long as `narrowed` restores it.
template <FloatType T>
FERRULE_INLINE Pair load_chunk(const char* from) {
  if constexpr (T == FloatType::kFloat32) return load_pair(from);
  if constexpr (T == FloatType::kFloat16) return from_halves(load<I16>(from));
  return widen_interleaved<T>(load<I16>(from));
}

template <FloatType T>
FERRULE_INLINE I16 narrowed(Pair values) {
  if constexpr (T == FloatType::kFloat16) return to_halves(values);
  return pack(round_to_bfloat16(values.low), round_to_bfloat16(values.high));
}

// Sixteen rows of a matrix may all fall in one set of the cache. So four at a time take their first
// two butterflies, along a panel of this many chunks that waits in the nearest cache.
constexpr int kPanelChunks = 128 / kChunk;
using Panel = Pair[kPanelChunks][kHadamardRows];

// Calls `seen(from, row, byte)` for each chunk that it reads.
template <FloatType T, int First, typename Seen>
FERRULE_INLINE void start_rows(const Source& x, int chunks, Panel& panel, const Seen& seen) {
  constexpr int kChunkBytes = kChunk * Bits<T>::kSize;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    Pair rows[4];
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const char* const from = x.data + (First + i) * x.pitch + chunk * kChunkBytes;
      seen(from, First + i, chunk * kChunkBytes);
      const Pair values = load_chunk<T>(from);
      const float factor = kNegatedRows >> (First + i) & 1 ? -0.25f : 0.25f;
      rows[i] = {values.low * factor, values.high * factor};
    }
    butterfly(rows[0], rows[1]);
    butterfly(rows[2], rows[3]);
    butterfly(rows[0], rows[2]);
    butterfly(rows[1], rows[3]);
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i) panel[chunk][First + i] = rows[i];
  }
}

// Calls `finish(rows, column)` for each chunk, once its rows have had two butterflies.
template <FloatType T, typename Seen, typename Finish>
FERRULE_INLINE void for_each_chunk(const Source& source, const Seen& seen, const Finish& finish) {
  constexpr int kSize = Bits<T>::kSize, kWidth = kPanelChunks * kChunk;
  const Source x = source;
  Panel panel;
  alignas(kBytes) char padded[kHadamardRows][kWidth * kSize];
  for (int64_t column = 0; column < x.count; column += kWidth) {
    const int64_t count = min<int64_t>(kWidth, x.count - column);
    const int chunks = (count + kChunk - 1) / kChunk;
    Source part{x.data + column * kSize, x.pitch, kHadamardRows, count, {}};
    if (__builtin_expect(count % kChunk != 0, 0)) {
      std::memset(padded, 0, sizeof(padded));
      for (int i = 0; i < kHadamardRows; ++i) {
        std::memcpy(padded[i], part.data + i * x.pitch, count * kSize);
      }
      part = {padded[0], sizeof(padded[0]), kHadamardRows, count, {}};
    }
    const auto seen_here = [&](const char* from, int row, int64_t byte)
                               FERRULE_INLINED { seen(from, row, column * kSize + byte); };
    start_rows<T, 0>(part, chunks, panel, seen_here);
    start_rows<T, 4>(part, chunks, panel, seen_here);
    start_rows<T, 8>(part, chunks, panel, seen_here);
    start_rows<T, 12>(part, chunks, panel, seen_here);
    for (int chunk = 0; chunk < chunks; ++chunk) finish(panel[chunk], column + chunk * kChunk);
  }
}

// Calls `last(i, a, b)` with rows i and i + 8 of a chunk, before their last butterfly.
template <typename Last>
FERRULE_INLINE void finish_rows(const Pair* rows, const Last& last) {
  FERRULE_UNROLL
  for (int i = 0; i < 4; ++i) {
    Pair four[] = {rows[i], rows[i + 4], rows[i + 8], rows[i + 12]};
    butterfly(four[0], four[1]);
    butterfly(four[2], four[3]);
    last(i, four[0], four[2]);
    last(i + 4, four[1], four[3]);
  }
}

template <FloatType T>
void hadamard(const Source& x, float* maxima, Target to) {
  using B = Bits<T>;
  const auto finish = [&](const Pair* rows, int64_t column) FERRULE_INLINED {
    typename B::Signed keys[2] = {};
    const auto put = [&](int row, Pair values) FERRULE_INLINED {
      char* const at = to.data + row * to.pitch + column * B::kSize;
      if constexpr (T == FloatType::kFloat32) {
        store_pair(at, values);
        keys[0] = max(keys[0], B::key((I32)values.low));
        keys[1] = max(keys[1], B::key((I32)values.high));
      } else {
        const I16 rounded = narrowed<T>(values);
        store(at, rounded);
        keys[0] = max(keys[0], B::key(rounded));
      }
    };
    finish_rows(rows, [&](int row, Pair a, Pair b) FERRULE_INLINED {
      butterfly(a, b);
      put(row, a);
      put(row + 8, b);
    });
    store_maxima<T, true>(maxima + column, keys[0]);
    if constexpr (T == FloatType::kFloat32) {
      store_maxima<T, true>(maxima + column + kFloats, keys[1]);
    }
  };
  for_each_chunk<T>(x, [](const char*, int, int64_t) {}, finish);
}

template <FloatType T>
Maxima hadamard_amax(const Source& x) {
  using B = Bits<T>;
  using V = typename B::Signed;
  constexpr int kChunkBytes = kChunk * B::kSize;
  const Prefetch ahead{x.prefetch.address, x.pitch, 0};
  V keys{};
  const auto seen = [&](const char* from, int row, int64_t byte) FERRULE_INLINED {
    prefetch<kChunkBytes>(ahead, row, byte);
    FERRULE_UNROLL
    for (int at = 0; at < kChunkBytes; at += kBytes) keys = max(keys, B::key(load<V>(from + at)));
  };
  const auto magnitude = [](F32 value) { return (F32)((I32)value & INT32_MAX); };
  Pair largest{};
  for_each_chunk<T>(x, seen, [&](const Pair* rows, int64_t) FERRULE_INLINED {
    // The larger of a sum and a difference. NaN fails the comparison in `max`.
    finish_rows(rows, [&](int, Pair a, Pair b) FERRULE_INLINED {
      largest = {max(magnitude(a.low) + magnitude(b.low), largest.low),
                 max(magnitude(a.high) + magnitude(b.high), largest.high)};
    });
  });
  // Rounding keeps the order, so only the maxima need it.
  char rounded[kChunkBytes];
  store_rounded<T>(rounded, largest);
  float original[kChunk];
  store_maxima<T, false>(original, spread_max<kCount<V> / 2>(keys));
  return {original[0], amax<T>(rounded, kChunk)};
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_HADAMARD_H_

// Multiplies dense panels that lie in the cache, with the sums held in registers.
#ifndef FERRULE_CPU_SIMD_PANELS_H_
#define FERRULE_CPU_SIMD_PANELS_H_

#include "dots.h"

namespace ferrule::cpu {
namespace {

// As many vectors as the registers hold, for kPanelRows rows.
#if defined(FERRULE_ISA_Avx512) || defined(FERRULE_ISA_Neon)
constexpr int kPanelVectors = 4;
#else
constexpr int kPanelVectors = 2;
#endif

struct FloatWords {
  static FERRULE_INLINE F32 add_product(F32 a, F32 b, F32 sum) { return fused(a, b, sum); }
};

#if defined(FERRULE_ISA_Avx512)
struct PairWords {
  static FERRULE_INLINE F32 add_product(F32 a, F32 b, F32 sum) { return fused_pairs(a, b, sum); }
};
#endif

template <int Rows, int Vectors, typename Words>
__attribute__((noinline)) void multiply_tile(const Panels& panels, int64_t first) {
  const int64_t left_pitch = panels.left.pitch, right_pitch = panels.right.pitch;
  const char* left = panels.left.data + first * left_pitch;
  const char* right = panels.right.data;
  F32 sums[Rows][Vectors] = {};
#pragma GCC unroll 4
  for (int64_t depth = panels.left.count; depth > 0; --depth) {
    F32 across[Vectors];
    FERRULE_UNROLL
    for (int v = 0; v < Vectors; ++v) across[v] = load<F32>(right + v * kBytes);
    FERRULE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const auto down = (F32)splat<I32>(load<int32_t>(left + r * left_pitch));
      FERRULE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = Words::add_product(down, across[v], sums[r][v]);
      }
    }
    left += sizeof(float);
    right += right_pitch;
  }
  const Target to = panels.sums;
  const float* const factors = panels.factors;
  FERRULE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const F32 factor = splat<F32>(factors ? factors[first + r] : 1);
    FERRULE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      char* const at = to.data + (first + r) * to.pitch + v * kBytes;
      store(at, fused(sums[r][v], factor, load<F32>(at)));
    }
  }
}

template <typename Words>
void multiply_panels(const Panels& panels) {
  with_constant<kPanelVectors>((panels.right.count + kFloats - 1) / kFloats, [&](auto vectors) {
    const int64_t rows = panels.left.rows;
    int64_t row = 0;
    for (; row + kPanelRows <= rows; row += kPanelRows) {
      multiply_tile<kPanelRows, vectors, Words>(panels, row);
    }
    for (; row + 2 <= rows; row += 2) multiply_tile<2, vectors, Words>(panels, row);
    if (row < rows) multiply_tile<1, vectors, Words>(panels, row);
  });
}

template <FloatType T>
void store_sums(const float* sums, int64_t count, float factor, const float* bias, char* y) {
  constexpr int kSize = Bits<T>::kSize;
  const auto finished = [&](int64_t i) FERRULE_INLINED {
    const F32 value = load<F32>(sums + i) * factor + (bias ? load<F32>(bias + i) : F32{});
    return value == value ? value : kQuietNan;
  };
  for (int64_t i = 0; i < count; i += kChunk) {
    const Pair values{finished(i), finished(i + kFloats)};
    if (i + kChunk <= count) {
      store_rounded<T>(y + i * kSize, values);
    } else {
      char last[kChunk * kSize];
      store_rounded<T>(last, values);
      std::memcpy(y + i * kSize, last, (count - i) * kSize);
    }
  }
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_PANELS_H_

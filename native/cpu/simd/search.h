// The scale search of MX and NVFP4. It keeps the candidate with the least squared error, so no
// block is worse than by default. Every back end follows these steps in float32, without fusing
// operations or flushing subnormals, and so gives the same bits.
//
//   Format  Default scale code b  Candidates, in order              Skipped
//   MX      that of rule "up"     b - 1                             below 0
//   NVFP4   that of rule "amax"   b - 2, b - 1, b + 1, ..., b + 6   below 1, above 0x7E
//
// 1. A scale code has a multiplier m, which quantizing applies, and a factor d, which dequantizing
//    applies. docs/recipes.md has both.
// 2. w = 2^(127 - E), where E is the exponent field of the block's float32 amax, clamped to 1
//    through 253. It keeps the squares in range.
// 3. An element of magnitude a (0 for NaN) has t = (a - value(cast(a * m)) * d) * w, and its error
//    is t * t. The cast rounds to nearest, also when there is a seed.
// 4. A block's error is a balanced tree over neighbours: ((e0 + e1) + (e2 + e3)) + ... A 16x16
//    block sums each column of the input in that way, and then the 16 column sums. Both directions
//    use this one result.
// 5. The bar starts at the default's error times 1 - 2^-16, which covers the rounding of the sums.
//    A candidate whose error is strictly below the bar becomes the choice, and its error becomes
//    the bar. So ties go to the default and then to the earlier candidate, and a block with Inf
//    keeps the default.
//
// Here each block has a column of its own, so that the order of summation does not depend on the
// vector width.
#ifndef FERRULE_CPU_SIMD_SEARCH_H_
#define FERRULE_CPU_SIMD_SEARCH_H_

#include "scales.h"
#include "steps.h"

namespace ferrule::cpu {
namespace {

constexpr int kSearchBlocks = 32, kLongestSearchBlock = 32, kSquare = 16;

struct Columns {
  alignas(kBytes) float values[kLongestSearchBlock][kSearchBlocks];
  int rows, count;
  bool square;
};

struct Four {
  F32 rows[4];
};

template <int Count, typename Term>
FERRULE_INLINE auto tree_sum(const Term& term, int first) {
  if constexpr (Count == 1) {
    return term(first);
  } else {
    return tree_sum<Count / 2>(term, first) + tree_sum<Count / 2>(term, first + Count / 2);
  }
}

template <typename Scales>
__attribute__((noinline)) void block_errors(const Scales& format, const Rounder rounder,
                                            const Columns& columns, const int32_t* codes,
                                            const float* weights, float* errors) {
  for (int i = 0; i < columns.count; i += kFloats) {
    const I32 code = load<I32>(codes + i);
    const F32 multiplier = format.multiplier(code), factor = format.factor(code);
    const F32 weight = load<F32>(weights + i);
    F32 fours[kLongestSearchBlock / 4];
    const auto start = [&](int64_t row) FERRULE_INLINED {
      Four rounded;
      FERRULE_UNROLL
      for (int k = 0; k < 4; ++k) {
        rounded.rows[k] = rounder.value(load<F32>(&columns.values[row + k][i]) * multiplier);
      }
      return rounded;
    };
    const auto finish = [&](const Four& rounded, int64_t row) FERRULE_INLINED {
      const auto error = [&](int k) FERRULE_INLINED {
        const F32 magnitude = load<F32>(&columns.values[row + k][i]);
        const F32 miss = (magnitude - rounded.rows[k] * factor) * weight;
        return miss * miss;
      };
      fours[row / 4] = tree_sum<4>(error, 0);
    };
    overlap_steps<4>(0, columns.rows, start, finish);
    const auto four = [&](int k) FERRULE_INLINED { return fours[k]; };
    store(errors + i, columns.rows == 16 ? tree_sum<4>(four, 0) : tree_sum<8>(four, 0));
  }
  for (int i = 0; columns.square && i < columns.count; i += kSquare) {
    const float total = tree_sum<kSquare>([&](int column) { return errors[column]; }, i);
    for (int column = 0; column < kSquare; ++column) errors[i + column] = total;
  }
}

template <typename Scales>
void search_among(const Scaling& scaling, const Columns& columns, const float* maxima,
                  uint32_t* scales, float* multipliers) {
  const Scales format(scaling);
  const Rounder rounder(scaling.element);
  alignas(kBytes) int32_t defaults[kSearchBlocks] = {}, codes[kSearchBlocks] = {};
  alignas(kBytes) float weights[kSearchBlocks] = {}, bars[kSearchBlocks], errors[kSearchBlocks];
  const auto each = [&](auto step) {
    for (int i = 0; i < columns.count; i += kFloats) step(i);
  };
  each([&](int i) {
    const I32 exponent = min(max(load<I32>(maxima + i) >> 23, splat<I32>(1)), splat<I32>(253));
    store(weights + i, (254 - exponent) << 23);
    store(defaults + i, load<I32>(scales + i));
  });
  block_errors(format, rounder, columns, defaults, weights, errors);
  each([&](int i) { store(bars + i, load<F32>(errors + i) * (1 - 0x1p-16f)); });
  for (int offset = Scales::kFirstOffset; offset <= Scales::kLastOffset; ++offset) {
    if (offset == 0) continue;
    each([&](int i) {
      // Out of range, the default stands in: it cannot pass its own bar.
      const I32 fallback = load<I32>(defaults + i), code = fallback + offset;
      const I32 outside = (code < Scales::kFirstCode) | (code > Scales::kLastCode);
      store(codes + i, outside ? fallback : code);
    });
    block_errors(format, rounder, columns, codes, weights, errors);
    each([&](int i) {
      const F32 error = load<F32>(errors + i), bar = load<F32>(bars + i);
      store(scales + i, error < bar ? load<I32>(codes + i) : load<I32>(scales + i));
      store(bars + i, error < bar ? error : bar);
    });
  }
  each([&](int i) {
    const F32 multiplier = format.multiplier(load<I32>(scales + i));
    store(multipliers + i, unless_empty(multiplier, load<F32>(maxima + i)));
  });
}

inline void search(const Scaling& scaling, Columns& columns, const float* maxima, uint32_t* scales,
                   float* multipliers) {
  for (int row = 0; row < columns.rows; ++row) {
    for (int i = 0; i < columns.count; i += kFloats) {
      const I32 magnitude = load<I32>(&columns.values[row][i]) & INT32_MAX;
      store(&columns.values[row][i], magnitude > kInfinity ? 0 : magnitude);
    }
  }
  if (scaling.scale_type == ScaleType::kE8M0) {
    search_among<MxScales>(scaling, columns, maxima, scales, multipliers);
  } else {
    search_among<Nvfp4Scales>(scaling, columns, maxima, scales, multipliers);
  }
}

template <FloatType T>
void search_columns(const Scaling& scaling, const Source& x, bool square, const float* maxima,
                    uint32_t* scales, float* multipliers) {
  Columns columns;
  columns.rows = x.rows;
  columns.square = square;
  for (int64_t i = 0; i < x.count; i += kSearchBlocks) {
    columns.count = min<int64_t>(x.count - i, kSearchBlocks);
    for (int row = 0; row < x.rows; ++row) {
      widen_row<T>(x.data + row * x.pitch + i * Bits<T>::kSize, columns.count, columns.values[row]);
    }
    if (!square) {
      search(scaling, columns, maxima + i, scales + i, multipliers + i);
      continue;
    }
    // Each column of a square stands for all of it.
    alignas(kBytes) float own_maxima[kSearchBlocks], own_multipliers[kSearchBlocks];
    alignas(kBytes) uint32_t own_scales[kSearchBlocks];
    for (int k = 0; k < columns.count; ++k) {
      own_maxima[k] = maxima[(i + k) / kSquare];
      own_scales[k] = scales[(i + k) / kSquare];
    }
    search(scaling, columns, own_maxima, own_scales, own_multipliers);
    for (int k = 0; k < columns.count; k += kSquare) {
      scales[(i + k) / kSquare] = own_scales[k];
      multipliers[(i + k) / kSquare] = own_multipliers[k];
    }
  }
}

template <FloatType T>
void search_blocks(const Scaling& scaling, const void* x, int64_t count, int block,
                   const float* maxima, uint32_t* scales, float* multipliers) {
  Columns columns;
  columns.rows = block;
  columns.square = false;
  alignas(kBytes) float blocks[kSearchBlocks * kLongestSearchBlock];
  for (int64_t i = 0; i < count / block; i += kSearchBlocks) {
    columns.count = min<int64_t>(count / block - i, kSearchBlocks);
    const int used = columns.count * block;
    widen_row<T>(bytes_after(x, i * block * Bits<T>::kSize), used, blocks);
    std::memset(blocks + used, 0, (kSearchBlocks * block - used) * sizeof(float));
    for (int first = 0; first < columns.count; first += kFloats) {
      for (int row = 0; row < block; row += 4) {
        U8 square[4];
        FERRULE_UNROLL
        for (int k = 0; k < 4; ++k) {
          square[k] = load_lanes(blocks + (first + k) * block + row, 4 * block * sizeof(float));
        }
        transpose_lanes<float>(square);
        FERRULE_UNROLL
        for (int k = 0; k < 4; ++k) store(&columns.values[row + k][first], square[k]);
      }
    }
    search(scaling, columns, maxima + i, scales + i, multipliers + i);
  }
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_SEARCH_H_

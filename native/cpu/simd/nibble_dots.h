// Multiplies rows of FP4 weights by a few rows of x, in 16-bit integers.
//
// Doubled E2M1 values are small integers, so one look-up decodes a vector of them. x becomes a sum
// of terms, each of int16 values with a power of two for every 16, in the order in which the codes
// come out. A step covers kFloats blocks of 16 columns, with one block in each 32-bit element.
// Steps whose rounding would matter get more terms, so an outlier does not blur its neighbours.
#ifndef FERRULE_CPU_SIMD_NIBBLE_DOTS_H_
#define FERRULE_CPU_SIMD_NIBBLE_DOTS_H_

#include "dots.h"

#if defined(FERRULE_SHORTCUTS)

namespace ferrule::cpu {
namespace {

constexpr int kNibbleStep = 16 * kFloats;

// The block that element i holds, after two vectors of codes are unzipped within their lanes.
constexpr int block_in(int i) { return i / 4 * 2 + i % 2 + i % 4 / 2 * kFloats / 2; }

template <int Odd>
struct UnzipLanes {
  static constexpr int source(int i, int n) { return i / 4 * 4 + i % 2 * 2 + Odd + i % 4 / 2 * n; }
};

// One term of one row of x. Vector v has the values v % 4 + v / 4 * 8 of each block, each beside
// the one four later.
struct Term {
  I32 pairs[8];
  F32 unit;
};

// Value j of each block, for the blocks from `first` on. The others are zeros.
FERRULE_INLINE void load_blocks(const float* x, int first, F32 (&values)[16]) {
  I32 is_wanted;
  for (int i = 0; i < kFloats; ++i) is_wanted[i] = -(block_in(i) >= first);
  FERRULE_UNROLL
  for (int j = 0; j < 16; j += 4) {
    U8 square[4];
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i)
      square[i] = load_lanes(x + 16 * block_in(i) + j, 32 * sizeof(float));
    transpose_lanes<float>(square);
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i) values[j + i] = (F32)((I32)square[i] & is_wanted);
  }
}

FERRULE_INLINE I32 largest_bits(const F32 (&values)[16]) {
  I32 largest{};
  FERRULE_UNROLL
  for (const F32& value : values) largest = max(largest, (I32)value & INT32_MAX);
  return largest;
}

// Leaves in `values` what the term misses.
FERRULE_INLINE void take_term(F32 (&values)[16], Term& term) {
  constexpr float kRounds = 0x1.8p23f;
  const I32 exponent = max(largest_bits(values) & kInfinity, splat<I32>(bits_of(0x1p-100f)));
  const F32 unit = (F32)(exponent - (14 << 23)), per_unit = (F32)((254 << 23) - (I32)unit);
  I32 integers[16];
  FERRULE_UNROLL
  for (int j = 0; j < 16; ++j) {
    const F32 shifted =
        min(fused(values[j], per_unit, splat<F32>(kRounds)), splat<F32>(kRounds + INT16_MAX));
    integers[j] = (I32)shifted;
    values[j] = fused(kRounds - shifted, unit, values[j]);
  }
  FERRULE_UNROLL
  for (int v = 0; v < 8; ++v) {
    const int j = v % 4 + v / 4 * 8;
    term.pairs[v] = (integers[j] & 0xFFFF) | (I32)((U32)integers[j + 4] << 16);
  }
  // The codes come doubled, and in the upper byte.
  term.unit = unit * 0x1p-9f;
}

// The geometric mean of the maxima of 16 values, which a few outliers hardly move. It is NaN for a
// row whose range the terms cannot hold.
FERRULE_INLINE float typical_maximum(const float* x, int64_t count) {
  I32 exponents{}, used{}, highest{};
  for (int64_t i = 0; i < count; i += kNibbleStep) {
    const float* const step = x + min<int64_t>(i, count - kNibbleStep);
    I32 largest{};
    FERRULE_UNROLL
    for (int j = 0; j < 16; ++j) largest = max(largest, load<I32>(step + j * kFloats) & INT32_MAX);
    exponents += largest >> 23;
    used -= largest != 0;
    highest = max(highest, largest);
  }
  if (!any(used)) return 0;
  const float mean =
      sum_of(__builtin_convertvector(exponents, F32)) / sum_of(__builtin_convertvector(used, F32));
  const bool fits = mean > 127 - 60 && !any(highest > bits_of(0x1p100f));
  return fits ? power_of_two(static_cast<int>(mean + 0.5f) - 127) : kQuietNan;
}

inline int64_t split_into_terms(const Source& x, float tolerance, int64_t* columns, char* to) {
  const auto row = [&](int r) { return reinterpret_cast<const float*>(x.data + r * x.pitch); };
  float allowed[kDotRows];
  for (int r = 0; r < x.rows; ++r) {
    allowed[r] = tolerance * typical_maximum(row(r), x.count);
    if (allowed[r] != allowed[r]) return 0;
  }
  Term* terms = reinterpret_cast<Term*>(to);
  int64_t steps = 0;
  for (int64_t i = 0; i < x.count; i += kNibbleStep) {
    // The last step overlaps the one before it, so that no read passes the end of a row.
    const int64_t column = min<int64_t>(i, x.count - kNibbleStep);
    F32 values[kDotRows][16];
    for (int r = 0; r < x.rows; ++r) load_blocks(row(r) + column, (i - column) / 16, values[r]);
    bool is_close = false;
    for (int taken = 0; taken < kMostTerms && !is_close; ++taken) {
      columns[steps++] = column;
      is_close = true;
      for (int r = 0; r < x.rows; ++r) {
        take_term(values[r], *terms++);
        is_close &= !any(largest_bits(values[r]) > bits_of(allowed[r]));
      }
    }
    if (!is_close) return 0;
  }
  return steps;
}

// The scales of a step's blocks. Those that need care make the row's sum NaN or infinite.
template <ScaleType Type>
class StepScales {
 public:
  static constexpr int kBlock = Type == ScaleType::kE4M3 ? 16 : 32;

  FERRULE_INLINE StepScales() {
    U32 places;
    for (int i = 0; i < kFloats; ++i) places[i] = (block_in(i) * 16 / kBlock) << 24 | 0x808080;
    places_ = (U8)places;
  }
  FERRULE_INLINE F32 read(const char* scales) {
    const U8 raised = lookup(in_each_lane<kNibbleStep / kBlock>(scales), places_);
    if constexpr (Type == ScaleType::kE8M0) {
      return (F32)max((I32)((U32)raised >> 1), splat<I32>(bits_of(0x1p-127f)));
    }
    seen_ = max(seen_, raised);
    return (F32)((U32)raised >> 4) * 0x1p120f;
  }
  FERRULE_INLINE float finish_row() {
    const bool is_plain = Type == ScaleType::kE8M0 || !any(seen_ >= 0x7F);
    seen_ = U8{};
    return is_plain ? 0 : kQuietNan;
  }

 private:
  U8 places_, seen_{};
};

template <int Rows, ScaleType Type>
__attribute__((noinline)) void dot_nibble_rows(const Dots& dots, const Source& scale_bytes,
                                               const int64_t* columns) {
  static constexpr int8_t kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  const auto [weights, x, x_pitch, x_rows, sums, sums_pitch] = dots;
  const int64_t ahead = weights.prefetch.address - reinterpret_cast<uintptr_t>(weights.data);
  const int64_t scales_ahead = ahead / weights.pitch * scale_bytes.pitch;
  const U8 table = in_each_lane<16>(kDoubled);
  StepScales<Type> scales;
  for (int64_t j = 0; j < weights.rows; ++j) {
    const char* const row = weights.data + j * weights.pitch;
    const char* const row_scales = scale_bytes.data + j * scale_bytes.pitch;
    const Term* terms = reinterpret_cast<const Term*>(x);
    F32 totals[Rows] = {};
    for (int64_t step = 0; step < weights.count; ++step, terms += Rows) {
      const uint64_t column = columns[step];
      const char* const codes = row + column / 2;
      const char* const own_scales = row_scales + column / scales.kBlock;
      prefetch<2 * kBytes>(codes, ahead);
      prefetch<1>(own_scales, scales_ahead);
      const F32 a = load<F32>(codes), b = load<F32>(codes + kBytes);
      const U16 halves[2] = {(U16)shuffle<UnzipLanes<0>, float>(a, b),
                             (U16)shuffle<UnzipLanes<1>, float>(a, b)};
      I32 products[Rows] = {};
      FERRULE_UNROLL
      for (int v = 0; v < 8; ++v) {
        const auto both = (U16)lookup(table, (U8)(halves[v / 4] >> (v % 2 * 4)) & 0x0F);
        const auto values = (I16)(v % 4 < 2 ? both << 8 : both & 0xFF00);
        FERRULE_UNROLL
        for (int r = 0; r < Rows; ++r) {
          products[r] += pair_products(values, (I16)terms[r].pairs[v]);
          keep_in_order(products[r]);
        }
      }
      const F32 scale = scales.read(own_scales);
      FERRULE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        totals[r] =
            fused(__builtin_convertvector(products[r], F32) * terms[r].unit, scale, totals[r]);
      }
    }
    const float flaw = scales.finish_row();
    FERRULE_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r * sums_pitch + j] += sum_of(totals[r]) + flaw;
  }
}

inline void dot_nibbles(const Dots& dots, const Source& scales, ScaleType type,
                        const int64_t* columns) {
  with_constant<kDotRows>(dots.x_rows, [&](auto rows) {
    if (type == ScaleType::kE4M3)
      return dot_nibble_rows<rows, ScaleType::kE4M3>(dots, scales, columns);
    dot_nibble_rows<rows, ScaleType::kE8M0>(dots, scales, columns);
  });
}

}  // namespace
}  // namespace ferrule::cpu

#endif
#endif  // FERRULE_CPU_SIMD_NIBBLE_DOTS_H_

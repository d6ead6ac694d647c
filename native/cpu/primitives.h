// The loops that are built once per instruction set. Everything else is built once, and reaches
// them through this table. A new loop goes into simd/, here, and into simd/table.cc.
//
// This header holds data only. An inline function here would be compiled with AVX-512 in one
// object, and the linker could choose that copy for all.
#ifndef FERRULE_CPU_PRIMITIVES_H_
#define FERRULE_CPU_PRIMITIVES_H_

#include "formats.h"

namespace ferrule::cpu {

// Arrays of maxima, multipliers, factors and scale codes may be read and written this many entries
// past their end. The tensors themselves never are.
constexpr int64_t kSlack = 64;

// What is needed soon, and is prefetched while a rectangle is read: for byte i of row r, the one at
// address + r * pitch + (i >> shift). Any address is harmless.
struct Prefetch {
  uintptr_t address;
  int64_t pitch;
  int shift;
};

// A rectangle to read. `count` elements of each row are used, and pitches count bytes.
struct Source {
  const char* data;
  int64_t pitch, rows, count;
  Prefetch prefetch;
};

struct Target {
  char* data;
  int64_t pitch;
};

// What a set of factors allows for bfloat16: nothing, or 16-bit arithmetic without or with tables.
enum class FastPath { kNone, kPowers, kTables };

// Element i of row r takes entry r * pitch + (i >> shift). `shift` is kPerElement, or at least 4.
struct Factors {
  const float* values;
  // These three are what `Prepare` made of the values.
  FastPath fast_path;
  const uint16_t* offsets;  // Unless `shift` is kPerElement, each is there twice.
  const uint64_t* tables;
  int shift;
  int64_t pitch;
};
constexpr int kPerElement = 0;
constexpr int kPerRow = 63;

// Stochastic rounding. `counter` is the first element's index plus the first key.
struct Noise {
  uint32_t counter, per_row, key;
};

struct Coding {
  Element element;
  Factors factors;
  bool packed;  // Two codes to a byte, the first in the low nibble.
};

// The result of the operation `measure`.
struct Sums {
  double signal, noise, worst, skipped;
};

// Rows of weights, each to be multiplied by up to kDotRows rows of x. The product of weight row j
// and row r is added to sums[r * sums_pitch + j]. Rows are a whole number of steps long.
struct Dots {
  Source weights;
  const char* x;
  int64_t x_pitch, x_rows;
  float* sums;
  int64_t sums_pitch;
};
constexpr int kDotRows = 4, kDotStep = 32;
// For FP4, a step of x is split into at most this many terms of 15 bits.
constexpr int kMostTerms = 3;

// sums += left @ right, in words of four bytes. `right` is at most `panel_width` wide, and it and
// `sums` are used up to a whole vector.
struct Panels {
  Source left, right;
  const float* factors;  // What multiplies each row of the product, or null.
  Target sums;
};
constexpr int kPanelRows = 6;

// The arrays of the operation `round_with_feedback`.
struct Feedback {
  int64_t size, rows, candidates;
  const float *weights, *factor, *scales;
  float *values, *losses;
  int32_t* choices;
};
constexpr int64_t kLargestFeedback = 32;

// The rows that one Hadamard transform mixes, and the largest magnitudes before and after it.
constexpr int kHadamardRows = 16;
struct Maxima {
  float original, transformed;
};

// For one float type. Maxima skip NaN.
struct TypedLoops {
  float (*amax)(const void* x, int64_t count);
  // One per `block` neighbours: 16, 32 or 128. The last block may be partial.
  void (*block_maxima)(const void* x, int64_t count, int block, float* maxima);
  // Raises maxima[i] to the maximum of column i.
  void (*column_maxima)(const Source& x, float* maxima);
  // These two take kHadamardRows rows. The first writes their transform to `to`, which has slack,
  // and raises maxima[i] to the maximum of its column i.
  void (*hadamard)(const Source& x, float* maxima, Target to);
  Maxima (*hadamard_amax)(const Source& x);
  // Improve what choose_scales gave, for blocks along a row or down columns.
  void (*search_blocks)(const Scaling&, const void* x, int64_t count, int block,
                        const float* maxima, uint32_t* scales, float* multipliers);
  void (*search_columns)(const Scaling&, const Source& x, bool square, const float* maxima,
                         uint32_t* scales, float* multipliers);
  // `noise` is null for rounding to nearest.
  void (*encode)(const Source& x, const Coding&, const Noise* noise, Target codes);
  void (*decode)(const Source& codes, const Coding&, Target y);
  // `values` has slack on both axes.
  void (*transpose)(const Source& values, Target to);
  // Fills `y` with zeros up to a whole vector.
  void (*widen)(const void* x, int64_t count, float* y);
  // y = sums * factor + bias. `bias` may be null, and both have slack.
  void (*store_sums)(const float* sums, int64_t count, float factor, const float* bias, char* y);
};

using Prepare = FastPath (*)(const Element&, const float* factors, int64_t count, bool per_element,
                             uint16_t* offsets, uint64_t* tables);

// The tallest rectangle that `transpose` takes.
constexpr int64_t kMaxTransposeRows = 512;

// The search for float32 scales tries the significands of bfloat16, for several blocks at once.
constexpr int kSignificands = 128, kPricedAtOnce = 4;

struct Primitives {
  TypedLoops typed[3];  // In the order of FloatType.

  // A scale is held in 32 bits: a byte code, or the bits of a float32.
  void (*choose_scales)(const Scaling&, const float* maxima, int64_t count, uint32_t* scales,
                        float* multipliers);
  void (*narrow_scales)(const uint32_t* scales, int64_t count, char* bytes);
  // From scales as they are stored.
  void (*scale_factors)(const Scaling&, const char* scales, int64_t count, float* factors);

  Prepare prepare_encoding, prepare_decoding;

  void (*copy)(const Source& bytes, Target to);
  // The sources of these three have slack on both axes.
  // Each pair of neighbours in a row becomes one byte.
  void (*pack_columns)(const Source& codes, Target to);
  // Each pair of rows becomes one. `to` has slack, and may be the source.
  void (*pack_rows)(const Source& codes, Target to);
  // With `stream`, aligned lines of `to` bypass the cache.
  void (*transpose)(const Source& bytes, Target to, bool stream);

  // Adds in an order that is the same everywhere. `count` is a multiple of kSlack. Pairs that are
  // skipped become zeros.
  Sums (*measure)(float* x, float* y, int64_t count);

  // to[i] = entries[(first + i) / width], for `count` elements.
  void (*repeat)(const float* entries, int64_t width, int64_t first, int64_t count, float* to);
  void (*divide)(float* values, const float* divisors, int64_t count);
  // The product of kPricedAtOnce rows of shares and the square table, all kSignificands wide.
  void (*candidate_errors)(const float* shares, const float* table, float* errors);

  // For `count` rows from `first` on.
  void (*round_with_feedback)(const Element&, const Feedback&, int64_t first, int64_t count);

  // x is float32. A sum of codes is not finite if one of them is not.
  void (*dot_floats)(const Dots&);
  void (*dot_bytes)(const Dots&, const Coding&);
  // The columns in a step for FP4, or 0 if this build lacks the next two. A row has at least one.
  int64_t nibble_step, term_bytes;
  // Writes the first column and the terms of each step, and returns their number. It is 0 if terms
  // cannot hold x to within `tolerance` times a typical maximum.
  int64_t (*split_into_terms)(const Source& x, float tolerance, int64_t* columns, char* terms);
  // x is those terms, and `weights.count` the number of steps.
  void (*dot_nibbles)(const Dots&, const Source& scales, ScaleType, const int64_t* columns);

  int64_t panel_width;
  void (*multiply_floats)(const Panels&);
  // Each word is two bfloat16. It may be null, and needs a processor that `has_fast_pairs`.
  void (*multiply_pairs)(const Panels&);
  bool (*has_fast_pairs)();
};

extern const Primitives kAvx512, kAvx2, kNeon, kPortable;

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_PRIMITIVES_H_

// Formats, rules and storage, as src/ferrule/quant describes them.
#ifndef FERRULE_CPU_FORMATS_H_
#define FERRULE_CPU_FORMATS_H_

#include <cstdint>

namespace ferrule::cpu {

enum class FloatType { kFloat32, kBFloat16, kFloat16 };
enum class ScaleType { kNone, kFloat32, kE8M0, kE4M3 };
enum class Rule { kAmax, kDelayed, kUp, kFloor, kThreshold, kSearch };
// How NVFP4's second scale is given.
enum class TensorScale { kAmax, kFactor, kDivisor };

// A row of the dtype table.
struct Element {
  int exponent_bits, mantissa_bits, bias, emax;
  float max;
};

// A `Format` and a `Rule`.
struct Scaling {
  Element element;
  ScaleType scale_type;
  bool has_blocks;
  Rule rule;
  float threshold;  // E8M0: the significand from which Rule::kThreshold takes the next exponent.
  // Float32 scales. `limit` is the multiplier where MAX / amax overflows.
  bool pow2;
  float epsilon, limit;
  FloatType scale_dtype;
  // E4M3 scales. The last three are known only at the call: the number that `tensor_scale` names,
  // and for quantizing G * (1 / 6) and 1 / G.
  Element scale_element;
  TensorScale tensor_scale;
  float tensor, to_scale, global_scale;
};

struct Extent {
  int64_t rows, columns;
};

// As the extent of a block: the whole axis.
constexpr int64_t kWhole = 0;

struct Storage {
  Extent block, cell, padding;
  bool transposed, scale_transposed, swizzled;
};

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_FORMATS_H_

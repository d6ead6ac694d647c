// What a kernel is to do. src/ferrule/quant/cpu.py fills these structures in, field for field.
#ifndef FERRULE_CPU_SPEC_H_
#define FERRULE_CPU_SPEC_H_

#include <cstdint>

namespace ferrule::cpu {

enum class Operation {
  kAmax,
  kTensorScale,
  kQuantize,
  kDequantize,
  kRelayout,
  kDelayedUpdate,
  kMeasure,
  kNarrowingLimit,
  kWideningLimit,
};
enum class Isa { kAvx512, kAvx2, kNeon, kPortable };
enum class Wide { kFloat32, kBFloat16, kFloat16 };
enum class Kind { kCast, kCurrent, kDelayed, kMx, kBlockwise, kNvfp4 };
enum class Rule { kNone, kUp, kFloor, kThreshold, kAmax, kSearch };
// How NVFP4's second scale is given.
enum class TensorScale { kNone, kAmax, kFactor, kDivisor };

// A row of the dtype table.
struct Element {
  int exponent_bits, mantissa_bits, bias, emax;
  float max;
};

struct Scaling {
  Kind kind;
  Rule rule;
  Element element;
  float threshold;  // MX: the significand from which Rule::kThreshold takes the next exponent.

  // Current and blockwise.
  bool pow2;
  float epsilon, limit;
  Wide scale_dtype;

  // NVFP4. The last three are known only at the call.
  Element scale_element;
  TensorScale tensor_scale;
  float tensor, to_scale /* K */, global_scale /* D */;
};

struct Extent {
  int64_t rows, columns;
};
// As the extent of a block: the whole axis. Any other is 1, 16, 32 or 128.
constexpr int64_t kWhole = 0;

// As `Side` in scheme.py.
struct Side {
  Extent block, cell, padding;
  bool transposed, scale_transposed, swizzled;
};

struct Update {
  int margin;
  bool whole_history, hold_on_zero;
};

struct Spec {
  Operation operation;
  Isa isa;
  Wide wide, other_wide;
  Scaling scaling;
  Update update;
  bool stochastic;
  int side_count;
  Side sides[2];  // Relayout: the source and the target.
};

// A contiguous argument as it is stored: `columns` is its last axis, and `rows` all the others.
struct Array {
  char* data;
  int64_t rows, columns, item_bytes;
};

// Takes the inputs and then the outputs of the variant's signature. Throws only std::bad_alloc.
void run(const Spec& spec, const Array* arrays, int count);

// Whether this build has the instruction set, and the processor runs it.
bool is_available(Isa isa);

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SPEC_H_

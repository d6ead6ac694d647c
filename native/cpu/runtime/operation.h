// What an operation is, and the little that all of them share.
#ifndef FERRULE_CPU_RUNTIME_OPERATION_H_
#define FERRULE_CPU_RUNTIME_OPERATION_H_

#include <algorithm>
#include <cfloat>
#include <functional>
#include <string_view>

#include "../primitives.h"
#include "options.h"

// Exports the class `Type` under `name`. It is constructed from the Options once, and then called
// with each Call, which may throw std::bad_alloc, or std::invalid_argument for sizes among its
// data.
#define FERRULE_CPU_OPERATION(name, Type)   \
  const ferrule::cpu::Export export_##name( \
      #name, [](const Options& options) -> Operation { return Type(options); })

namespace ferrule::cpu {

// A contiguous argument as it is stored: `columns` is its last axis, and `rows` all the others.
// `data` is null for an optional array that is absent.
struct Array {
  char* data;
  int64_t rows, columns, item_bytes;
};

struct Call {
  const Primitives& loops;
  // The inputs and then the outputs, which the checked call has held against the signature.
  const Array* arrays;
  int count;

  const TypedLoops& typed(FloatType type) const { return loops.typed[static_cast<int>(type)]; }
};

using Operation = std::function<void(const Call&)>;

struct Export {
  Export(std::string_view name, Operation (*create)(const Options&));
};

// An operation on one instruction set.
class Kernel {
 public:
  // Throws std::invalid_argument for a name or an option that it does not know.
  Kernel(std::string_view isa, std::string_view name, std::string_view options);
  void operator()(const Array* arrays, int count) const;

 private:
  const Primitives* loops_;
  Operation operation_;
};

// Null unless this build has the instruction set, and the processor runs it.
const Primitives* loops_for(std::string_view isa);

// Fewer elements than this are not worth waking a thread.
constexpr int64_t kGrain = 1 << 17;

constexpr int64_t cdiv(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t align(int64_t count, int64_t unit) { return cdiv(count, unit) * unit; }
constexpr int64_t codes_per_byte(const Element& element) {
  return 8 / (1 + element.exponent_bits + element.mantissa_bits);
}
constexpr bool has_byte_scales(const Scaling& scaling) {
  return scaling.scale_type == ScaleType::kE8M0 || scaling.scale_type == ScaleType::kE4M3;
}
constexpr bool has_one_scale(const Scaling& scaling) {
  return scaling.scale_type == ScaleType::kFloat32 && !scaling.has_blocks;
}
constexpr bool has_tensor_scale(const Scaling& scaling) {
  return scaling.scale_type == ScaleType::kE4M3;
}

constexpr int64_t bytes_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }
constexpr int64_t size_of(const Array& array) { return array.rows * array.columns; }
inline float* floats(const Array& array) { return reinterpret_cast<float*>(array.data); }

constexpr bool is_usable(float amax) { return amax > 0 && amax <= FLT_MAX; }

// NVFP4's G, as docs/recipes.md calls it.
inline float global_multiplier(const Scaling& scaling, float amax) {
  if (!is_usable(amax)) return 1;
  return std::min(scaling.element.max * scaling.scale_element.max / amax, FLT_MAX);
}

// Raises a magnitude that threads share.
inline void raise_to(float& shared, float magnitude) {
  float seen;
  __atomic_load(&shared, &seen, __ATOMIC_RELAXED);
  while (seen < magnitude && !__atomic_compare_exchange(&shared, &seen, &magnitude, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_RUNTIME_OPERATION_H_

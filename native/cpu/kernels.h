// The kernels behind `run`, and the little that they share.
#ifndef FERRULE_CPU_KERNELS_H_
#define FERRULE_CPU_KERNELS_H_

#include "primitives.h"

namespace ferrule::cpu {

// Fewer elements than this are not worth waking a thread.
constexpr int64_t kGrain = 1 << 17;

constexpr int64_t cdiv(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t align(int64_t count, int64_t unit) { return cdiv(count, unit) * unit; }

constexpr int64_t size_of(Wide type) { return type == Wide::kFloat32 ? 4 : 2; }
constexpr int64_t codes_per_byte(const Element& element) {
  return 8 / (1 + element.exponent_bits + element.mantissa_bits);
}
constexpr bool has_byte_scales(Kind kind) { return kind == Kind::kMx || kind == Kind::kNvfp4; }
constexpr bool has_blocks(Kind kind) { return has_byte_scales(kind) || kind == Kind::kBlockwise; }

constexpr int64_t size_of(const Array& array) { return array.rows * array.columns; }
inline float* floats(const Array& array) { return reinterpret_cast<float*>(array.data); }

// Raises a magnitude that threads share.
inline void raise_to(float& shared, float magnitude) {
  float seen;
  __atomic_load(&shared, &seen, __ATOMIC_RELAXED);
  while (seen < magnitude && !__atomic_compare_exchange(&shared, &seen, &magnitude, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

struct Call {
  const Spec& spec;
  const Primitives& loops;
  const Array* arrays;
  int count;

  const WidePrimitives& wide(Wide type) const { return loops.wide[static_cast<int>(type)]; }
  const WidePrimitives& wide() const { return wide(spec.wide); }
};

void amax(const Call& call);
void tensor_scale(const Call& call);
void quantize(const Call& call);
void dequantize(const Call& call);
void relayout(const Call& call);
void update_delayed(const Call& call);
void measure(const Call& call);
void narrowing_limit(const Call& call);
void widening_limit(const Call& call);

// NVFP4's G.
float global_multiplier(const Scaling& scaling, float amax);

// The maxima of x's whole rows and of its whole columns, from one reading. Either may be null;
// `columns` has slack. Both must hold zeros.
void line_maxima(const Call& call, const Array& x, float* rows, float* columns);

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_KERNELS_H_

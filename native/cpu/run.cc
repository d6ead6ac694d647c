// Chooses the instruction set and the kernel.
#include "float_mode.h"
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace ferrule::cpu {
namespace {

#if defined(__x86_64__)
// Older Clang has no name for F16C in __builtin_cpu_supports. Asked once, because CPUID is slow.
const bool kHasF16c = [] {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}();
#endif

// Null for what cannot run here.
const Primitives* loops_for(Isa isa) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && kHasF16c &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (isa == Isa::kAvx512 && avx2 && avx512) return &kAvx512;
  if (isa == Isa::kAvx2 && avx2) return &kAvx2;
#else
  if (isa == Isa::kNeon) return &kNeon;
#endif
  return isa == Isa::kPortable ? &kPortable : nullptr;
}

// In the order of Operation.
constexpr void (*kKernels[])(const Call&) = {
    amax,           tensor_scale, quantize,        dequantize,     relayout,
    update_delayed, measure,      narrowing_limit, widening_limit,
};

}  // namespace

bool is_available(Isa isa) { return loops_for(isa) != nullptr; }

void run(const Spec& spec, const Array* arrays, int count) {
  const FloatMode mode(FloatMode::kIeee);
  kKernels[static_cast<int>(spec.operation)]({spec, *loops_for(spec.isa), arrays, count});
}

}  // namespace ferrule::cpu

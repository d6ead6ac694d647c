// Finds an operation by its name, and the loops for an instruction set.
#include "operation.h"

#include "float_mode.h"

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

// Filled while the library loads, and only read after that.
std::map<std::string_view, Operation (*)(const Options&)>& exports() {
  static auto* const table = new std::map<std::string_view, Operation (*)(const Options&)>;
  return *table;
}

}  // namespace

Export::Export(std::string_view name, Operation (*create)(const Options&)) {
  exports().emplace(name, create);
}

const Primitives* loops_for(std::string_view isa) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && kHasF16c &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (isa == "avx512" && avx2 && avx512) return &kAvx512;
  if (isa == "avx2" && avx2) return &kAvx2;
#else
  if (isa == "neon") return &kNeon;
#endif
  return isa == "portable" ? &kPortable : nullptr;
}

Kernel::Kernel(std::string_view isa, std::string_view name, std::string_view options)
    : loops_(loops_for(isa)) {
  if (!loops_) throw std::invalid_argument("this processor cannot run " + std::string(isa));
  const auto found = exports().find(name);
  if (found == exports().end()) throw std::invalid_argument("there is no such operation");
  const FloatMode mode(FloatMode::kIeee);
  operation_ = found->second(Options(options));
}

void Kernel::operator()(const Array* arrays, int count) const {
  const FloatMode mode(FloatMode::kIeee);
  operation_({*loops_, arrays, count});
}

}  // namespace ferrule::cpu

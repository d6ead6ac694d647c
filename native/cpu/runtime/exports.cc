// What Python and TVM FFI see of this library.
#include <tvm/ffi/c_api.h>

#include <cstdio>
#include <memory>
#include <new>
#include <string_view>

#include "openmp.h"
#include "operation.h"
#include "pool.h"

#define FERRULE_CPU_EXPORT extern "C" __attribute__((visibility("default")))

namespace ferrule::cpu {
namespace {

constexpr int kMaxArrays = 8;

int fail(const char* kind, const char* message) {
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

Array array_of(const DLTensor& tensor) {
  Array array{static_cast<char*>(tensor.data) + tensor.byte_offset, 1, 1,
              (tensor.dtype.bits * tensor.dtype.lanes + 7) / 8};
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    (axis + 1 < tensor.ndim ? array.rows : array.columns) *= tensor.shape[axis];
  }
  return array;
}

int call_kernel(void* kernel, const TVMFFIAny* args, int32_t count, TVMFFIAny*) {
  Array arrays[kMaxArrays] = {};
  for (int i = 0; i < count; ++i) {
    const bool is_absent = args[i].type_index == kTVMFFINone;
    if (i == kMaxArrays || (args[i].type_index != kTVMFFITensor && !is_absent)) {
      return fail("TypeError", "an operation takes only arrays; all else belongs in its options");
    }
    if (!is_absent) arrays[i] = array_of(*TVMFFITensorGetDLTensorPtr(args[i].v_obj));
  }
  try {
    (*static_cast<const Kernel*>(kernel))(arrays, count);
  } catch (const std::bad_alloc&) {
    return fail("MemoryError", "no memory is left for the kernel's workspace");
  } catch (const std::invalid_argument& error) {
    return fail("ferrule.layout", error.what());
  }
  return 0;
}

int give_pool(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  result->type_index = kTVMFFIOpaquePtr;
  result->v_ptr = reinterpret_cast<void*>(run_ranges);
  return 0;
}

__attribute__((constructor)) void register_pool() {
  constexpr std::string_view kName = "ferrule.parallel_for";
  const TVMFFIByteArray name{kName.data(), kName.size()};
  TVMFFIObjectHandle function;
  if (TVMFFIFunctionCreate(nullptr, give_pool, nullptr, &function) != 0) return;
  TVMFFIFunctionSetGlobal(&name, function, 1);
  TVMFFIObjectDecRef(function);
}

}  // namespace

FERRULE_CPU_EXPORT int ferrule_cpu_threads() { return thread_count(); }

FERRULE_CPU_EXPORT void ferrule_cpu_adopt_openmp(void* library) { openmp::adopt(library); }

FERRULE_CPU_EXPORT int ferrule_cpu_is_available(const char* isa) {
  return loops_for(isa) != nullptr;
}

// A new reference to a function that runs the operation `name`. Otherwise null, and the reason in
// `problem`, which has `size` bytes.
FERRULE_CPU_EXPORT TVMFFIObjectHandle ferrule_cpu_function(const char* isa, const char* name,
                                                           const char* options, char* problem,
                                                           int size) {
  try {
    auto kernel = std::make_unique<Kernel>(isa, name, options);
    const auto release = [](void* self) { delete static_cast<Kernel*>(self); };
    TVMFFIObjectHandle function;
    if (TVMFFIFunctionCreate(kernel.get(), call_kernel, release, &function) != 0) {
      throw std::bad_alloc();
    }
    kernel.release();
    return function;
  } catch (const std::exception& error) {
    std::snprintf(problem, size, "%s", error.what());
    return nullptr;
  }
}

FERRULE_CPU_EXPORT void ferrule_cpu_release(TVMFFIObjectHandle function) {
  TVMFFIObjectDecRef(function);
}

}  // namespace ferrule::cpu

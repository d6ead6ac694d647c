// What Python and TVM FFI see of this library.
#include <tvm/ffi/c_api.h>

#include <new>
#include <string_view>

#include "pool.h"
#include "spec.h"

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

// The checked call has held the arguments against the variant's signature.
int call_kernel(void* spec, const TVMFFIAny* args, int32_t count, TVMFFIAny*) {
  Array arrays[kMaxArrays];
  for (int i = 0; i < count; ++i) {
    if (i == kMaxArrays || args[i].type_index != kTVMFFITensor) {
      return fail("TypeError", "the arguments are not those of a quantization kernel");
    }
    arrays[i] = array_of(*TVMFFITensorGetDLTensorPtr(args[i].v_obj));
  }
  try {
    run(*static_cast<const Spec*>(spec), arrays, count);
  } catch (const std::bad_alloc&) {
    return fail("MemoryError", "no memory is left for the kernel's workspace");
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

FERRULE_CPU_EXPORT int ferrule_cpu_is_available(Isa isa) { return is_available(isa); }

// A new reference to a function that runs a copy of `spec`, or null.
FERRULE_CPU_EXPORT TVMFFIObjectHandle ferrule_cpu_function(const Spec* spec, int size) {
  if (size != sizeof(Spec) || !is_available(spec->isa)) return nullptr;
  Spec* copy = new (std::nothrow) Spec(*spec);
  const auto release = [](void* self) { delete static_cast<Spec*>(self); };
  TVMFFIObjectHandle function = nullptr;
  if (copy && TVMFFIFunctionCreate(copy, call_kernel, release, &function) != 0) release(copy);
  return function;
}

FERRULE_CPU_EXPORT void ferrule_cpu_release(TVMFFIObjectHandle function) {
  TVMFFIObjectDecRef(function);
}

}  // namespace ferrule::cpu

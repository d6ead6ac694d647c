// The CUDA driver, through addresses that Python's table hands over. No CUDA header is needed.
#ifndef FERRULE_CUDA_DRIVER_H_
#define FERRULE_CUDA_DRIVER_H_

#include <ferrule/results.h>

namespace ferrule::cuda {

enum class Result : int {};
using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;

// clang-format off
#define FERRULE_DRIVER_FUNCTIONS(X)                                                             \
  X(cuGetErrorName, int, int, const char**)                                                     \
  X(cuGetErrorString, int, int, const char**)                                                   \
  X(cuDeviceGet, Result, int*, int)                                                             \
  X(cuDeviceGetAttribute, Result, int*, int, int)                                               \
  X(cuDevicePrimaryCtxRetain, Result, Context*, int)                                            \
  X(cuCtxGetCurrent, Result, Context*)                                                          \
  X(cuCtxGetDevice, Result, int*)                                                               \
  X(cuCtxPushCurrent, Result, Context)                                                          \
  X(cuCtxPopCurrent, Result, Context*)                                                          \
  X(cuThreadExchangeStreamCaptureMode, Result, int*)                                            \
  X(cuModuleLoadData, Result, Module*, const void*)                                             \
  X(cuModuleGetFunction, Result, Function*, Module, const char*)                                \
  X(cuFuncSetAttribute, Result, Function, int, int)                                             \
  X(cuMemsetD8Async, Result, uint64_t, unsigned char, size_t, void*)                            \
  X(cuLaunchKernel, Result, Function, unsigned, unsigned, unsigned, unsigned, unsigned,         \
    unsigned, unsigned, void*, void**, void**)
// clang-format on

#define FERRULE_DECLARE(name, result, ...) inline result (*name)(__VA_ARGS__) = nullptr;
FERRULE_DRIVER_FUNCTIONS(FERRULE_DECLARE)
#undef FERRULE_DECLARE

// Takes every function above from `find`, which must know them all, and forgets the devices.
void attach_driver(void* (*find)(const char* name));

struct Device {
  int handle;
  int capability;  // 90 for sm_90.
  Context primary;
};

// Asks the driver once for each ordinal.
Status find_device(int64_t ordinal, const Device*& device);

// Keeps a context of a device current on this thread, and then restores the caller's.
class ContextGuard {
 public:
  ContextGuard() = default;
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;
  ~ContextGuard();

  Status enter(int64_t ordinal);

 private:
  bool pushed_ = false;
};

// Loads a kernel into the current context, where it stays. Safe during graph capture.
Status load_function(const void* cubin, const char* name, int shared_bytes, Function& function);

}  // namespace ferrule::cuda

template <>
struct ferrule::ResultTraits<ferrule::cuda::Result> {
  static Status to_status(cuda::Result result, const char* call, Location where) {
    if (result == cuda::Result{}) return {};
    const std::string_view text = call;
    const std::string name(text.substr(0, text.find('(')));
    return results::from_driver(static_cast<int>(result), name.c_str(), cuda::cuGetErrorName,
                                cuda::cuGetErrorString, where);
  }
};

#endif  // FERRULE_CUDA_DRIVER_H_

// Lets FERRULE_STATUS, FERRULE_RETURN_IF_ERROR and FERRULE_IGNORE_ERROR take a cudaError_t or a
// CUresult, and makes exported functions report a failed launch.
//
//   FERRULE_RETURN_IF_ERROR(cudaMemsetAsync(y.data(), 0, bytes, stream), "clearing y");
#ifndef FERRULE_CUDA_H_
#define FERRULE_CUDA_H_

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <ferrule/results.h>

// Each library may have a runtime of its own, so it must not borrow another library's copy of
// these.
#pragma GCC visibility push(hidden)

namespace ferrule::detail {

inline Status runtime_status(cudaError_t result, const char* call, Location where) {
  if (result == cudaSuccess) return {};
  // The error is the caller's now. Left pending, it would be reported again after the launch.
  if (cudaPeekAtLastError() == result) cudaGetLastError();
  return results::to_status(results::kRuntime, result, call,
                            {cudaGetErrorName(result), cudaGetErrorString(result), nullptr}, where);
}

// Never synchronizes: a fault while the kernel runs shows at a later call.
inline Status pending_cuda_error(Location where) {
  return runtime_status(cudaGetLastError(), where.function, where);
}

// Looks the driver up, so that a library which never calls it need not link it.
inline Status driver_status(CUresult result, const char* call, Location where) {
  if (result == CUDA_SUCCESS) return {};
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const auto find = [&](const char* name) {
    return reinterpret_cast<results::DriverText>(driver ? dlsym(driver, name) : nullptr);
  };
  Status status =
      results::from_driver(result, call, find("cuGetErrorName"), find("cuGetErrorString"), where);
  if (driver) dlclose(driver);
  return status;
}

}  // namespace ferrule::detail

#pragma GCC visibility pop

namespace ferrule {

template <>
struct ResultTraits<cudaError_t> {
  static constexpr auto to_status = detail::runtime_status;
};

template <>
struct ResultTraits<CUresult> {
  static constexpr auto to_status = detail::driver_status;
};

}  // namespace ferrule

#undef FERRULE_LAUNCH_CHECK
#define FERRULE_LAUNCH_CHECK ::ferrule::detail::pending_cuda_error

#endif  // FERRULE_CUDA_H_

// A stand-in for the shared CUDA runtime, whose pending error a test can set.
#include <cuda_runtime_api.h>

#include <utility>

namespace {
thread_local cudaError_t pending = cudaSuccess;
int waits = 0;
}  // namespace

extern "C" void stand_in_leave_error(cudaError_t error) { pending = error; }
extern "C" int stand_in_waits() { return waits; }

cudaError_t cudaGetLastError() { return std::exchange(pending, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return pending; }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorOfTheStandIn"; }
const char* cudaGetErrorString(cudaError_t) { return "the stand-in's text"; }
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }
cudaError_t cudaGetDeviceCount(int*) { return cudaSuccess; }
cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
cudaError_t cudaSetDevice(int) { return pending = cudaErrorInvalidDevice; }
cudaError_t cudaMalloc(void**, size_t) { return pending = cudaErrorMemoryAllocation; }
cudaError_t cudaFree(void*) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }
cudaError_t cudaDeviceSynchronize() {
  ++waits;
  return cudaSuccess;
}

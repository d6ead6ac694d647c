// The three forms of the authors' header, on the real CUDA runtime and NCCL.
#include <ferrule/cuda.h>
#include <ferrule/kernel.h>
#include <ferrule/nccl.h>

namespace {

using Numbers = ferrule::View<int64_t>;

ferrule::Status close_group() {
  FERRULE_RETURN_IF_ERROR(ncclGroupEnd(), "closing group ", 7);  // origin
  return {};
}

ferrule::Status nested(Numbers) {
  FERRULE_RETURN_IF_ERROR(close_group(), "in the step");
  return {};
}

ferrule::Status count_devices(Numbers) {
  int count = 0;
  FERRULE_RETURN_IF_ERROR(cudaGetDeviceCount(&count));
  return {};
}

ferrule::Status succeed(Numbers notes) {
  FERRULE_IGNORE_ERROR(ncclGroupEnd());
  FERRULE_RETURN_IF_ERROR(ncclGroupStart(), ++notes[0]);
  FERRULE_RETURN_IF_ERROR(ncclGroupEnd(), ++notes[0]);
  return {};
}

// Replaces a number by its codes as a CUresult, a cudaError_t and an ncclResult_t.
void classify(Numbers values) {
  const int number = static_cast<int>(values[0]);
  values[0] = static_cast<int>(FERRULE_STATUS(static_cast<CUresult>(number)).code());
  values[1] = static_cast<int>(FERRULE_STATUS(static_cast<cudaError_t>(number)).code());
  values[2] = static_cast<int>(FERRULE_STATUS(static_cast<ncclResult_t>(number % 16)).code());
}

}  // namespace

FERRULE_KERNEL(nested, nested, "cpu", "status::nested(mut x: int64[n]) -> ()");
FERRULE_KERNEL(devices, count_devices, "cpu", "status::count_devices(mut x: int64[n]) -> ()");
FERRULE_KERNEL(succeed, succeed, "cpu", "status::succeed(mut x: int64[n]) -> ()");
FERRULE_KERNEL(succeed_cuda, succeed, "cuda", "status::succeed(mut x: int64[n]) -> ()");
FERRULE_KERNEL(classify, classify, "cpu", "status::classify(mut x: int64[3]) -> ()");

#include "launcher.h"

#include <unistd.h>

namespace ferrule::cuda {
namespace {

constexpr int kGridAxes = 3;
constexpr int64_t kMaxGrid[kGridAxes] = {INT32_MAX, 65535, 65535};

// At exit, Python ends a daemon thread by unwinding its stack, which would abort the process in the
// `noexcept` frames above. The compiler leaves in no other way, so the thread stops here instead.
void compile(Compiler compiler, Plan& plan, const Values& key) {
  try {
    compiler(&plan, key.data(), static_cast<int64_t>(key.size()));
  } catch (...) {
    for (;;) pause();
  }
}

}  // namespace

Status Step::run(const Arguments& arguments, void* stream) {
  thread_local Values values;
  evaluate(program_, arguments, values);
  if (!cubin_.empty()) {
    FERRULE_RETURN_IF_ERROR(launch(values, stream), "launching ", name_);
  } else if (values[1] > 0) {
    FERRULE_RETURN_IF_ERROR(cuMemsetD8Async(values[0], 0, values[1], stream), "clearing ", name_);
  }
  return {};
}

Status Step::launch(Values& values, void* stream) {
  if (values[0] == 0 || values[1] == 0 || values[2] == 0) return {};
  for (int axis = 0; axis < kGridAxes; ++axis) {
    if (values[axis] < 0 || values[axis] > kMaxGrid[axis]) {
      return FERRULE_ERROR(kOutOfRange, "axis ", axis, " of the grid is ", values[axis],
                           ", but CUDA allows 0 to ", kMaxGrid[axis]);
    }
  }
  Function function = nullptr;
  FERRULE_RETURN_IF_ERROR(find_function(function));
  // The driver copies as many bytes as each parameter has, and the low ones come first.
  thread_local std::vector<void*> parameters;
  parameters.clear();
  for (size_t i = kGridAxes; i < values.size(); ++i) parameters.push_back(&values[i]);
  return FERRULE_STATUS(cuLaunchKernel(function, values[0], values[1], values[2], threads_, 1, 1,
                                       shared_bytes_, stream, parameters.data(), nullptr));
}

Status Step::find_function(Function& function) {
  Context context = nullptr;
  FERRULE_RETURN_IF_ERROR(cuCtxGetCurrent(&context));
  std::unique_lock lock(mutex_);
  function = functions_[context];
  if (function) return {};
  // Loading may wait for this device, and that for a collective which another has yet to launch.
  lock.unlock();
  FERRULE_RETURN_IF_ERROR(load_function(cubin_.data(), name_.c_str(), shared_bytes_, function));
  lock.lock();
  functions_[context] = function;
  return {};
}

Status Launcher::call(const TVMFFIAny* values, int count) {
  const Arguments arguments(values, count);
  const DLTensor* array = nullptr;
  for (int i = 0; i < count && !array; ++i) array = detail::tensor_in(values[i]);
  if (!array || array->device.device_type != kDLCUDA) {
    return FERRULE_ERROR(kInvalidArgument, "a Triton kernel needs arrays on a CUDA device");
  }
  const int ordinal = array->device.device_id;
  const Device* device = nullptr;
  FERRULE_RETURN_IF_ERROR(find_device(ordinal, device));
  thread_local Values key;
  evaluate(key_, arguments, key);
  key.push_back(device->capability);
  Plan* plan = nullptr;
  FERRULE_RETURN_IF_ERROR(find_plan(key, plan));
  for (Step& step : plan->steps) {
    FERRULE_RETURN_IF_ERROR(step.run(arguments, stream(array->device)));
  }
  return {};
}

Status Launcher::find_plan(const Values& key, Plan*& plan) {
  {
    const std::shared_lock lock(mutex_);
    if (const auto found = plans_.find(key); found != plans_.end()) {
      plan = found->second.get();
      return {};
    }
  }
  // The compiler takes the GIL, so no lock may be held. Of two racing threads, the first wins.
  // It may also call another kernel on this thread, which would overwrite `key`.
  Values copy = key;
  auto compiled = std::make_unique<Plan>();
  compile(compiler_, *compiled, copy);
  FERRULE_RETURN_IF_ERROR(compiled->failure);
  // ctypes drops an exception that escapes a callback, such as a second interrupt.
  if (!compiled->complete) return FERRULE_ERROR(kCancelled, "compiling was interrupted");
  const std::unique_lock lock(mutex_);
  plan = plans_.try_emplace(std::move(copy), std::move(compiled)).first->second.get();
  return {};
}

}  // namespace ferrule::cuda

#include "driver.h"

#include <atomic>
#include <mutex>

namespace ferrule::cuda {
namespace {

// From cuda.h.
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kRelaxedCapture = 2;

constexpr int kSharedBytesWithoutOptIn = 48 * 1024;
constexpr int kMaxDevices = 256;

std::atomic<bool> known[kMaxDevices];

// While any thread captures a graph, the driver refuses set-up work from threads in the default
// mode, and the capture is spoiled.
class RelaxedCapture {
 public:
  RelaxedCapture() { relaxed_ = FERRULE_STATUS(cuThreadExchangeStreamCaptureMode(&mode_)).ok(); }
  ~RelaxedCapture() {
    if (relaxed_) cuThreadExchangeStreamCaptureMode(&mode_);
  }

 private:
  int mode_ = kRelaxedCapture;
  bool relaxed_;
};

Status describe_device(int ordinal, Device& device) {
  int major = 0, minor = 0;
  FERRULE_RETURN_IF_ERROR(cuDeviceGet(&device.handle, ordinal));
  FERRULE_RETURN_IF_ERROR(cuDeviceGetAttribute(&major, kCapabilityMajor, device.handle));
  FERRULE_RETURN_IF_ERROR(cuDeviceGetAttribute(&minor, kCapabilityMinor, device.handle));
  device.capability = major * 10 + minor;
  // The framework that owns the arrays already holds this context, so nothing is created.
  FERRULE_RETURN_IF_ERROR(cuDevicePrimaryCtxRetain(&device.primary, device.handle));
  return {};
}

}  // namespace

void attach_driver(void* (*find)(const char* name)) {
#define FERRULE_FIND(name, ...) name = reinterpret_cast<decltype(name)>(find(#name));
  FERRULE_DRIVER_FUNCTIONS(FERRULE_FIND)
#undef FERRULE_FIND
  for (std::atomic<bool>& flag : known) flag.store(false);
}

Status find_device(int64_t ordinal, const Device*& device) {
  static std::mutex mutex;
  static Device devices[kMaxDevices];
  if (ordinal < 0 || ordinal >= kMaxDevices) {
    return FERRULE_ERROR(kInvalidArgument, "there is no device cuda:", ordinal);
  }
  if (!known[ordinal].load(std::memory_order_acquire)) {
    const std::lock_guard lock(mutex);
    if (!known[ordinal].load(std::memory_order_relaxed)) {
      FERRULE_RETURN_IF_ERROR(describe_device(ordinal, devices[ordinal]), "opening cuda:", ordinal);
      known[ordinal].store(true, std::memory_order_release);
    }
  }
  device = &devices[ordinal];
  return {};
}

Status ContextGuard::enter(int64_t ordinal) {
  const Device* device = nullptr;
  FERRULE_RETURN_IF_ERROR(find_device(ordinal, device));
  Context current = nullptr;
  FERRULE_RETURN_IF_ERROR(cuCtxGetCurrent(&current));
  if (current == device->primary) return {};
  if (current) {
    // A context of the caller's own on this device is the one that its stream belongs to.
    int handle = -1;
    FERRULE_RETURN_IF_ERROR(cuCtxGetDevice(&handle));
    if (handle == device->handle) return {};
  }
  FERRULE_RETURN_IF_ERROR(cuCtxPushCurrent(device->primary));
  pushed_ = true;
  return {};
}

ContextGuard::~ContextGuard() {
  Context popped = nullptr;
  if (pushed_) cuCtxPopCurrent(&popped);
}

Status load_function(const void* cubin, const char* name, int shared_bytes, Function& function) {
  const RelaxedCapture relaxed;
  Module module = nullptr;
  FERRULE_RETURN_IF_ERROR(cuModuleLoadData(&module, cubin));
  FERRULE_RETURN_IF_ERROR(cuModuleGetFunction(&function, module, name));
  if (shared_bytes > kSharedBytesWithoutOptIn) {
    FERRULE_RETURN_IF_ERROR(cuFuncSetAttribute(function, kMaxDynamicSharedBytes, shared_bytes),
                            "asking for ", shared_bytes, " bytes of shared memory");
  }
  return {};
}

}  // namespace ferrule::cuda

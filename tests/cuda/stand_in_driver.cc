// A stand-in for libcuda, compiled against the real cuda.h so that names, signatures and constants
// are the driver's. It keeps contexts and capture modes, and tells a hook about everything else.
#include <cuda.h>

#include <cstdint>
#include <initializer_list>
#include <vector>

#ifndef DRIVER_VERSION
#define DRIVER_VERSION CUDA_VERSION
#endif

namespace {

// Returns the call's result. Every event starts with the current context and the capture mode.
int (*hook)(const char* name, const int64_t* values, int count);
std::vector<int> capabilities;
thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// Handles differ from ordinals, so that mixing them up shows. A context's low byte is its ordinal.
constexpr int kFirstHandle = 40;
constexpr intptr_t kPrimaryContext = 0x1000;

CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }

template <typename... Values>
CUresult tell(const char* name, Values... values) {
  const int64_t event[] = {(int64_t)current(), capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED,
                           (int64_t)values...};
  return hook ? static_cast<CUresult>(hook(name, event, 2 + sizeof...(values))) : CUDA_SUCCESS;
}

template <typename... Values>
CUresult tell_in_context(const char* name, Values... values) {
  return current() ? tell(name, values...) : CUDA_ERROR_INVALID_CONTEXT;
}

template <typename T, typename Value>
CUresult answer(T* place, Value value) {
  *place = (T)value;
  return CUDA_SUCCESS;
}

bool exists(int ordinal) { return ordinal >= 0 && ordinal < static_cast<int>(capabilities.size()); }

}  // namespace

extern "C" void stand_in_attach(decltype(hook) function, const int* devices, int count) {
  hook = function;
  capabilities.assign(devices, devices + count);
}

CUresult cuGetErrorName(CUresult result, const char** name) {
#define NAME(known) \
  if (result == known) return answer(name, #known);
  NAME(CUDA_ERROR_OUT_OF_MEMORY)
  NAME(CUDA_ERROR_NO_DEVICE)
  NAME(CUDA_ERROR_INVALID_DEVICE)
  NAME(CUDA_ERROR_NO_BINARY_FOR_GPU)
  NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
  NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)
  *name = nullptr;
  return CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGetErrorString(CUresult result, const char** text) {
  const CUresult known = cuGetErrorName(result, text);
  return known == CUDA_SUCCESS ? answer(text, "the stand-in's text") : known;
}

CUresult cuInit(unsigned flags) { return tell(__func__, flags); }
CUresult cuDriverGetVersion(int* version) { return answer(version, DRIVER_VERSION); }
CUresult cuDeviceGetCount(int* count) { return answer(count, capabilities.size()); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return exists(ordinal) ? answer(device, kFirstHandle + ordinal) : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int, CUdevice) { return answer(name, 0); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (!exists(device - kFirstHandle)) return CUDA_ERROR_INVALID_DEVICE;
  const int number = capabilities[device - kFirstHandle];
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return answer(value, number / 10);
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return answer(value, number % 10);
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return answer(context, kPrimaryContext + device - kFirstHandle);
}
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, current()); }
CUresult cuCtxGetDevice(CUdevice* device) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  return answer(device, kFirstHandle + ((intptr_t)current() & 0xFF));
}
CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = current();
  contexts.pop_back();
  return CUDA_SUCCESS;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)image;
  return tell_in_context(__func__, image);
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return tell_in_context(__func__, function, module, name);
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return tell_in_context(__func__, function, value);
}
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  if (threads_y != 1 || threads_z != 1 || extra || !x || !y || !z) return CUDA_ERROR_INVALID_VALUE;
  return tell_in_context(__func__, function, x, y, z, threads, shared_bytes, stream, parameters);
}
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
  return tell_in_context(__func__, address, value, size, stream);
}
CUresult cuMemAlloc(CUdeviceptr*, size_t size) { return tell_in_context("cuMemAlloc", size); }
CUresult cuMemFree(CUdeviceptr address) { return tell_in_context("cuMemFree", address); }
#ifndef WITHOUT_SYNCHRONIZE
CUresult cuStreamSynchronize(CUstream stream) { return tell_in_context(__func__, stream); }
#endif

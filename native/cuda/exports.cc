// What Python calls through ctypes, and the two TVM FFI functions that calls on a GPU go through.
#include <atomic>
#include <cstring>

#include "launcher.h"

#define FERRULE_C_API extern "C" __attribute__((visibility("default")))

namespace ferrule::cuda {
namespace {

// The shared CUDA runtime, if the process has one that works.
struct Runtime {
  int (*get_last_error)();
  const char* (*get_error_name)(int);
  const char* (*get_error_string)(int);
};
std::atomic<const Runtime*> shared_runtime{nullptr};

Status pending_error() {
  const Runtime* runtime = shared_runtime.load(std::memory_order_acquire);
  const int result = runtime ? runtime->get_last_error() : 0;
  if (result == 0) return {};
  return results::to_status(
      results::kRuntime, result, "cudaGetLastError after the kernel",
      {runtime->get_error_name(result), runtime->get_error_string(result), nullptr}, FERRULE_HERE);
}

// `body` returns what a TVM FFI function does. Nothing is thrown across the C interface.
template <typename Body>
int guarded(Body body) noexcept {
  try {
    try {
      return body();
    } catch (const Exception& exception) {
      return exception.status().raise();
    }
  } catch (const std::exception& exception) {
    TVMFFIErrorSetRaisedFromCStr("ferrule.INTERNAL", exception.what());
    return -1;
  }
}

// launch(device_id, function, args...)
int launch(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny* result) {
  return guarded([&] {
    if (count < 2 || values[1].type_index != kTVMFFIFunction) {
      return FERRULE_ERROR(kInvalidArgument, "launch takes a device's index and a function")
          .raise();
    }
    ContextGuard guard;
    if (const Status entered = guard.enter(Arguments(values, count).get<int64_t>(0));
        !entered.ok()) {
      return entered.raise();
    }
    const int failed =
        TVMFFIFunctionCall(values[1].v_obj, const_cast<TVMFFIAny*>(values + 2), count - 2, result);
    // Also after a failure, so that the next call does not inherit a pending error.
    const Status pending = pending_error();
    if (failed || pending.ok()) return failed;
    if (result->type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(result->v_obj);
    *result = {};
    return pending.raise();
  });
}

int call_launcher(void* self, const TVMFFIAny* values, int32_t count, TVMFFIAny*) {
  return guarded([&] { return static_cast<Launcher*>(self)->call(values, count).raise(); });
}

}  // namespace

// Returns the canonical code.
FERRULE_C_API int ferrule_classify_result(const char* system, int number, bool* fatal) {
  const results::Row row = results::find(system, number);
  *fatal = row.fatal;
  return static_cast<int>(row.code);
}

// The message lasts until this thread's next call.
FERRULE_C_API const char* ferrule_word_result(const char* system, int number, const char* call,
                                              const char* name, const char* text,
                                              const char* detail) {
  thread_local std::string message;
  message = results::to_status(system, number, call, {name, text, detail}, FERRULE_HERE).message();
  return message.c_str();
}

FERRULE_C_API const char* ferrule_operations() {
#define FERRULE_NAME(name) #name " "
  return FERRULE_OPERATIONS(FERRULE_NAME);
#undef FERRULE_NAME
}

// Call it before anything below, and never during a launch. Registers "ferrule.cuda.launch".
FERRULE_C_API int ferrule_attach_driver(void* (*find)(const char* name)) {
  attach_driver(find);
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionCreate(nullptr, launch, nullptr, &function) != 0) return -1;
  const char* text = "ferrule.cuda.launch";
  const TVMFFIByteArray name{text, std::strlen(text)};
  const int failed = TVMFFIFunctionSetGlobal(&name, function, /*allow_override=*/1);
  TVMFFIObjectDecRef(function);
  return failed;
}

FERRULE_C_API void ferrule_attach_runtime(int (*get_last_error)(), const char* (*get_name)(int),
                                          const char* (*get_string)(int)) {
  static const Runtime runtime{get_last_error, get_name, get_string};
  shared_runtime.store(&runtime, std::memory_order_release);
}

// Returns a new reference to a TVM FFI function, which owns `*launcher`.
FERRULE_C_API TVMFFIObjectHandle ferrule_create_launcher(const Instruction* key, int64_t size,
                                                         Compiler compiler, Launcher** launcher) {
  *launcher = new Launcher({key, key + size}, compiler);
  TVMFFIObjectHandle function = nullptr;
  TVMFFIFunctionCreate(
      *launcher, call_launcher, [](void* self) { delete static_cast<Launcher*>(self); }, &function);
  return function;
}

FERRULE_C_API void ferrule_release(TVMFFIObjectHandle function) { TVMFFIObjectDecRef(function); }

// Compiles the variant for `key` now. The compiler has already seen any failure.
FERRULE_C_API void ferrule_prepare_plan(Launcher* launcher, const int64_t* key, int64_t size) {
  Plan* plan = nullptr;
  FERRULE_IGNORE_ERROR(launcher->find_plan({key, key + size}, plan));
}

FERRULE_C_API void ferrule_add_step(Plan* plan, const Instruction* program, int64_t size,
                                    const char* cubin, int64_t cubin_size, const char* name,
                                    int threads, int shared_bytes) {
  plan->steps.emplace_back(Program(program, program + size), std::string(cubin, cubin_size), name,
                           threads, shared_bytes);
}

// A plan that is not finished, with code 0 or an error, is never run.
FERRULE_C_API void ferrule_finish_plan(Plan* plan, int code, const char* message) {
  plan->failure = Status(static_cast<Code>(code), message);
  plan->complete = true;
}

}  // namespace ferrule::cuda

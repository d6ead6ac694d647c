// Exports C++ functions through TVM FFI's C ABI. No exception crosses it.
#ifndef FERRULE_EXPORT_H_
#define FERRULE_EXPORT_H_

#include <ferrule/arguments.h>
#include <ferrule/library.h>

#include <stdexcept>

namespace ferrule::detail {

template <typename Result, typename... Parameters, size_t... Index>
Result unpack(Result (*function)(Parameters...), const Arguments& arguments,
              [[maybe_unused]] Location where, std::index_sequence<Index...>) {
  if constexpr (sizeof...(Parameters) == 1 &&
                (std::is_same_v<std::decay_t<Parameters>, Arguments> && ...)) {
    return function(arguments);
  } else {
    if (arguments.size() != static_cast<int>(sizeof...(Parameters))) {
      throw Exception(
          {Code::kInvalidArgument,
           concat("the C++ function takes ", sizeof...(Parameters), " arguments, but got ",
                  arguments.size(), ": the declared ones, then the outputs"),
           where});
    }
    return function(arguments.get<std::decay_t<Parameters>>(Index, where)...);
  }
}

template <typename Result, typename... Parameters>
Status invoke(Result (*function)(Parameters...), const Arguments& arguments, Location where) {
  static_assert(std::is_void_v<Result> || std::is_same_v<Result, Status>,
                "a kernel returns void or ferrule::Status");
  constexpr std::index_sequence_for<Parameters...> indices{};
  try {
    if constexpr (std::is_void_v<Result>) {
      unpack(function, arguments, where, indices);
      return {};
    } else {
      return unpack(function, arguments, where, indices);
    }
  } catch (const Exception& exception) {
    return exception.status();
  } catch (const std::bad_alloc&) {
    return {Code::kResourceExhausted, "out of memory", where};
  } catch (const std::invalid_argument& exception) {
    return {Code::kInvalidArgument, exception.what(), where};
  } catch (const std::out_of_range& exception) {
    return {Code::kOutOfRange, exception.what(), where};
  } catch (const std::exception& exception) {
    return {Code::kInternal, exception.what(), where};
  } catch (...) {
    return {Code::kUnknown, "the kernel threw something that is no std::exception", where};
  }
}

using LaunchCheck = Status (*)(Location where);

template <typename Function>
int call(Function function, const Arguments& arguments, LaunchCheck check,
         Location where) noexcept {
  try {
    Status status = invoke(function, arguments, where);
    if (check && arguments.on(kDLCUDA)) {
      // Also after a failure, so that the next call does not inherit a pending error.
      Status launch = check(where);
      if (status.ok()) status = std::move(launch);
    }
    return status.raise();
  } catch (...) {
    TVMFFIErrorSetRaisedFromCStr("ferrule.RESOURCE_EXHAUSTED", "out of memory");
    return -1;
  }
}

// Hidden, so that each library has a list of its own.
__attribute__((visibility("hidden"))) inline const FerruleKernelInfo* first_kernel = nullptr;

struct ListedKernel : FerruleKernelInfo {
  ListedKernel(const char* symbol_name, const char* backend_name, const char* text)
      : FerruleKernelInfo{symbol_name, backend_name, text, first_kernel} {
    first_kernel = this;
  }
};

}  // namespace ferrule::detail

// Weak, because every source file of a library defines them.
extern "C" __attribute__((weak, visibility("default"))) uint32_t ferrule_abi_version() {
  return FERRULE_ABI_VERSION;
}
extern "C" __attribute__((weak, visibility("default"))) const FerruleKernelInfo* ferrule_kernels() {
  return ferrule::detail::first_kernel;
}

// A detail::LaunchCheck to run after a call on CUDA arrays. <ferrule/cuda.h> redefines it.
#ifndef FERRULE_LAUNCH_CHECK
#define FERRULE_LAUNCH_CHECK nullptr
#endif

// Exports a function that returns void or Status as the TVM FFI function `name`. Its parameters
// are of the types that Arguments::get takes, or it has one, an Arguments.
//
// An exception becomes the call's error. ferrule::Exception keeps its Status, std::bad_alloc is
// kResourceExhausted, std::invalid_argument is kInvalidArgument, std::out_of_range is kOutOfRange,
// any other std::exception is kInternal, and anything else is kUnknown.
#define FERRULE_EXPORT(name, ...)                                                      \
  extern "C" __attribute__((visibility("default"))) int __tvm_ffi_##name(              \
      void*, const TVMFFIAny* ferrule_values, int32_t ferrule_count, TVMFFIAny*) {     \
    return ::ferrule::detail::call(__VA_ARGS__, {ferrule_values, ferrule_count},       \
                                   FERRULE_LAUNCH_CHECK, {__FILE__, __LINE__, #name}); \
  }                                                                                    \
  static_assert(true)

// The same, and lists it for ferrule.load. `name` is unique in the library; implementations of one
// kernel for several backends repeat its signature.
#define FERRULE_KERNEL(name, function, backend, signature)                                       \
  static const ::ferrule::detail::ListedKernel ferrule_listed_##name(#name, backend, signature); \
  FERRULE_EXPORT(name, function)

#endif  // FERRULE_EXPORT_H_

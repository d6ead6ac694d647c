// The one table of CUDA and NCCL results, and the wording of their errors. It needs no CUDA header;
// Python reads it through libferrule_cuda.so. The codes are those that IREE gives, except that IREE
// knows neither ncclTimeout nor the runtime's own numbers.
#ifndef FERRULE_RESULTS_H_
#define FERRULE_RESULTS_H_

#include <ferrule/status.h>

namespace ferrule::results {

inline constexpr const char* kDriver = "CUresult";
inline constexpr const char* kRuntime = "cudaError_t";
inline constexpr const char* kNccl = "ncclResult_t";

struct Row {
  int number;
  Code code;
  // The context is lost, and every later call in it fails.
  bool fatal = false;
  // Given only where the library has no function for it.
  const char* name = nullptr;
};

// The driver and the runtime agree on these numbers. Any other is UNKNOWN.
inline constexpr Row kCudaRows[] = {
    {1, Code::kInvalidArgument},           // invalid value
    {2, Code::kResourceExhausted},         // out of memory
    {3, Code::kInternal},                  // not initialized
    {4, Code::kInternal},                  // deinitialized
    {34, Code::kFailedPrecondition},       // stub library
    {100, Code::kFailedPrecondition},      // no device
    {101, Code::kFailedPrecondition},      // invalid device
    {102, Code::kFailedPrecondition},      // device not licensed
    {200, Code::kFailedPrecondition},      // invalid image
    {201, Code::kInternal},                // invalid context
    {205, Code::kInternal},                // map failed
    {206, Code::kInternal},                // unmap failed
    {208, Code::kAlreadyExists},           // already mapped
    {209, Code::kFailedPrecondition},      // no binary for this GPU
    {210, Code::kAlreadyExists},           // already acquired
    {211, Code::kInternal},                // not mapped
    {212, Code::kInternal},                // not mapped as array
    {213, Code::kInternal},                // not mapped as pointer
    {214, Code::kUnknown, true},           // uncorrectable ECC error
    {215, Code::kOutOfRange},              // unsupported limit
    {216, Code::kInternal},                // context already in use
    {218, Code::kFailedPrecondition},      // invalid PTX
    {220, Code::kDataLoss, true},          // uncorrectable NVLink error
    {221, Code::kFailedPrecondition},      // JIT compiler not found
    {222, Code::kFailedPrecondition},      // unsupported PTX version
    {223, Code::kFailedPrecondition},      // JIT compilation disabled
    {224, Code::kFailedPrecondition},      // unsupported execution affinity
    {226, Code::kUnknown, true},           // contained exception
    {300, Code::kFailedPrecondition},      // invalid source
    {301, Code::kNotFound},                // file not found
    {302, Code::kNotFound},                // shared object's symbol not found
    {303, Code::kInternal},                // shared object's initialization failed
    {304, Code::kInternal},                // operating system
    {400, Code::kInvalidArgument},         // invalid handle
    {401, Code::kInternal},                // illegal state
    {500, Code::kNotFound},                // symbol not found
    {600, Code::kUnavailable},             // not ready
    {700, Code::kAborted, true},           // illegal address
    {701, Code::kResourceExhausted},       // launch out of resources
    {702, Code::kDeadlineExceeded, true},  // launch timeout
    {708, Code::kInternal},                // primary context active
    {709, Code::kInternal},                // context destroyed, or not yet initialized
    {710, Code::kAborted, true},           // device-side assert
    {712, Code::kInternal},                // host memory already registered
    {713, Code::kInternal},                // host memory not registered
    {714, Code::kAborted, true},           // hardware stack error
    {715, Code::kAborted, true},           // illegal instruction
    {716, Code::kAborted, true},           // misaligned address
    {717, Code::kAborted, true},           // invalid address space
    {718, Code::kAborted, true},           // invalid program counter
    {719, Code::kAborted, true},           // launch failed
    {720, Code::kOutOfRange},              // cooperative launch too large
    {721, Code::kUnknown, true},           // tensor memory leak
    {800, Code::kPermissionDenied},        // not permitted
    {801, Code::kFailedPrecondition},      // not supported
    {802, Code::kUnavailable},             // system not ready
    {803, Code::kFailedPrecondition},      // system and driver mismatch
    {810, Code::kUnknown, true},           // MPS client terminated
    {909, Code::kDeadlineExceeded},        // timeout
    {911, Code::kUnknown, true},           // external device
};

// Numbers that only the runtime has.
inline constexpr Row kRuntimeRows[] = {
    {9, Code::kInvalidArgument},      // invalid launch configuration
    {12, Code::kInvalidArgument},     // invalid pitch
    {13, Code::kInvalidArgument},     // invalid symbol
    {21, Code::kInvalidArgument},     // invalid copy direction
    {35, Code::kFailedPrecondition},  // driver absent or too old
    {49, Code::kFailedPrecondition},  // incompatible driver context
    {98, Code::kFailedPrecondition},  // invalid device function
};

inline constexpr Row kNcclRows[] = {
    {1, Code::kFailedPrecondition, false, "ncclUnhandledCudaError"},
    {2, Code::kInternal, false, "ncclSystemError"},
    {3, Code::kInternal, false, "ncclInternalError"},
    {4, Code::kInvalidArgument, false, "ncclInvalidArgument"},
    {5, Code::kFailedPrecondition, false, "ncclInvalidUsage"},
    {6, Code::kUnavailable, false, "ncclRemoteError"},
    {7, Code::kDeferred, false, "ncclInProgress"},
    {8, Code::kDeadlineExceeded, false, "ncclTimeout"},
};

template <size_t kCount>
Row find_in(const Row (&rows)[kCount], int number, Row otherwise) {
  for (const Row& row : rows) {
    if (row.number == number) return row;
  }
  return otherwise;
}

inline Row find(std::string_view system, int number) {
  if (number == 0) return {0, Code::kOk};
  if (system == kNccl) return find_in(kNcclRows, number, {number, Code::kInternal});
  const Row shared = find_in(kCudaRows, number, {number, Code::kUnknown});
  return system == kRuntime ? find_in(kRuntimeRows, number, shared) : shared;
}

// What a library says about a result. Any of these may be null.
struct Description {
  const char* name;
  const char* text;
  const char* detail;
};

// `system` is one of the three constants above. `call` may be null.
inline Status to_status(const char* system, int number, const char* call, Description said,
                        Location where) {
  const Row row = find(system, number);
  const char* name = row.name ? row.name : said.name;
  // For a number that it does not know, the runtime gives a sentence in place of a name.
  if (!name || std::string_view(name).find(' ') != std::string_view::npos) name = system;
  std::string message = detail::concat(std::string_view(system) == kNccl ? "NCCL" : "CUDA",
                                       " error: ", said.text ? said.text : "unknown result", " (",
                                       name, " ", number, ")");
  if (call) message.append(" from ").append(call);
  if (row.fatal) message += "; the CUDA context is lost, so the process must restart";
  std::string_view last = said.detail ? said.detail : "";
  last = last.substr(0, last.find_last_not_of(" \n") + 1);
  // NCCL never clears its last message, and a call that is merely in progress writes none.
  if (!last.empty() && row.code != Code::kDeferred) {
    message.append("; NCCL's last message, which may be an earlier call's: ").append(last);
  }
  return {row.code, std::move(message), system, number, where};
}

// The driver's signature for cuGetErrorName and cuGetErrorString.
using DriverText = int (*)(int result, const char** text);

inline Status from_driver(int number, const char* call, DriverText get_name, DriverText get_text,
                          Location where) {
  Description said{};
  if (get_name) get_name(number, &said.name);
  if (get_text) get_text(number, &said.text);
  return to_status(kDriver, number, call, said, where);
}

}  // namespace ferrule::results

#endif  // FERRULE_RESULTS_H_

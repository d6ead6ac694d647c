// Errors that carry a canonical code, where they arose, and notes added on the way up.
#ifndef FERRULE_STATUS_H_
#define FERRULE_STATUS_H_

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <cstdio>
#include <exception>
#include <new>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace ferrule {

// Numbered as ferrule.Code is in Python.
enum class Code : int32_t {
  kOk = 0,
  kCancelled,
  kUnknown,
  kInvalidArgument,
  kDeadlineExceeded,
  kNotFound,
  kAlreadyExists,
  kPermissionDenied,
  kResourceExhausted,
  kFailedPrecondition,
  kAborted,
  kOutOfRange,
  kUnimplemented,
  kInternal,
  kUnavailable,
  kDataLoss,
  kUnauthenticated,
  kDeferred,
  kIncompatible,
};

inline const char* code_name(Code code) {
  const char* const names[] = {"OK",
                               "CANCELLED",
                               "UNKNOWN",
                               "INVALID_ARGUMENT",
                               "DEADLINE_EXCEEDED",
                               "NOT_FOUND",
                               "ALREADY_EXISTS",
                               "PERMISSION_DENIED",
                               "RESOURCE_EXHAUSTED",
                               "FAILED_PRECONDITION",
                               "ABORTED",
                               "OUT_OF_RANGE",
                               "UNIMPLEMENTED",
                               "INTERNAL",
                               "UNAVAILABLE",
                               "DATA_LOSS",
                               "UNAUTHENTICATED",
                               "DEFERRED",
                               "INCOMPATIBLE"};
  const auto index = static_cast<size_t>(code);
  return index < sizeof(names) / sizeof(*names) ? names[index] : "UNKNOWN";
}

struct Location {
  const char* file;
  int line;
  const char* function;

  // As a default argument, this is the place of the call.
  static constexpr Location current(const char* file = __builtin_FILE(),
                                    int line = __builtin_LINE(),
                                    const char* function = __builtin_FUNCTION()) {
    return {file, line, function};
  }
};

// Success, which allocates nothing, or an error.
class [[nodiscard]] Status {
 public:
  Status() noexcept = default;
  Status(Code code, std::string message, Location where = Location::current())
      : Status(code, std::move(message), "", 0, where) {}
  // The result `number` of another library, whose type is named by `system`: "cudaError_t".
  Status(Code code, std::string message, const char* system, int64_t number,
         Location where = Location::current()) {
    if (code == Code::kOk) return;
    failure_ = new Failure{code, std::move(message), system, number, where, frame(where)};
  }
  Status(const Status& other) : failure_(other.ok() ? nullptr : new Failure(*other.failure_)) {}
  Status(Status&& other) noexcept : failure_(std::exchange(other.failure_, nullptr)) {}
  // Returns nothing, because nvcc warns about a discarded reference to a [[nodiscard]] type.
  void operator=(Status other) noexcept { std::swap(failure_, other.failure_); }
  ~Status() { delete failure_; }

  bool ok() const { return failure_ == nullptr; }
  Code code() const { return ok() ? Code::kOk : failure_->code; }
  // The message, then each note after "; ".
  const char* message() const { return ok() ? "" : failure_->message.c_str(); }
  const char* system() const { return ok() ? "" : failure_->system; }
  int64_t number() const { return ok() ? 0 : failure_->number; }
  const char* file() const { return ok() ? "" : failure_->origin.file; }
  int line() const { return ok() ? 0 : failure_->origin.line; }

  // Records that an error passed through `where`, with a note unless that is empty.
  void annotate(std::string_view note, Location where = Location::current()) {
    if (ok()) return;
    if (!note.empty()) failure_->message.append("; ").append(note);
    const Location& origin = failure_->origin;
    if (where.line != origin.line || std::string_view(where.file) != origin.file) {
      failure_->backtrace += frame(where);
    }
  }

  // Makes an error this thread's TVM FFI error. Returns what a TVM FFI function must: 0 or -1.
  int raise() const {
    if (ok()) return 0;
    std::string kind = std::string("ferrule.") + code_name(code());
    if (*system()) kind.append(":").append(system()).append(":").append(std::to_string(number()));
    const TVMFFIByteArray parts[] = {{kind.data(), kind.size()},
                                     {failure_->message.data(), failure_->message.size()},
                                     {failure_->backtrace.data(), failure_->backtrace.size()}};
    TVMFFIObjectHandle error = nullptr;
    if (TVMFFIErrorCreate(&parts[0], &parts[1], &parts[2], &error) != 0) throw std::bad_alloc();
    TVMFFIErrorSetRaised(error);
    TVMFFIObjectDecRef(error);
    return -1;
  }

 private:
  struct Failure {
    Code code;
    std::string message;
    const char* system;
    int64_t number;
    Location origin;
    std::string backtrace;  // The origin first, as TVM FFI orders it.
  };

  static std::string frame(Location where) {
    return std::string("  File \"") + where.file + "\", line " + std::to_string(where.line) +
           ", in " + where.function + "\n";
  }

  Failure* failure_ = nullptr;
};

// Carries a Status out of code that cannot return one. An exported function catches it.
class Exception : public std::exception {
 public:
  explicit Exception(Status status) : status_(std::move(status)) {}
  const Status& status() const { return status_; }
  const char* what() const noexcept override { return status_.message(); }

 private:
  Status status_;
};

// Specialize this to let the macros below take another library's result type:
//   static Status to_status(Result result, const char* call, Location where);
template <typename Result>
struct ResultTraits;

template <>
struct ResultTraits<Status> {
  static Status to_status(Status status, const char*, Location) { return status; }
};

namespace detail {

template <typename Result>
Status to_status(Result result, const char* call, Location where) {
  return ResultTraits<Result>::to_status(std::move(result), call, where);
}

template <typename Part>
void append(std::string& text, const Part& part) {
  if constexpr (std::is_same_v<Part, char>) {
    text += part;
  } else if constexpr (std::is_integral_v<Part> || std::is_enum_v<Part>) {
    text += std::is_unsigned_v<Part> ? std::to_string(static_cast<uint64_t>(part))
                                     : std::to_string(static_cast<int64_t>(part));
  } else if constexpr (std::is_convertible_v<Part, double>) {
    char digits[32];
    std::snprintf(digits, sizeof(digits), "%g", static_cast<double>(part));
    text += digits;
  } else {
    text += part;
  }
}

// Joins strings and numbers.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

}  // namespace detail
}  // namespace ferrule

#define FERRULE_HERE (::ferrule::Location{__FILE__, __LINE__, __func__})

// A new error: FERRULE_ERROR(kOutOfRange, "index ", i, " is too large").
#define FERRULE_ERROR(code, ...) \
  ::ferrule::Status(::ferrule::Code::code, ::ferrule::detail::concat(__VA_ARGS__), FERRULE_HERE)

// The Status of a call that returns a Status or a type with ResultTraits.
#define FERRULE_STATUS(...) ::ferrule::detail::to_status((__VA_ARGS__), #__VA_ARGS__, FERRULE_HERE)

// Returns the call's error, if any. Further arguments make up a note, and are evaluated only then.
#define FERRULE_RETURN_IF_ERROR(call, ...)                                                         \
  do {                                                                                             \
    ::ferrule::Status ferrule_status_ = ::ferrule::detail::to_status((call), #call, FERRULE_HERE); \
    if (!ferrule_status_.ok()) {                                                                   \
      ferrule_status_.annotate(::ferrule::detail::concat(__VA_ARGS__), FERRULE_HERE);              \
      return ferrule_status_;                                                                      \
    }                                                                                              \
  } while (false)

// Makes the call and drops its error, as in clean-up after another failure.
#define FERRULE_IGNORE_ERROR(...) static_cast<void>(FERRULE_STATUS(__VA_ARGS__))

#endif  // FERRULE_STATUS_H_

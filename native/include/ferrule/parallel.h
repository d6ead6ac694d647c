// Loops on Ferrule's thread pool.
#ifndef FERRULE_PARALLEL_H_
#define FERRULE_PARALLEL_H_

#include <ferrule/status.h>

#include <atomic>

namespace ferrule {
namespace detail {

using RangeBody = void (*)(void* context, int64_t begin, int64_t end);
using Pool = void (*)(int64_t count, int64_t grain, RangeBody body, void* context);

// Null in a process that has not loaded Ferrule, which may still call the kernel through TVM FFI.
__attribute__((visibility("hidden"))) inline Pool find_pool() {
  static std::atomic<Pool> found{nullptr};
  if (Pool pool = found.load(std::memory_order_acquire)) return pool;
  constexpr std::string_view kName = "ferrule.parallel_for";
  const TVMFFIByteArray name{kName.data(), kName.size()};
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionGetGlobal(&name, &function) != 0 || !function) return nullptr;
  TVMFFIAny result{};
  const int failed = TVMFFIFunctionCall(function, nullptr, 0, &result);
  TVMFFIObjectDecRef(function);
  if (failed || result.type_index != kTVMFFIOpaquePtr) return nullptr;
  const auto pool = reinterpret_cast<Pool>(result.v_ptr);
  found.store(pool, std::memory_order_release);
  return pool;
}

template <typename Body>
void run_ranges(int64_t count, int64_t grain, Body& body) {
  if (count <= 0) return;
  const Pool pool = count > grain ? find_pool() : nullptr;
  if (!pool) return body(int64_t{0}, count);
  struct Job {
    Body& body;
    std::atomic<bool> failed;
    std::exception_ptr failure;
  } job{body, {false}, nullptr};
  const RangeBody run = [](void* context, int64_t begin, int64_t end) {
    Job& shared = *static_cast<Job*>(context);
    if (shared.failed.load(std::memory_order_relaxed)) return;
    try {
      shared.body(begin, end);
    } catch (...) {
      if (!shared.failed.exchange(true)) shared.failure = std::current_exception();
    }
  };
  pool(count, grain < 1 ? 1 : grain, run, &job);
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace detail

// Calls `body(begin, end)` on ranges that together cover [0, count), and waits for them. `grain` is
// the least number of items worth a thread. If `body` returns a Status, so does this: the first
// error. An exception in `body` is thrown again here. After a failure, other ranges may be skipped.
// Calls may be nested. FERRULE_NUM_THREADS sets the number of threads.
template <typename Body>
auto parallel_for(int64_t count, int64_t grain, Body&& body) {
  if constexpr (std::is_void_v<decltype(body(count, count))>) {
    detail::run_ranges(count, grain, body);
  } else {
    auto throwing = [&](int64_t begin, int64_t end) {
      Status status = body(begin, end);
      if (!status.ok()) throw Exception(std::move(status));
    };
    try {
      detail::run_ranges(count, grain, throwing);
    } catch (const Exception& exception) {
      return exception.status();
    }
    return Status();
  }
}

}  // namespace ferrule

#endif  // FERRULE_PARALLEL_H_

// The thread pool, which users' kernels share through <ferrule/parallel.h>.
#ifndef FERRULE_CPU_RUNTIME_POOL_H_
#define FERRULE_CPU_RUNTIME_POOL_H_

#include <atomic>
#include <cstdint>
#include <new>

namespace ferrule::cpu {

constexpr int kMaxThreads = 1024;

// How many threads a large loop of the calling thread gets: FERRULE_NUM_THREADS, or else the
// processors that its affinity and its container's quota allow. It is 0 if the variable is not a
// number from 1 to kMaxThreads; loops are then serial.
int thread_count();

using RangeBody = void (*)(void* context, int64_t begin, int64_t end);

// Covers [0, count) with ranges of at least `grain` items, in the caller's floating-point mode, and
// waits for them. It may be nested, called by several threads at once, and called after a fork.
// `body` must not throw.
void run_ranges(int64_t count, int64_t grain, RangeBody body, void* context) noexcept;

// The same, on the calling thread's OpenMP team, unless it has none or FERRULE_NUM_THREADS asks for
// more. See openmp.h.
void run_ranges_on_team(int64_t count, int64_t grain, RangeBody body, void* context) noexcept;

// Either of them for `body(begin, end)`, which may throw std::bad_alloc.
template <auto run = run_ranges, typename Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  struct Context {
    const Body& body;
    std::atomic<bool> out_of_memory;
  } context{body, {false}};
  const RangeBody guarded = [](void* address, int64_t begin, int64_t end) {
    Context& shared = *static_cast<Context*>(address);
    try {
      shared.body(begin, end);
    } catch (const std::bad_alloc&) {
      shared.out_of_memory = true;
    }
  };
  run(count, grain, guarded, &context);
  if (context.out_of_memory) throw std::bad_alloc();
}

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_RUNTIME_POOL_H_

// Uses the pool in all the ways that it promises to bear. It is built with ThreadSanitizer.
#include <cassert>
#include <thread>
#include <vector>

#include "runtime/openmp.cc"
#include "runtime/pool.cc"

using ferrule::cpu::FloatMode;
using ferrule::cpu::parallel_for;

#if defined(__x86_64__)
constexpr uint64_t kFlushing = 0x9FC0;
#else
constexpr uint64_t kFlushing = 1 << 24;
#endif

// Plain writes, so that the sanitizer sees whether the pool orders them.
void cover(int64_t count, int64_t grain, bool nested) {
  std::vector<int> visits(count);
  const uint64_t mode = FloatMode::current() >> 6;  // Without x86's exception flags.
  parallel_for(count, grain, [&](int64_t begin, int64_t end) {
    assert(begin < end && (end - begin >= grain || end - begin == count));
    assert(FloatMode::current() >> 6 == mode);
    for (int64_t i = begin; i < end; ++i) ++visits[i];
    if (nested) cover(9, 1, false);
  });
  for (const int visited : visits) assert(visited == 1);
}

// Each range waits for the others, so this ends only if every thread takes part.
void gather(int threads) {
  std::atomic<int> arrived{0};
  parallel_for(threads, 1, [&](int64_t, int64_t) {
    for (++arrived; arrived < threads;) std::this_thread::yield();
  });
}

int main() {
  gather(ferrule::cpu::thread_count());
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([caller] {
      const FloatMode mode(caller % 2 ? kFlushing : FloatMode::kIeee);
      for (int round = 0; round < 300; ++round)
        cover(round * 7 % 500, 1 + round % 9, round % 16 == 0);
    });
  }
  for (std::thread& caller : callers) caller.join();
  gather(ferrule::cpu::thread_count());

  try {
    parallel_for(100, 1, [](int64_t, int64_t end) {
      if (end == 100) throw std::bad_alloc();
    });
  } catch (const std::bad_alloc&) {
    return 0;
  }
  return 1;
}

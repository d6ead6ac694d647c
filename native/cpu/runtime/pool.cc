#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "float_mode.h"
#include "openmp.h"

namespace ferrule::cpu {
namespace {

// The processors that a thread may run on.
struct Affinity {
  cpu_set_t sets[8];  // The kernel refuses a mask that is smaller than its own.
  bool known;

  Affinity() : known(sched_getaffinity(0, sizeof(sets), sets) == 0) {}
  int64_t count() const {
    return known ? CPU_COUNT_S(sizeof(sets), sets) : sysconf(_SC_NPROCESSORS_ONLN);
  }
  // Moves the calling thread, whose affinity this is.
  void follow(const Affinity& other) {
    if (!other.known || CPU_EQUAL_S(sizeof(sets), sets, other.sets)) return;
    if (sched_setaffinity(0, sizeof(sets), other.sets) == 0) *this = other;
  }
};

int read_quota() {
  long long quota = 0, period = 0;
  std::FILE* file = std::fopen("/sys/fs/cgroup/cpu.max", "re");
  const bool limited = file && std::fscanf(file, "%lld %lld", &quota, &period) == 2 && period > 0;
  if (file) std::fclose(file);
  return limited ? std::clamp<long long>((quota + period - 1) / period, 1, kMaxThreads)
                 : kMaxThreads;
}

constexpr int kNotRequested = -1;

int read_request() {
  const char* text = std::getenv("FERRULE_NUM_THREADS");
  if (text == nullptr || *text == '\0') return kNotRequested;
  char* end;
  const long count = std::strtol(text, &end, 10);
  return *end == '\0' && count >= 1 && count <= kMaxThreads ? count : 0;
}

// Read while loading: a lazy static's guard could be held by another thread during a fork.
const int request = read_request(), quota = read_quota();

int threads_for(const Affinity& affinity) {
  return request == kNotRequested ? std::clamp<int64_t>(affinity.count(), 1, quota) : request;
}

// Waking a sleeping thread takes tens of microseconds, so a wait starts by polling for as long.
template <typename Condition>
void poll_briefly(const Condition& done) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
  while (!done() && std::chrono::steady_clock::now() < end) {
  }
}

struct Job {
  RangeBody body;
  void* context;
  int64_t count, grain;
  int threads;
  const Affinity& affinity;
  uint64_t float_mode = FloatMode::current();
  std::atomic<int64_t> next{0};
  // In the pool, these change under its mutex.
  std::atomic<int> helpers{0};
  Job* older = nullptr;

  bool wants_help() const { return next < count && helpers + 1 < threads; }

  // Ranges start large, so that threads seldom fault on the same huge page, and end small, so that
  // they finish together.
  void work() {
    for (int64_t begin = next; begin < count;) {
      const int64_t left = count - begin, share = std::max(grain, left / (2 * threads));
      const int64_t end = left - share < grain ? count : begin + share;
      if (!next.compare_exchange_weak(begin, end)) continue;
      body(context, begin, end);
      begin = next;
    }
  }
};

// A caller works on its own job and waits only for helpers that have joined it. So it finishes even
// if every worker is busy, or none could be started.
class Pool {
 public:
  void run(Job& job) {
    std::unique_lock lock(mutex_);
    while (workers_ + 1 < job.threads && start_worker()) ++workers_;
    job.older = newest_;
    newest_ = &job;
    ++posted_;
    lock.unlock();
    for (int i = 1; i < job.threads; ++i) job_posted_.notify_one();

    job.work();

    const auto alone = [&] { return job.helpers == 0; };
    poll_briefly(alone);
    lock.lock();
    helper_left_.wait(lock, alone);
    Job** link = &newest_;
    while (*link != &job) link = &(*link)->older;
    *link = job.older;
  }

 private:
  bool start_worker() {
    // Signals from outside belong to the program's own threads; faults stay with the worker.
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_t thread;
    const auto enter = [](void* pool) -> void* { static_cast<Pool*>(pool)->serve(); };
    const bool started = pthread_create(&thread, nullptr, enter, this) == 0;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (!started) return false;
    pthread_setname_np(thread, "ferrule");
    pthread_detach(thread);
    return true;
  }

  [[noreturn]] void serve() {
    Affinity affinity;
    for (std::unique_lock lock(mutex_);;) {
      Job* job = newest_;
      while (job != nullptr && !job->wants_help()) job = job->older;
      if (job == nullptr) {
        await_job(lock);
        continue;
      }
      ++job->helpers;
      lock.unlock();
      affinity.follow(job->affinity);
      FloatMode::set(job->float_mode);
      job->work();
      lock.lock();
      if (--job->helpers == 0) helper_left_.notify_all();
    }
  }

  void await_job(std::unique_lock<std::mutex>& lock) {
    const auto arrived = [this, seen = posted_.load()] { return posted_ != seen; };
    lock.unlock();
    poll_briefly(arrived);
    lock.lock();
    job_posted_.wait(lock, arrived);
  }

  std::mutex mutex_;
  std::condition_variable job_posted_, helper_left_;
  std::atomic<uint64_t> posted_{0};
  Job* newest_ = nullptr;
  int workers_ = 0;
};

// Never destroyed, since its threads sleep in it until the process is gone. A forked child has none
// of them and may have inherited a locked mutex, so it starts again.
Pool* const pool = [] {
  pthread_atfork(nullptr, nullptr, [] { new (pool) Pool; });
  return new Pool;
}();

}  // namespace

int thread_count() { return threads_for(Affinity()); }

void run_ranges(int64_t count, int64_t grain, RangeBody body, void* context) noexcept {
  if (count <= 0) return;
  grain = std::max<int64_t>(grain, 1);
  if (count / grain < 2 || request == 1) return body(context, 0, count);
  const Affinity affinity;
  const int threads = std::min<int64_t>(threads_for(affinity), count / grain);
  if (threads < 2) return body(context, 0, count);
  Job job{body, context, count, grain, threads, affinity};
  pool->run(job);
}

void run_ranges_on_team(int64_t count, int64_t grain, RangeBody body, void* context) noexcept {
  grain = std::max<int64_t>(grain, 1);
  const int team = count / grain < 2 || request == 1 ? 0 : openmp::team_size();
  if (team == 0 || request > team) return run_ranges(count, grain, body, context);
  if (team == 1) return body(context, 0, count);
  const Affinity affinity;
  const int threads = std::min<int64_t>(request > 0 ? request : team, count / grain);
  Job job{body, context, count, grain, threads, affinity};
  const auto member = [](void* address) {
    Job& shared = *static_cast<Job*>(address);
    if (shared.helpers++ >= shared.threads) return;
    const FloatMode mode(shared.float_mode);
    shared.work();
  };
  openmp::run_on_team(member, &job);
}

}  // namespace ferrule::cpu

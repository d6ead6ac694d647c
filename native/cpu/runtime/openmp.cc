#include "openmp.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <fstream>
#include <sstream>
#include <string>

namespace ferrule::cpu::openmp {
namespace {

// GCC's interface, which LLVM's and Intel's runtimes have too.
using Parallel = void (*)(void (*member)(void*), void* context, unsigned threads, unsigned flags);
using MaxThreads = int (*)();

std::atomic<Parallel> parallel{nullptr};
std::atomic<MaxThreads> max_threads{nullptr};

// After a fork, GCC's runtime waits for ever for the threads that the parent had.
bool may_be_forked() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string line, skipped;
  std::getline(std::ifstream("/proc/self/stat"), line);
  // The flags are the seventh field after the program's name, which may hold any character.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int i = 0; i < 6; ++i) fields >> skipped;
  unsigned flags;
  return !(fields >> flags) || (flags & kForkedWithoutExec);
}

}  // namespace

void adopt(void* library) {
  if (may_be_forked() || pthread_atfork(nullptr, nullptr, [] { max_threads = nullptr; })) return;
  parallel = reinterpret_cast<Parallel>(dlsym(library, "GOMP_parallel"));
  if (parallel) max_threads = reinterpret_cast<MaxThreads>(dlsym(library, "omp_get_max_threads"));
}

int team_size() {
  const MaxThreads ask = max_threads;
  return ask ? ask() : 0;
}

// Asking for fewer threads than the team has would make the runtime end the others.
void run_on_team(void (*member)(void*), void* context) { parallel.load()(member, context, 0, 0); }

}  // namespace ferrule::cpu::openmp

#include "python.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace ferrule::call {
namespace {

std::atomic<bool> closed{false};
// How many hold a `Gil` or are waiting for one, and how many of those are not Python's threads.
std::atomic<int> holders{0}, foreign_holders{0};
thread_local int own_holds = 0, own_foreign_holds = 0;
thread_local bool runs_exit = false;

// Other threads do not exist in a forked child, and would be waited for in vain.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  holders = own_holds;
  foreign_holders = own_foreign_holds;
});

}  // namespace

void park_if_python_exited() {
  if (!closed || runs_exit || Py_IsInitialized()) return;
  for (;;) pause();
}

Gil::Gil() {
  ++holders;
  ++own_holds;
  held_ = !closed;
  if (!held_) return;
  foreign_ = PyGILState_GetThisThreadState() == nullptr;
  if (foreign_) {
    ++foreign_holders;
    ++own_foreign_holds;
  }
  state_ = PyGILState_Ensure();
}

Gil::~Gil() {
  if (held_) {
    park_if_python_exited();
    PyGILState_Release(state_);
  }
  if (foreign_) {
    --own_foreign_holds;
    --foreign_holders;
  }
  --own_holds;
  --holders;
}

void Gil::close() {
  runs_exit = true;
  closed = true;
  PyThreadState* state = PyEval_SaveThread();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  while (holders > own_holds &&
         (foreign_holders > own_foreign_holds || std::chrono::steady_clock::now() < deadline)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  PyEval_RestoreThread(state);
}

}  // namespace ferrule::call

#include "python.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace ferrule::call {
namespace {

std::atomic<bool> closed{false};
std::atomic<int> holders{0};
thread_local int own_holds = 0;
thread_local bool runs_exit = false;

// Other threads do not exist in a forked child, and would be waited for in vain.
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { holders = own_holds; });

}  // namespace

void park_if_python_exited() {
  if (!closed || runs_exit || Py_IsInitialized()) return;
  for (;;) pause();
}

Gil::Gil() {
  ++holders;
  ++own_holds;
  held_ = !closed;
  if (held_) state_ = PyGILState_Ensure();
}

Gil::~Gil() {
  if (held_) PyGILState_Release(state_);
  --own_holds;
  --holders;
}

void Gil::close() {
  runs_exit = true;
  closed = true;
  PyThreadState* state = PyEval_SaveThread();
  while (holders > own_holds) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  PyEval_RestoreThread(state);
}

}  // namespace ferrule::call

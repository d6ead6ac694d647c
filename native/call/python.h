// Ownership of Python objects and of the GIL.
#pragma once

#include <Python.h>

#include <memory>
#include <new>

namespace ferrule::call {

// At exit, Python ends a daemon thread that asks for the GIL by unwinding its stack, and the
// destructors there run without the GIL. Each that touches Python calls this first. On such a
// thread it never returns, which is what Python itself does from 3.14 on.
void park_if_python_exited();

struct Release {
  void operator()(PyObject* object) const {
    park_if_python_exited();
    Py_DECREF(object);
  }
};
// A strong reference.
using Ref = std::unique_ptr<PyObject, Release>;

// Takes the GIL on any thread. Once Python exits, a thread that asked for the GIL would be killed
// mid-call, so from `close()` on this fails instead: test it before use.
class Gil {
 public:
  Gil();
  ~Gil();
  Gil(const Gil&) = delete;
  Gil& operator=(const Gil&) = delete;
  explicit operator bool() const { return held_; }

  // Call it with the GIL, at exit. Waits for a framework's workers, which the framework will join.
  // A daemon thread gets a second: it may be in a kernel that never returns.
  static void close();

 private:
  bool held_;
  bool foreign_ = false;
  PyGILState_STATE state_{};
};

// Runs the body of a Python entry point, out of which no C++ exception may unwind.
template <typename Body>
PyObject* guarded(Body body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

}  // namespace ferrule::call

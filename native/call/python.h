// Ownership of Python objects and of the GIL.
#pragma once

#include <Python.h>

#include <memory>
#include <new>

namespace ferrule::call {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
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

  // Waits for the holders. Call it with the GIL, at exit.
  static void close();

 private:
  bool held_;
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

// DLPack capsules, to and from plain Python values. ferrule/frameworks/exchange decides the rest.
#pragma once

#include <Python.h>

namespace ferrule::call {

// dlpack_take(capsule) -> (owner, address, dtype triple, shape, strides or None, device, flags)
// Consumes the capsule. The memory lives as long as `owner`.
PyObject* dlpack_take(PyObject* module, PyObject* capsule);

// dlpack_lend(owner, address, dtype triple, shape, strides, device, always_defer) -> capsule
// The consumer holds `owner`. With `always_defer`, its deleter only queues the release.
PyObject* dlpack_lend(PyObject* module, PyObject* args);

// From now on what consumers give back stays held: Python is about to end.
PyObject* dlpack_close(PyObject* module, PyObject* unused);

}  // namespace ferrule::call

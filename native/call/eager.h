// The checked call from Python.
#pragma once

#include "bridge.h"

namespace ferrule::call {

// Binds, checks, allocates and runs. `kwargs` is a dict or null. Returns NotImplemented, having
// run nothing, if the arguments do not fit as they are.
PyObject* call_eagerly(Plan& plan, const ArrayBridge& bridge, PyObject* args, PyObject* kwargs);

}  // namespace ferrule::call

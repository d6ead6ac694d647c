// NumPy arrays through NumPy's own C API: DLPack and the buffer protocol know none of ml_dtypes.
#pragma once

#include "bridge.h"

namespace ferrule::call {

[[nodiscard]] bool import_numpy();

// Reads an ndarray. With `dtype` not -1, its items are taken as stored items of that type.
[[nodiscard]] bool read_numpy(PyObject* array, int dtype, Value& value, Storage& storage);

// A new array for `value`, whose strides are set. With `as_bits`, of unsigned integers.
PyObject* allocate_numpy(Value& value, int64_t bytes, bool as_bits);

// A view of `value` that keeps `base` alive. Takes the reference to `base`.
PyObject* view_as_numpy(const Value& value, bool writable, PyObject* base);

// The NumPy dtype of a row, borrowed.
PyObject* numpy_dtype(int dtype);

}  // namespace ferrule::call

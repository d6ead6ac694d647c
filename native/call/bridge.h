// Reads and makes the arrays of a framework that runs eagerly.
#pragma once

#include "plan.h"

namespace ferrule::call {

// How to reach one framework. Adapters make theirs with `make_bridge`.
struct ArrayBridge {
  PyTypeObject* array_type;
  const DLPackExchangeAPI* exchange;  // Null for NumPy arrays, and RawArrays around them.
  bool raw;
  uint64_t held_types;   // A bit per row; outputs of other types are carried by uint8.
  PyObject* copy;        // array -> a contiguous, aligned one in native byte order
  PyObject* allocate;    // (stored shape, DType, device type, device index) -> array
  bool adopts_memory;    // Whether host outputs are ours, handed over through DLPack.
  bool resizes_storage;  // Whether its arrays are torch's, whose memory can shrink under them.
};

inline constexpr char kBridgeCapsule[] = "ferrule.bridge";

// make_bridge(array_type, exchange_capsule, raw, held_types, copy, allocate, adopts_memory)
PyObject* make_bridge(PyObject* module, PyObject* args);

// False, with no exception set, if `array` is not one that `bridge` can read.
[[nodiscard]] bool read_array(const ArrayBridge& bridge, PyObject* array, Value& value);

// A new array with `value`'s dtype, shape and device; fills in the rest of `value`.
PyObject* allocate_array(const ArrayBridge& bridge, Value& value);

}  // namespace ferrule::call

// The dtype table, as Python hands it over at import.
#pragma once

#include <Python.h>
#include <dlpack/dlpack.h>

#include <string_view>

namespace ferrule::call {

struct DTypeRow {
  PyObject* object;  // The ferrule DType.
  std::string_view name;
  DLDataType dlpack;  // As a kernel's array has it: packed types have lanes.
  int lanes;
  int itemsize;
  bool byte_carried;  // Whether uint8 may stand in for it.
  int xla;            // XLA_FFI_DataType, or 0.
};

inline constexpr int kMaxDTypes = 64;  // Sets of types are 64-bit masks.

struct DTypeTable {
  DTypeRow rows[kMaxDTypes];
  int count;
  int uint8;
  PyObject* find;  // ferrule.dtype
};
extern DTypeTable dtype_table;

inline const DTypeRow& dtype_row(int row) { return dtype_table.rows[row]; }

// The first row that satisfies `matches`, or -1.
template <typename Predicate>
int find_dtype(Predicate matches) {
  for (int row = 0; row < dtype_table.count; ++row) {
    if (matches(dtype_row(row))) return row;
  }
  return -1;
}

inline int dtype_of_object(PyObject* object) {
  return find_dtype([=](const DTypeRow& row) { return row.object == object; });
}

inline int dtype_of_dlpack(DLDataType type) {
  return find_dtype([=](const DTypeRow& row) {
    return row.dlpack.code == type.code && row.dlpack.bits == type.bits &&
           row.dlpack.lanes == type.lanes;
  });
}

}  // namespace ferrule::call

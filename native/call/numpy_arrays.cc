#include "numpy_arrays.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <utility>
#include <vector>

#include "memory.h"
#include "python.h"

namespace ferrule::call {
namespace {

// Both caches are guarded by the GIL.
PyObject* descriptors[kMaxDTypes];
std::vector<std::pair<PyTypeObject*, int>> rows_by_scalar_type;

int dtype_of_descriptor(PyArray_Descr* descriptor) {
  for (const auto& [type, row] : rows_by_scalar_type) {
    if (type == descriptor->typeobj) return row;
  }
  const Ref found(PyObject_CallFunctionObjArgs(dtype_table.find, descriptor, nullptr));
  const int row = dtype_of_object(found.get());
  if (row >= 0) {
    Py_INCREF(reinterpret_cast<PyObject*>(descriptor->typeobj));
    rows_by_scalar_type.emplace_back(descriptor->typeobj, row);
  }
  return row;
}

// What holds an element's bits, or null for complex128, which NumPy has without help.
PyArray_Descr* unsigned_descriptor(int itemsize) {
  switch (itemsize) {
    case 1:
      return PyArray_DescrFromType(NPY_UINT8);
    case 2:
      return PyArray_DescrFromType(NPY_UINT16);
    case 4:
      return PyArray_DescrFromType(NPY_UINT32);
    case 8:
      return PyArray_DescrFromType(NPY_UINT64);
    default:
      return nullptr;
  }
}

PyObject* wrap(const Value& value, bool as_bits, bool writable, Ref base) {
  if (!base) return nullptr;
  const DTypeRow& row = dtype_row(value.dtype);
  PyArray_Descr* descriptor =
      as_bits || row.lanes > 1 ? unsigned_descriptor(row.itemsize) : nullptr;
  if (descriptor == nullptr) {
    descriptor = reinterpret_cast<PyArray_Descr*>(Py_XNewRef(numpy_dtype(value.dtype)));
    if (descriptor == nullptr) return nullptr;
  }
  npy_intp shape[kMaxRank], strides[kMaxRank];
  for (int i = 0; i < value.shape.rank; ++i) {
    shape[i] = value.stored_size(i);
    strides[i] = value.strides[i] * row.itemsize;
  }
  // Given no address NumPy would allocate, and an empty array of another framework may have none.
  void* data = value.data != nullptr ? value.data : descriptors;
  Ref array(PyArray_NewFromDescr(&PyArray_Type, descriptor, value.shape.rank, shape, strides, data,
                                 writable ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (!array ||
      PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.get()), base.release()) != 0) {
    return nullptr;
  }
  return array.release();
}

}  // namespace

bool import_numpy() { return _import_array() == 0; }

PyObject* numpy_dtype(int dtype) {
  if (descriptors[dtype] == nullptr) {
    descriptors[dtype] = PyObject_CallMethod(dtype_row(dtype).object, "to", "s", "numpy");
  }
  return descriptors[dtype];
}

bool read_numpy(PyObject* object, int dtype, Value& value, Storage& storage) {
  if (!PyArray_Check(object)) return false;
  auto* array = reinterpret_cast<PyArrayObject*>(object);
  const int rank = PyArray_NDIM(array);
  value.dtype = dtype >= 0 ? dtype : dtype_of_descriptor(PyArray_DESCR(array));
  if (value.dtype < 0 || rank > kMaxRank) return false;
  const DTypeRow& row = dtype_row(value.dtype);
  if (PyArray_ITEMSIZE(array) != row.itemsize) return false;
  value.data = PyArray_DATA(array);
  value.device = {kDLCPU, 0};
  value.shape.rank = rank;
  const int shift = __builtin_ctz(row.itemsize);
  npy_intp all_strides = 0;
  for (int i = 0; i < rank; ++i) {
    value.shape.sizes[i] = PyArray_DIM(array, i);
    value.strides[i] = PyArray_STRIDE(array, i) >> shift;
    if (value.shape.sizes[i] > 1) all_strides |= PyArray_STRIDE(array, i);
  }
  if (dtype >= 0 && rank > 0) value.shape.sizes[rank - 1] *= row.lanes;
  storage.read_only = !PyArray_ISWRITEABLE(array);
  storage.addressable = PyArray_ISALIGNED(array) && PyArray_ISNOTSWAPPED(array) &&
                        (all_strides & (row.itemsize - 1)) == 0;
  storage.unpacked = dtype < 0 && row.lanes > 1;
  return true;
}

PyObject* allocate_numpy(Value& value, int64_t bytes, bool as_bits) {
  void* block = allocate_block(0, bytes, value.data);
  if (block == nullptr) return PyErr_NoMemory();
  Ref base(PyCapsule_New(block, nullptr,
                         [](PyObject* self) { std::free(PyCapsule_GetPointer(self, nullptr)); }));
  if (!base) std::free(block);
  return wrap(value, as_bits, true, std::move(base));
}

PyObject* view_as_numpy(const Value& value, bool writable, PyObject* base) {
  return wrap(value, false, writable, Ref(base));
}

}  // namespace ferrule::call

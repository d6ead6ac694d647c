#include "bridge.h"

#include <algorithm>

#include "memory.h"
#include "numpy_arrays.h"
#include "python.h"
#include "torch_storage.h"

namespace ferrule::call {
namespace {

bool read_exchanged(const ArrayBridge& bridge, PyObject* array, Value& value, Storage& storage) {
  DLTensor tensor{};
  if (bridge.exchange->dltensor_from_py_object_no_sync(array, &tensor) != 0) return false;
  value.dtype = dtype_of_dlpack(tensor.dtype);
  if (value.dtype < 0 || tensor.ndim < 0 || tensor.ndim > kMaxRank) return false;
  const DTypeRow& row = dtype_row(value.dtype);
  value.shape.rank = tensor.ndim;
  std::copy_n(tensor.shape, tensor.ndim, value.shape.sizes);
  if (tensor.ndim > 0) value.shape.sizes[tensor.ndim - 1] *= row.lanes;
  if (tensor.strides != nullptr) {
    std::copy_n(tensor.strides, tensor.ndim, value.strides);
  } else {
    value.set_contiguous_strides();
  }
  if (tensor.data == nullptr && !value.shape.empty()) return false;
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  value.data = reinterpret_cast<void*>(address);
  const DLDeviceType type = tensor.device.device_type;
  value.device = type == kDLCPU || type == kDLCUDAHost ? DLDevice{kDLCPU, 0} : tensor.device;
  storage = {false, (address & (row.itemsize - 1)) == 0, false};
  return !bridge.resizes_storage || lies_in_storage(array, value);
}

bool read_raw(PyObject* array, Value& value, Storage& storage) {
  const Ref bits(PyObject_GetAttrString(array, "bits"));
  const Ref dtype(bits ? PyObject_GetAttrString(array, "dtype") : nullptr);
  const int row = dtype_of_object(dtype.get());
  return row >= 0 && read_numpy(bits.get(), row, value, storage);
}

// One block holds this and the data, so the deleter is free() and needs no GIL.
struct Exported {
  DLManagedTensorVersioned managed;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank];
};

PyObject* export_block(const ArrayBridge& bridge, Value& value, int stored_type, int64_t bytes) {
  auto* block = static_cast<Exported*>(allocate_block(sizeof(Exported), bytes, value.data));
  if (block == nullptr) return PyErr_NoMemory();
  for (int i = 0; i < value.shape.rank; ++i) {
    block->shape[i] = value.stored_size(i);
    block->strides[i] = value.strides[i];
  }
  block->managed = {{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
                    nullptr,
                    [](DLManagedTensorVersioned* self) { std::free(self); },
                    0,
                    {value.data, value.device, value.shape.rank, dtype_row(stored_type).dlpack,
                     block->shape, block->strides, 0}};
  void* array = nullptr;
  if (bridge.exchange->managed_tensor_to_py_object_no_sync(&block->managed, &array) != 0) {
    return nullptr;
  }
  return static_cast<PyObject*>(array);
}

PyObject* allocate_in_framework(const ArrayBridge& bridge, Value& value, int stored_type,
                                int64_t bytes) {
  const Ref shape(PyTuple_New(value.shape.rank));
  if (!shape) return nullptr;
  for (int i = 0; i < value.shape.rank; ++i) {
    PyObject* size = PyLong_FromLongLong(value.stored_size(i));
    if (size == nullptr) return nullptr;
    PyTuple_SetItem(shape.get(), i, size);
  }
  Ref array(PyObject_CallFunction(bridge.allocate, "OOii", shape.get(),
                                  dtype_row(stored_type).object, value.device.device_type,
                                  value.device.device_id));
  if (!array) return nullptr;
  Value made;
  if (!read_array(bridge, array.get(), made) ||
      made.device.device_type != value.device.device_type) {
    return PyErr_Format(PyExc_RuntimeError, "the framework did not allocate a usable output");
  }
  value.data = made.data;
  if (value.device.device_type == kDLCPU) prefer_huge_pages(value.data, bytes);
  return array.release();
}

}  // namespace

PyObject* make_bridge(PyObject*, PyObject* args) {
  ArrayBridge bridge{};
  PyObject* exchange;
  int raw, adopts_memory;
  unsigned long long held_types;
  if (!PyArg_ParseTuple(args, "O!OpKOOp", &PyType_Type, &bridge.array_type, &exchange, &raw,
                        &held_types, &bridge.copy, &bridge.allocate, &adopts_memory)) {
    return nullptr;
  }
  if (exchange != Py_None) {
    auto* header = static_cast<DLPackExchangeAPIHeader*>(
        PyCapsule_GetPointer(exchange, "dlpack_exchange_api"));
    if (header == nullptr) return nullptr;
    while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
      header = header->prev_api;
    }
    bridge.exchange = reinterpret_cast<DLPackExchangeAPI*>(header);
    if (header == nullptr || bridge.exchange->dltensor_from_py_object_no_sync == nullptr) {
      return PyErr_Format(PyExc_ImportError, "the framework has no DLPack 1 exchange API");
    }
  }
  bridge.raw = raw;
  bridge.held_types = held_types;
  bridge.adopts_memory = adopts_memory;
  bridge.resizes_storage =
      PyObject_HasAttrString(reinterpret_cast<PyObject*>(bridge.array_type), "untyped_storage");
  Py_INCREF(
      args);  // Holds what the bridge points at. Bridges last as long as their adapters: forever.
  return guarded([&] { return PyCapsule_New(new ArrayBridge(bridge), kBridgeCapsule, nullptr); });
}

bool read_array(const ArrayBridge& bridge, PyObject* array, Value& value) {
  Storage& storage = value.storage;
  bool read;
  if (bridge.exchange != nullptr) {
    read = PyObject_TypeCheck(array, bridge.array_type) &&
           read_exchanged(bridge, array, value, storage);
  } else {
    // NumPy's subclasses may mean more than their data: a masked array does.
    read = Py_IS_TYPE(array, bridge.array_type) &&
           (bridge.raw ? read_raw(array, value, storage) : read_numpy(array, -1, value, storage));
  }
  if (!read) PyErr_Clear();
  value.present = read;
  value.owner = array;
  return read;
}

PyObject* allocate_array(const ArrayBridge& bridge, Value& value) {
  const int64_t bytes = value.set_contiguous_strides();
  const DTypeRow& row = dtype_row(value.dtype);
  const bool held = bridge.held_types >> value.dtype & 1;
  const int stored_type = held || !row.byte_carried ? value.dtype : dtype_table.uint8;
  if (bridge.exchange == nullptr) {
    Ref array(allocate_numpy(value, bytes, bridge.raw));
    if (!array || !bridge.raw) return array.release();
    return PyObject_CallFunctionObjArgs(reinterpret_cast<PyObject*>(bridge.array_type), array.get(),
                                        row.object, nullptr);
  }
  // The adapter's allocator also names a type that the framework lacks.
  if (bridge.adopts_memory && value.device.device_type == kDLCPU && (held || row.byte_carried)) {
    return export_block(bridge, value, stored_type, bytes);
  }
  return allocate_in_framework(bridge, value, stored_type, bytes);
}

}  // namespace ferrule::call

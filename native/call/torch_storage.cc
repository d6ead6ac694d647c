#include "torch_storage.h"

#include <dlfcn.h>

#include "layout.h"
#include "python.h"

namespace ferrule::call {
namespace {

// A function of torch's stable C interface. It takes an at::Tensor, which is one pointer to the
// tensor's implementation, and returns 0 on success.
using Getter = int32_t (*)(void* const* tensor, int64_t* result);

Getter find_getter(const char* name) {
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return torch != nullptr ? reinterpret_cast<Getter>(dlsym(torch, name)) : nullptr;
}

bool ask_in_c(PyObject* tensor, int64_t& offset, int64_t& bytes) {
  static const Getter get_offset = find_getter("aoti_torch_get_storage_offset");
  static const Getter get_bytes = find_getter("aoti_torch_get_storage_size");
  static PyObject* const kPointer = PyUnicode_InternFromString("_cdata");
  if (get_offset == nullptr || get_bytes == nullptr) return false;
  const Ref address(PyObject_GetAttr(tensor, kPointer));
  void* const pointer = address ? PyLong_AsVoidPtr(address.get()) : nullptr;
  if (pointer != nullptr)
    return get_offset(&pointer, &offset) == 0 && get_bytes(&pointer, &bytes) == 0;
  PyErr_Clear();
  return false;
}

// By public names alone, which adds a quarter to the time of a small call.
bool ask_in_python(PyObject* tensor, int64_t& offset, int64_t& bytes) {
  const Ref storage(PyObject_CallMethod(tensor, "untyped_storage", nullptr));
  const Ref items(storage ? PyObject_CallMethod(tensor, "storage_offset", nullptr) : nullptr);
  return items && (offset = PyLong_AsLongLong(items.get())) >= 0 &&
         (bytes = PyObject_Size(storage.get())) >= 0;
}

}  // namespace

bool lies_in_storage(PyObject* tensor, const Value& value) {
  if (value.shape.empty()) return true;
  int64_t offset, bytes;
  if (!ask_in_c(tensor, offset, bytes) && !ask_in_python(tensor, offset, bytes)) return false;
  const uintptr_t bytes_before = offset * dtype_row(value.dtype).itemsize;
  const auto [begin, end] = extent(value);
  // The storage of a lazy zero tensor has a size, but a null address.
  return begin != bytes_before && static_cast<int64_t>(bytes_before + (end - begin)) <= bytes;
}

}  // namespace ferrule::call

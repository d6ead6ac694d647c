// ferrule._native. Only ferrule/core and ferrule/frameworks use it.
#include "bridge.h"
#include "dlpack_capsules.h"
#include "invoke.h"
#include "numpy_arrays.h"
#include "plan.h"
#include "python.h"
#include "xla.h"

namespace ferrule::call {

DTypeTable dtype_table;

namespace {

bool read_dtype(PyObject* description, DTypeRow& row) {
  const char* name;
  int byte_carried;
  if (!PyArg_ParseTuple(description, "Osbbipi", &row.object, &name, &row.dlpack.code,
                        &row.dlpack.bits, &row.lanes, &byte_carried, &row.xla)) {
    return false;
  }
  row.name = name;
  row.dlpack.lanes = static_cast<uint16_t>(row.lanes);
  row.itemsize = (row.dlpack.bits + 7) / 8;
  row.byte_carried = byte_carried;
  return true;
}

// configure(dtype_rows, codes_of_kinds, find_dtype, describe_exception)
PyObject* configure(PyObject*, PyObject* args) {
  PyObject *rows, *codes;
  if (!PyArg_ParseTuple(args, "O!O!OO", &PyList_Type, &rows, &PyList_Type, &codes,
                        &dtype_table.find, &error_table.describe)) {
    return nullptr;
  }
  if (PyList_Size(rows) > kMaxDTypes) return PyErr_Format(PyExc_ValueError, "too many dtypes");
  Py_INCREF(args);  // The tables point into it for good.
  dtype_table.count = static_cast<int>(PyList_Size(rows));
  for (int i = 0; i < dtype_table.count; ++i) {
    if (!read_dtype(PyList_GetItem(rows, i), dtype_table.rows[i])) return nullptr;
  }
  dtype_table.uint8 = dtype_of_dlpack({kDLUInt, 8, 1});
  return guarded([&]() -> PyObject* {
    for (Py_ssize_t i = 0; i < PyList_Size(codes); ++i) {
      const char* kind;
      int code;
      if (!PyArg_ParseTuple(PyList_GetItem(codes, i), "si", &kind, &code)) return nullptr;
      error_table.code_of_kind[kind] = code;
    }
    Py_RETURN_NONE;
  });
}

// Takes one reference to `function`.
PyObject* function_capsule(TVMFFIObjectHandle function) {
  PyObject* capsule = PyCapsule_New(function, kFunctionCapsule, [](PyObject* self) {
    TVMFFIObjectDecRef(PyCapsule_GetPointer(self, kFunctionCapsule));
  });
  if (capsule == nullptr) TVMFFIObjectDecRef(function);
  return capsule;
}

PyObject* function_from_symbol(PyObject*, PyObject* address) {
  const auto symbol = reinterpret_cast<TVMFFISafeCallType>(PyLong_AsVoidPtr(address));
  TVMFFIObjectHandle function = nullptr;
  if (symbol == nullptr) return PyErr_Format(PyExc_ValueError, "the symbol has no address");
  if (TVMFFIFunctionCreate(nullptr, symbol, nullptr, &function) != 0) return PyErr_NoMemory();
  return function_capsule(function);
}

PyObject* function_from_handle(PyObject*, PyObject* address) {
  TVMFFIObjectHandle function = PyLong_AsVoidPtr(address);
  if (function == nullptr || TVMFFIObjectGetTypeIndex(function) != kTVMFFIFunction) {
    return PyErr_Format(PyExc_ValueError, "the handle is not a TVM FFI function");
  }
  TVMFFIObjectIncRef(function);
  return function_capsule(function);
}

PyObject* xla_handlers(PyObject*, PyObject*) {
  return Py_BuildValue(
      "{sNsN}", "cpu", PyCapsule_New(reinterpret_cast<void*>(xla_cpu_handler), nullptr, nullptr),
      "CUDA", PyCapsule_New(reinterpret_cast<void*>(xla_cuda_handler), nullptr, nullptr));
}

PyObject* close(PyObject*, PyObject*) {
  Gil::close();
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS, "Takes the dtype and error tables."},
    {"make_bridge", make_bridge, METH_VARARGS, "Describes a framework to the eager call."},
    {"function_from_symbol", function_from_symbol, METH_O, "Wraps a TVM FFI safe-call symbol."},
    {"function_from_handle", function_from_handle, METH_O, "Shares a TVM FFI function object."},
    {"xla_handlers", xla_handlers, METH_NOARGS, "The XLA FFI handlers, by platform."},
    {"dlpack_take", dlpack_take, METH_O, "Consumes a DLPack capsule."},
    {"dlpack_lend", dlpack_lend, METH_VARARGS, "Makes a DLPack capsule."},
    {"dlpack_close", dlpack_close, METH_NOARGS, "Stops releasing lent memory."},
    {"close", close, METH_NOARGS, "Keeps native threads out of Python from now on."},
    {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "ferrule._native",
                          "The checked call.",
                          -1,
                          methods,
                          nullptr,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace
}  // namespace ferrule::call

PyMODINIT_FUNC PyInit__native() {
  using namespace ferrule::call;
  if (!import_numpy()) return nullptr;
  Ref module(PyModule_Create(&definition));
  const Ref plan_type(module ? make_plan_type() : nullptr);
  if (!plan_type || PyModule_AddObjectRef(module.get(), "Plan", plan_type.get()) != 0)
    return nullptr;
  return module.release();
}

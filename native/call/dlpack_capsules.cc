#include "dlpack_capsules.h"

#include <dlpack/dlpack.h>

#include <atomic>
#include <thread>
#include <utility>
#include <vector>

#include "python.h"

namespace ferrule::call {
namespace {

constexpr char kPlain[] = "dltensor";
constexpr char kVersioned[] = "dltensor_versioned";
constexpr int kMaxAxes = 64;  // NumPy's limit.

// Memory that a consumer holds.
struct Loan {
  DLManagedTensor managed;
  std::vector<int64_t> shape, strides;
  PyObject* owner;
  bool always_defer;
  Loan* next;
};

// Loans that were given back, and whose owners wait for a thread with the GIL. There is no lock,
// so that neither a fork nor a consumer's own locks can block a deleter.
std::atomic<Loan*> returned{nullptr};
std::atomic<bool> closed{false};
std::atomic<int> scheduling{0};

// Needs the GIL. An owner may hold a loan itself, and that one the next: a loop takes the place
// of the recursion, which a long chain would take past the end of the stack.
int release_returned(void* = nullptr) {
  thread_local bool releasing = false;
  if (std::exchange(releasing, true)) return 0;
  while (Loan* loan = returned.exchange(nullptr)) {
    while (loan != nullptr) {
      Py_DECREF(loan->owner);
      delete std::exchange(loan, loan->next);
    }
  }
  releasing = false;
  return 0;
}

// A framework's worker never waits for the GIL here, as its holder may be waiting for the worker.
void give_back(DLManagedTensor* managed) {
  auto* loan = static_cast<Loan*>(managed->manager_ctx);
  const bool defer = loan->always_defer;
  Loan* head = returned.load();
  do {
    loan->next = head;
  } while (!returned.compare_exchange_weak(head, loan));
  ++scheduling;
  const bool open = !closed;
  const bool now = open && !defer && PyGILState_GetThisThreadState() != nullptr;
  // If Python's queue is full, the next loan releases this one.
  if (open && !now && head == nullptr) Py_AddPendingCall(release_returned, nullptr);
  --scheduling;
  if (!now) return;
  if (const Gil gil; gil) release_returned();
}

bool read_numbers(PyObject* tuple, std::vector<int64_t>& numbers) {
  numbers.reserve(PyTuple_Size(tuple) + 1);  // Consumers want an address even at rank 0.
  for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); ++i) {
    numbers.push_back(PyLong_AsLongLong(PyTuple_GetItem(tuple, i)));
  }
  return !PyErr_Occurred();
}

PyObject* tuple_of(const int64_t* numbers, int count) {
  Ref tuple(PyTuple_New(count));
  for (int i = 0; tuple && i < count; ++i) {
    PyObject* number = PyLong_FromLongLong(numbers[i]);
    if (number == nullptr) return nullptr;
    PyTuple_SetItem(tuple.get(), i, number);
  }
  return tuple.release();
}

template <typename Managed>
PyObject* take(PyObject* capsule, Managed* managed, uint64_t flags, const char* used_name) {
  const DLTensor& tensor = managed->dl_tensor;
  if (tensor.ndim < 0 || tensor.ndim > kMaxAxes || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    return PyErr_Format(PyExc_BufferError, "its shape of %d axes cannot be read", tensor.ndim);
  }
  const Ref owner(PyCapsule_New(managed, nullptr, [](PyObject* self) {
    auto* held = static_cast<Managed*>(PyCapsule_GetPointer(self, nullptr));
    // A deleter may run Python code, which must not see an exception that is on its way.
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (held->deleter != nullptr) held->deleter(held);
    PyErr_Restore(type, value, traceback);
  }));
  if (!owner) return nullptr;
  PyCapsule_SetName(capsule, used_name);
  const unsigned long long address =
      tensor.data == nullptr ? 0 : reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  return Py_BuildValue(
      "OK(iii)NN(ii)K", owner.get(), address, tensor.dtype.code, tensor.dtype.bits,
      tensor.dtype.lanes, tuple_of(tensor.shape, tensor.ndim),
      tensor.strides == nullptr ? Py_NewRef(Py_None) : tuple_of(tensor.strides, tensor.ndim),
      static_cast<int>(tensor.device.device_type), tensor.device.device_id,
      static_cast<unsigned long long>(flags));
}

}  // namespace

PyObject* dlpack_take(PyObject*, PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kPlain)) {
    auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, kPlain));
    return take(capsule, managed, 0, "used_dltensor");
  }
  if (!PyCapsule_IsValid(capsule, kVersioned)) {
    return PyErr_Format(PyExc_BufferError, "it is no DLPack capsule, or one that was used before");
  }
  auto* managed = static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule, kVersioned));
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    return PyErr_Format(PyExc_BufferError, "DLPack %u is not supported", managed->version.major);
  }
  return take(capsule, managed, managed->flags, "used_dltensor_versioned");
}

PyObject* dlpack_lend(PyObject*, PyObject* args) {
  release_returned();
  PyObject *owner, *shape, *strides;
  unsigned long long address;
  DLDataType dtype;
  int device_type, device_index, always_defer;
  if (!PyArg_ParseTuple(args, "OK(bbH)O!O!(ii)p", &owner, &address, &dtype.code, &dtype.bits,
                        &dtype.lanes, &PyTuple_Type, &shape, &PyTuple_Type, &strides, &device_type,
                        &device_index, &always_defer)) {
    return nullptr;
  }
  return guarded([&]() -> PyObject* {
    auto loan = std::make_unique<Loan>();
    if (!read_numbers(shape, loan->shape) || !read_numbers(strides, loan->strides)) return nullptr;
    loan->managed = {{reinterpret_cast<void*>(address),
                      {static_cast<DLDeviceType>(device_type), device_index},
                      static_cast<int32_t>(loan->shape.size()),
                      dtype,
                      loan->shape.data(),
                      loan->strides.data(),
                      0},
                     loan.get(),
                     give_back};
    PyObject* capsule = PyCapsule_New(&loan->managed, kPlain, [](PyObject* self) {
      if (!PyCapsule_IsValid(self, kPlain)) return;  // A consumer renamed it, and took it over.
      give_back(static_cast<DLManagedTensor*>(PyCapsule_GetPointer(self, kPlain)));
    });
    if (capsule == nullptr) return nullptr;
    loan->always_defer = always_defer;
    loan.release()->owner = Py_NewRef(owner);
    return capsule;
  });
}

PyObject* dlpack_close(PyObject*, PyObject*) {
  closed = true;
  // Bounded, because a fork may have copied the count of a thread that the child lacks.
  for (int tries = 0; scheduling > 0 && tries < 1000; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  Py_RETURN_NONE;
}

}  // namespace ferrule::call

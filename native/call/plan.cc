// The Python type that holds a plan, and the registry of plans by name.
#include "plan.h"

#include <pthread.h>

#include <mutex>
#include <string_view>
#include <unordered_map>

#include "eager.h"
#include "python.h"

namespace ferrule::call {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<std::string_view, Plan*> plans;
};
// Never destroyed: XLA's threads may outlive static objects.
Registry& registry = *new Registry;
[[maybe_unused]] const int fork_handler =
    pthread_atfork([] { registry.mutex.lock(); }, [] { registry.mutex.unlock(); },
                   [] { registry.mutex.unlock(); });

struct PlanObject {
  PyObject base;
  Plan* plan;
};

Plan& plan_of(PyObject* self) { return *reinterpret_cast<PlanObject*>(self)->plan; }

bool read_parameter(PyObject* description, Parameter& p) {
  const char* name;
  int kind, mut, strided, optional, scratch;
  PyObject* dims;
  if (!PyArg_ParseTuple(description, "siO(iiiii)(pppp)O!", &name, &kind, &p.fallback, &p.dtype,
                        &p.type_variable, &p.dim, &p.group, &p.group_at, &mut, &strided, &optional,
                        &scratch, &PyList_Type, &dims)) {
    return false;
  }
  p.name = name;
  p.key = PyUnicode_InternFromString(name);
  p.kind = static_cast<Kind>(kind);
  p.mut = mut;
  p.strided = strided;
  p.optional = optional;
  p.scratch = scratch;
  for (Py_ssize_t i = 0; i < PyList_Size(dims); ++i) {
    PyObject* steps = PyList_GetItem(dims, i);
    Expression& dim = p.dims.emplace_back();
    for (Py_ssize_t j = 0; j < PyList_Size(steps); ++j) {
      int op;
      long long operand;
      if (!PyArg_ParseTuple(PyList_GetItem(steps, j), "iL", &op, &operand)) return false;
      dim.emplace_back(static_cast<Op>(op), operand);
    }
  }
  return !PyErr_Occurred();
}

// Plan(name, parameters, input_count, allowed_types, resolve, make_error)
PyObject* plan_new(PyTypeObject* type, PyObject* args, PyObject*) {
  return guarded([&]() -> PyObject* {
    auto plan = std::make_unique<Plan>();
    const char* name;
    PyObject *parameters, *allowed;
    if (!PyArg_ParseTuple(args, "sO!iO!OO", &name, &PyList_Type, &parameters, &plan->input_count,
                          &PyList_Type, &allowed, &plan->resolve, &plan->make_error)) {
      return nullptr;
    }
    plan->name = name;
    for (Py_ssize_t i = 0; i < PyList_Size(parameters); ++i) {
      if (!read_parameter(PyList_GetItem(parameters, i), plan->parameters.emplace_back())) {
        return nullptr;
      }
    }
    for (Py_ssize_t i = 0; i < PyList_Size(allowed); ++i) {
      plan->allowed_types.push_back(PyLong_AsUnsignedLongLong(PyList_GetItem(allowed, i)));
    }
    PyObject* self = PyErr_Occurred() ? nullptr : PyType_GenericAlloc(type, 0);
    if (self == nullptr) return nullptr;
    plan->description.reset(Py_NewRef(args));
    reinterpret_cast<PlanObject*>(self)->plan = plan.release();
    return self;
  });
}

void plan_dealloc(PyObject* self) {
  const Ref type(reinterpret_cast<PyObject*>(Py_TYPE(self)));
  delete &plan_of(self);
  PyObject_Free(self);
}

PyObject* plan_publish(PyObject* self, PyObject*) {
  return guarded([&]() -> PyObject* {
    Plan& plan = plan_of(Py_NewRef(self));
    const std::lock_guard lock(registry.mutex);
    registry.plans[plan.name] = &plan;
    Py_RETURN_NONE;
  });
}

// call(bridge, args, kwargs)
PyObject* plan_call(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(args[1]) || (args[2] != Py_None && !PyDict_Check(args[2]))) {
    return PyErr_Format(PyExc_TypeError, "call takes a bridge, a tuple, and a dict or None");
  }
  const auto* bridge = static_cast<ArrayBridge*>(PyCapsule_GetPointer(args[0], kBridgeCapsule));
  if (bridge == nullptr) return nullptr;
  return guarded([&] {
    return call_eagerly(plan_of(self), *bridge, args[1], args[2] == Py_None ? nullptr : args[2]);
  });
}

PyObject* plan_forget(PyObject* self, PyObject*) {
  Plan& plan = plan_of(self);
  ++plan.generation;
  std::vector<SharedImplementation> dropped;  // Outlives the lock, as freeing runs Python code.
  const std::lock_guard lock(registry.mutex);
  dropped.swap(plan.implementations);
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(plan_call)), METH_FASTCALL,
     "Checks and runs a call. NotImplemented if the arguments do not fit as they are."},
    {"publish", plan_publish, METH_NOARGS, "Makes this the plan that XLA runs for its name."},
    {"forget", plan_forget, METH_NOARGS, "Drops the implementations that were chosen."},
    {}};

}  // namespace

Implementation::~Implementation() {
  if (const Gil gil; gil) Py_DECREF(owner);
}

std::mutex& plans_mutex() { return registry.mutex; }

Plan* find_plan(const char* name, size_t length) {
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.plans.find({name, length});
  return found == registry.plans.end() ? nullptr : found->second;
}

PyObject* make_plan_type() {
  PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(plan_new)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(plan_dealloc)},
                         {Py_tp_methods, methods},
                         {}};
  PyType_Spec spec{"ferrule._native.Plan", sizeof(PlanObject), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE, slots};
  return PyType_FromSpec(&spec);
}

}  // namespace ferrule::call

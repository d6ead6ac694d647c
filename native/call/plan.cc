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

// Calls `read` for each item of a Python list.
template <typename Read>
bool read_each(PyObject* list, Read read) {
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    if (!read(PyList_GetItem(list, i))) return false;
  }
  return !PyErr_Occurred();
}

bool read_expression(PyObject* steps, Expression& expression) {
  return read_each(steps, [&](PyObject* step) {
    int op;
    long long operand;
    if (!PyArg_ParseTuple(step, "iL", &op, &operand)) return false;
    expression.steps.emplace_back(static_cast<Op>(op), operand);
    if (static_cast<Op>(op) == Op::kName) expression.names |= 1u << operand;
    return true;
  });
}

bool read_parameter(PyObject* description, Parameter& p) {
  const char* name;
  int kind, mut, strided, optional, scratch;
  PyObject *fixes, *dims;
  if (!PyArg_ParseTuple(description, "siO(iiiiiii)(pppp)OO", &name, &kind, &p.fallback, &p.dtype,
                        &p.type_variable, &p.group, &p.group_at, &p.list, &p.condition, &p.length,
                        &mut, &strided, &optional, &scratch, &fixes, &dims)) {
    return false;
  }
  p.name = name;
  p.key = PyUnicode_InternFromString(name);
  p.kind = static_cast<Kind>(kind);
  p.mut = mut;
  p.strided = strided;
  p.optional = optional;
  p.scratch = scratch;
  const auto read_slot = [&](PyObject* slot) {
    p.fixes.push_back(static_cast<int>(PyLong_AsLong(slot)));
    return true;
  };
  return read_each(fixes, read_slot) && read_each(dims, [&](PyObject* steps) {
           const bool read = read_expression(steps, p.dims.emplace_back());
           p.names |= p.dims.back().names;
           return read;
         });
}

bool read_solution(PyObject* description, Solution& solution) {
  PyObject* steps;
  return PyArg_ParseTuple(description, "iiiO", &solution.parameter, &solution.dim, &solution.slot,
                          &steps) &&
         read_expression(steps, solution.value);
}

// Plan(name, parameters, input_count, allowed_types, rules, resolve, make_error)
PyObject* plan_new(PyTypeObject* type, PyObject* args, PyObject*) {
  return guarded([&]() -> PyObject* {
    auto plan = std::make_unique<Plan>();
    const char* name;
    PyObject *parameters, *allowed, *solutions, *constraints;
    const auto parameter = [&](PyObject* item) {
      return read_parameter(item, plan->parameters.emplace_back());
    };
    const auto solution = [&](PyObject* item) {
      return read_solution(item, plan->solutions.emplace_back());
    };
    const auto constraint = [&](PyObject* item) {
      return read_expression(item, plan->constraints.emplace_back());
    };
    if (!PyArg_ParseTuple(args, "sOiO!(OOII)OO", &name, &parameters, &plan->input_count,
                          &PyList_Type, &allowed, &solutions, &constraints, &plan->item_dims,
                          &plan->item_groups, &plan->resolve, &plan->make_error) ||
        !read_each(parameters, parameter) || !read_each(solutions, solution) ||
        !read_each(constraints, constraint)) {
      return nullptr;
    }
    plan->name = name;
    for (int i = 0; i < plan->count(); ++i) {
      plan->list_count += plan->parameters[i].list >= 0;
      plan->has_optional_output |= i >= plan->input_count && plan->parameters[i].optional;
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

#include "invoke.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string_view>

#include "numpy_arrays.h"
#include "python.h"

namespace ferrule::call {
namespace {

constexpr int kMaxArguments = 2 * kMaxNames;

// A TVM FFI Tensor object, which functions written for views and for owned tensors both accept.
struct TensorObject {
  TVMFFIObject header;
  DLTensor tensor;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank];
  PyObject* owner;  // Set only if the function kept a reference past the call.
  PyObject* borrowed_owner;
  TensorObject* older;
};

// The low half counts strong references; the high half counts weak ones, plus one for the strong.
constexpr uint64_t kSoleReference = (uint64_t{1} << 32) | 1;

void delete_tensor(void* self, int flags) {
  auto* object = static_cast<TensorObject*>(self);
  if ((flags & kTVMFFIObjectDeleterFlagBitMaskStrong) && object->owner != nullptr) {
    if (const Gil gil; gil) Py_DECREF(object->owner);
  }
  if (flags & kTVMFFIObjectDeleterFlagBitMaskWeak) delete object;
}

class Tensors {
 public:
  Tensors() = default;
  Tensors(const Tensors&) = delete;
  Tensors& operator=(const Tensors&) = delete;

  TVMFFIAny add(const Value& value) {
    auto* object = new TensorObject;
    object->older = std::exchange(newest_, object);
    object->borrowed_owner = value.owner;
    object->header = {kSoleReference, kTVMFFITensor, 0, {delete_tensor}};
    object->tensor = {value.data,
                      value.device,
                      value.shape.rank,
                      dtype_row(value.dtype).dlpack,
                      object->shape,
                      object->strides,
                      0};
    object->owner = nullptr;
    for (int i = 0; i < value.shape.rank; ++i) {
      object->shape[i] = value.stored_size(i);
      object->strides[i] = value.strides[i];
    }
    TVMFFIAny any{};
    any.type_index = kTVMFFITensor;
    any.v_obj = &object->header;
    return any;
  }

  // TVM FFI's own Array or Shape of `items`, which `maker` builds.
  TVMFFIAny add(TVMFFIObjectHandle maker, std::vector<TVMFFIAny> items) {
    TVMFFIAny& made = containers_.emplace_back();
    if (TVMFFIFunctionCall(maker, items.data(), static_cast<int32_t>(items.size()), &made) != 0) {
      throw std::bad_alloc();
    }
    return made;
  }

  // Runs with the GIL wherever there are owners.
  ~Tensors() {
    for (const TVMFFIAny& container : containers_) TVMFFIObjectDecRef(container.v_obj);
    while (newest_ != nullptr) {
      TensorObject* object = std::exchange(newest_, newest_->older);
      if (__atomic_load_n(&object->header.combined_ref_count, __ATOMIC_ACQUIRE) == kSoleReference) {
        delete object;
      } else {
        if (object->borrowed_owner != nullptr) park_if_python_exited();
        object->owner = Py_XNewRef(object->borrowed_owner);
        TVMFFIObjectDecRef(object);
      }
    }
  }

 private:
  TensorObject* newest_ = nullptr;
  std::vector<TVMFFIAny> containers_;
};

TVMFFIAny integer(int64_t value) {
  TVMFFIAny any{};
  any.type_index = kTVMFFIInt;
  any.v_int64 = value;
  return any;
}

TVMFFIObjectHandle global_function(std::string_view name) {
  const TVMFFIByteArray bytes{name.data(), name.size()};
  TVMFFIObjectHandle function = nullptr;
  TVMFFIFunctionGetGlobal(&bytes, &function);
  return function;
}

TVMFFIAny native_argument(const Plan& plan, const Frame& frame, int index, Tensors& tensors) {
  if (index >= plan.count()) return integer(frame.sizes[index - plan.count()]);
  const Parameter& parameter = plan.parameters[index];
  const Value& value = frame.values[index];
  if (!value.present) return {};
  if (parameter.list < 0 && parameter.kind != Kind::kTuple) {
    return parameter.kind == Kind::kArray ? tensors.add(value) : value.scalar;
  }
  static const TVMFFIObjectHandle kMakeArray = global_function("ffi.Array");
  static const TVMFFIObjectHandle kMakeShape = global_function("ffi.Shape");
  std::vector<TVMFFIAny> items;
  for (int64_t i = 0; i < (parameter.list < 0 ? value.count : frame.length); ++i) {
    items.push_back(parameter.list < 0 ? integer(frame.integers[value.first + i])
                                       : tensors.add(frame.item(parameter, i)));
  }
  return tensors.add(parameter.list < 0 ? kMakeShape : kMakeArray, std::move(items));
}

// Selects the device around a launch and checks for errors after it. Null until CUDA is prepared.
TVMFFIObjectHandle cuda_launcher() {
  static std::atomic<TVMFFIObjectHandle> cached{nullptr};
  TVMFFIObjectHandle launcher = cached.load();
  if (launcher == nullptr) cached.store(launcher = global_function("ferrule.cuda.launch"));
  return launcher;
}

bool enter(TVMFFIObjectHandle function, TVMFFIAny* args, int count, Failure& failure) {
  TVMFFIAny result{};
  if (TVMFFIFunctionCall(function, args, count, &result) == 0) {
    if (result.type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(result.v_obj);
    return true;
  }
  TVMFFIObjectHandle error = nullptr;
  TVMFFIErrorMoveFromRaised(&error);
  if (error == nullptr) {
    failure = {"RuntimeError", "the function failed without raising an error", ""};
    return false;
  }
  const TVMFFIErrorCell& cell = *TVMFFIErrorGetCellPtr(error);
  failure = {{cell.kind.data, cell.kind.size},
             {cell.message.data, cell.message.size},
             {cell.backtrace.data, cell.backtrace.size}};
  TVMFFIObjectDecRef(error);
  return false;
}

// `args` has two free places before it, for the launcher's own arguments.
bool enter_on_device(TVMFFIObjectHandle function, const Frame& frame, TVMFFIAny* args, int count,
                     Failure& failure) {
  const auto [type, index] = frame.device;
  if (TVMFFIObjectHandle launcher = type == kDLCUDA ? cuda_launcher() : nullptr) {
    args -= 2;
    count += 2;
    args[0] = integer(index);
    args[1] = {};
    args[1].type_index = kTVMFFIFunction;
    args[1].v_ptr = function;
    function = launcher;
  }
  TVMFFIStreamHandle previous = nullptr;
  TVMFFIEnvSetStream(type, index, frame.stream, &previous);
  const bool done = enter(function, args, count, failure);
  TVMFFIEnvSetStream(type, index, previous, nullptr);
  return done;
}

PyObject* python_view(const Value& value, bool writable) {
  // In a tuple, which NumPy cannot see through: the view can never be made writable.
  PyObject* base = PyTuple_Pack(1, value.owner != nullptr ? value.owner : Py_None);
  return view_as_numpy(value, writable, base);
}

template <typename Make>
PyObject* python_tuple(int64_t count, Make make) {
  Ref tuple(PyTuple_New(count));
  for (int64_t i = 0; tuple && i < count; ++i) {
    PyObject* item = make(i);
    if (item == nullptr) return nullptr;
    PyTuple_SetItem(tuple.get(), i, item);
  }
  return tuple.release();
}

PyObject* python_argument(const Plan& plan, const Frame& frame, int index) {
  if (index >= plan.count()) return PyLong_FromLongLong(frame.sizes[index - plan.count()]);
  const Parameter& parameter = plan.parameters[index];
  const Value& value = frame.values[index];
  if (!value.present) return Py_NewRef(Py_None);
  switch (parameter.kind) {
    case Kind::kTuple:
      return python_tuple(value.count, [&](int64_t i) {
        return PyLong_FromLongLong(frame.integers[value.first + i]);
      });
    case Kind::kInt:
      return PyLong_FromLongLong(value.scalar.v_int64);
    case Kind::kFloat:
      return PyFloat_FromDouble(value.scalar.v_float64);
    case Kind::kBool:
      return PyBool_FromLong(value.scalar.v_int64);
    case Kind::kStr:
      return PyUnicode_FromString(value.scalar.v_c_str);
    case Kind::kDType:
      return Py_XNewRef(numpy_dtype(value.dtype));
    case Kind::kArray:
      break;
  }
  const bool writable = parameter.mut || index >= plan.input_count;
  if (parameter.list < 0) return python_view(value, writable);
  const Ref views(python_tuple(
      frame.length, [&](int64_t i) { return python_view(frame.item(parameter, i), writable); }));
  return views ? PySequence_List(views.get()) : nullptr;
}

}  // namespace

SharedImplementation find_implementation(const Plan& plan, const Frame& frame) noexcept {
  for (const SharedImplementation& known : plan.implementations) {
    if (known->device.device_type == frame.device.device_type &&
        known->device.device_id == frame.device.device_id &&
        std::memcmp(known->types, frame.types, kMaxNames) == 0) {
      return known;
    }
  }
  return nullptr;
}

SharedImplementation resolve_implementation(Plan& plan, const Frame& frame) {
  const auto variables = static_cast<Py_ssize_t>(plan.allowed_types.size());
  const Ref types(PyTuple_New(variables));
  if (!types) return nullptr;
  for (Py_ssize_t i = 0; i < variables; ++i) {
    const int row = frame.types[i];
    PyTuple_SetItem(types.get(), i, Py_NewRef(row < 0 ? Py_None : dtype_row(row).object));
  }
  const uint64_t generation = plan.generation;
  const Ref answer(PyObject_CallFunction(plan.resolve, "iiO", frame.device.device_type,
                                         frame.device.device_id, types.get()));
  PyObject *entry, *order, *source, *on_result;
  if (!answer ||
      !PyArg_ParseTuple(answer.get(), "OO!OO", &entry, &PyList_Type, &order, &source, &on_result)) {
    return nullptr;
  }
  const auto made = std::make_shared<Implementation>();
  made->owner = Py_NewRef(answer.get());
  made->callable = entry;
  made->on_result = on_result;
  made->device = frame.device;
  std::copy_n(frame.types, kMaxNames, made->types);
  if (PyCapsule_IsValid(entry, kFunctionCapsule)) {
    made->function = PyCapsule_GetPointer(entry, kFunctionCapsule);
  }
  for (Py_ssize_t i = 0; i < std::min<Py_ssize_t>(PyList_Size(order), kMaxArguments); ++i) {
    made->order.push_back(static_cast<int>(PyLong_AsLong(PyList_GetItem(order, i))));
  }
  // If another thread changed the implementations meanwhile, this choice serves this call alone.
  if (generation == plan.generation) {
    const std::lock_guard lock(plans_mutex());
    plan.implementations.push_back(made);
  }
  return made;
}

bool invoke_native(const Plan& plan, const Implementation& implementation, const Frame& frame,
                   bool has_gil, Failure& failure) {
  Tensors tensors;
  TVMFFIAny places[2 + kMaxArguments];
  TVMFFIAny* args = places + 2;
  int count = 0;
  for (const int index : implementation.order) {
    args[count++] = native_argument(plan, frame, index, tensors);
  }
  // Not a destructor: at exit, retaking the GIL ends a daemon thread by unwinding it.
  PyThreadState* state = has_gil ? PyEval_SaveThread() : nullptr;
  bool done = false;
  try {
    done = frame.device.device_type == kDLCPU
               ? enter(implementation.function, args, count, failure)
               : enter_on_device(implementation.function, frame, args, count, failure);
  } catch (const std::bad_alloc&) {
    failure.kind = "MemoryError";
  }
  if (has_gil) PyEval_RestoreThread(state);
  return done;
}

bool invoke_python(const Plan& plan, const Implementation& implementation, const Frame& frame) {
  const std::vector<int>& order = implementation.order;
  const Ref args(python_tuple(order.size(),
                              [&](int64_t i) { return python_argument(plan, frame, order[i]); }));
  const Ref result(args ? PyObject_Call(implementation.callable, args.get(), nullptr) : nullptr);
  if (!result || result.get() == Py_None || implementation.on_result == nullptr) return !!result;
  const Ref is_settled(
      PyObject_CallFunctionObjArgs(implementation.on_result, args.get(), result.get(), nullptr));
  if (is_settled.get() == Py_True) implementation.on_result = nullptr;
  return !!is_settled;
}

}  // namespace ferrule::call

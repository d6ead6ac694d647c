#include "eager.h"

#include <cstring>
#include <string>

#include "invoke.h"
#include "layout.h"
#include "python.h"

namespace ferrule::call {
namespace {

// Takes only exact Python types. Dispatcher.arrange converts or explains the others.
bool read_scalar(Kind kind, PyObject* object, Value& value) {
  TVMFFIAny& scalar = value.scalar = {};
  if (kind == Kind::kInt && PyLong_CheckExact(object)) {
    int overflow;
    scalar.type_index = kTVMFFIInt;
    scalar.v_int64 = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0;
  }
  if (kind == Kind::kFloat && PyFloat_CheckExact(object)) {
    scalar.type_index = kTVMFFIFloat;
    scalar.v_float64 = PyFloat_AsDouble(object);
    return true;
  }
  if (kind == Kind::kBool && PyBool_Check(object)) {
    scalar.type_index = kTVMFFIBool;
    scalar.v_int64 = object == Py_True;
    return true;
  }
  if (kind == Kind::kStr && PyUnicode_CheckExact(object)) {
    Py_ssize_t length;
    scalar.type_index = kTVMFFIRawStr;
    scalar.v_c_str = PyUnicode_AsUTF8AndSize(object, &length);
    if (scalar.v_c_str == nullptr) PyErr_Clear();
    return scalar.v_c_str != nullptr && std::strlen(scalar.v_c_str) == static_cast<size_t>(length);
  }
  const int row = kind == Kind::kDType ? dtype_of_object(object) : -1;
  if (row >= 0) value.set_dtype_scalar(row);
  return row >= 0;
}

// A copy, because another thread may change a list while the kernel runs. Null for other objects.
Ref items_of(PyObject* object) {
  const bool has_items = PyList_CheckExact(object) || PyTuple_CheckExact(object);
  Ref items(has_items ? PySequence_Tuple(object) : nullptr);
  if (!items) PyErr_Clear();
  return items;
}

class EagerCall {
 public:
  EagerCall(Plan& plan, const ArrayBridge& bridge) : plan_(plan), bridge_(bridge) {}
  EagerCall(const EagerCall&) = delete;
  EagerCall& operator=(const EagerCall&) = delete;
  ~EagerCall() {
    park_if_python_exited();
    for (int i = 0; i < made_count_; ++i) Py_DECREF(made_[i]);
  }

  PyObject* run(PyObject* args, PyObject* kwargs) {
    if (!read(args, kwargs) || !check(plan_, frame_) || !omits_what_is_declined()) {
      return Py_NewRef(Py_NotImplemented);
    }
    SharedImplementation implementation = find_implementation(plan_, frame_);
    if (implementation == nullptr) implementation = resolve_implementation(plan_, frame_);
    if (implementation == nullptr || !check_written() || !prepare_inputs() || !allocate()) {
      return nullptr;
    }
    if (implementation->function == nullptr) {
      return invoke_python(plan_, *implementation, frame_) ? results() : nullptr;
    }
    frame_.stream = nullptr;
    const auto [type, index] = frame_.device;
    if (type != kDLCPU && bridge_.exchange->current_work_stream(type, index, &frame_.stream) != 0) {
      return nullptr;
    }
    Failure failure;
    if (invoke_native(plan_, *implementation, frame_, true, failure)) return results();
    raise(failure);
    return nullptr;
  }

 private:
  bool read(PyObject* args, PyObject* kwargs) {
    static PyObject* const kOut = PyUnicode_InternFromString("out");
    const Py_ssize_t positional = PyTuple_Size(args);
    Py_ssize_t unused = kwargs == nullptr ? 0 : PyDict_Size(kwargs);
    const auto keyword = [&](PyObject* key) {
      PyObject* found = unused > 0 ? PyDict_GetItem(kwargs, key) : nullptr;
      unused -= found != nullptr;
      return found;
    };
    if (positional > plan_.input_count) return false;
    for (int i = 0; i < plan_.input_count; ++i) {
      const Parameter& parameter = plan_.parameters[i];
      Value& value = frame_.values[i];
      PyObject* object = i < positional ? PyTuple_GetItem(args, i) : keyword(parameter.key);
      if (object == nullptr) object = parameter.fallback;
      value.present = false;
      if (object == Py_None && parameter.optional) continue;
      if (!read_value(parameter, object, value)) return false;
      if (parameter.mut) written_ |= 1u << i;
    }
    return read_outputs(keyword(kOut)) && unused == 0;
  }

  bool read_value(const Parameter& parameter, PyObject* object, Value& value) {
    if (parameter.list >= 0) return value.present = read_list(parameter, object, value);
    if (parameter.kind == Kind::kArray) return read_array(bridge_, object, value);
    return value.present = parameter.kind == Kind::kTuple
                               ? read_tuple(parameter, object, value)
                               : read_scalar(parameter.kind, object, value);
  }

  bool read_list(const Parameter& parameter, PyObject* list, Value& value) {
    PyObject* items = made_for_lists_.emplace_back(items_of(list)).get();
    if (items == nullptr || !frame_.set_length(plan_, PyTuple_Size(items))) return false;
    value.owner = list;
    for (int64_t i = 0; i < frame_.length; ++i) {
      if (!read_array(bridge_, PyTuple_GetItem(items, i), frame_.item(parameter, i))) return false;
    }
    return true;
  }

  bool read_tuple(const Parameter& parameter, PyObject* tuple, Value& value) {
    const Ref items = items_of(tuple);
    if (!items) return false;
    value.first = static_cast<int>(frame_.integers.size());
    value.count = static_cast<int>(PyTuple_Size(items.get()));
    for (int i = 0; i < value.count; ++i) {
      if (!read_scalar(Kind::kInt, PyTuple_GetItem(items.get(), i), value)) return false;
      frame_.integers.push_back(value.scalar.v_int64);
    }
    return parameter.length < 0 || parameter.length == value.count;
  }

  bool read_outputs(PyObject* out) {
    const bool given = out != nullptr && out != Py_None;
    const bool several = given && PyTuple_Check(out);
    const Py_ssize_t available = several ? PyTuple_Size(out) : given;
    Py_ssize_t taken = 0;
    for (int i = plan_.input_count; i < plan_.count(); ++i) {
      frame_.values[i].present = false;
      if (!given || plan_.parameters[i].scratch) continue;
      if (taken == available) return false;
      PyObject* array = several ? PyTuple_GetItem(out, taken) : out;
      ++taken;
      if (array == Py_None) {
        declined_ |= 1u << i;
      } else {
        if (!read_value(plan_.parameters[i], array, frame_.values[i])) return false;
        written_ |= 1u << i;
      }
    }
    return taken == available;
  }

  bool omits_what_is_declined() const {
    for (int i = plan_.input_count; declined_ != 0 && i < plan_.count(); ++i) {
      if (declined_ >> i & 1 && !frame_.values[i].omitted) return false;
    }
    return true;
  }

  bool is_written(int index) const { return written_ >> index & 1; }

  template <typename Visit>
  bool each_written(Visit visit) {
    for (int i = 0; written_ != 0 && i < plan_.count(); ++i) {
      const auto with_parameter = [&](Value& value) { return visit(plan_.parameters[i], value); };
      if (is_written(i) && !frame_.each_array(plan_, i, with_parameter)) return false;
    }
    return true;
  }

  std::string name_of(const Value& value) const {
    for (int i = 0; i < plan_.count(); ++i) {
      const Parameter& parameter = plan_.parameters[i];
      if (&frame_.values[i] == &value) return parameter.name;
      for (int64_t item = 0; parameter.list >= 0 && item < frame_.length; ++item) {
        if (&frame_.item(parameter, item) != &value) continue;
        return parameter.name + "[" + std::to_string(item) + "]";
      }
    }
    return "";
  }

  // A written array, other than `value` itself, that may share its memory; or null.
  const Value* overlapping_writer(const Value& value) {
    if (plan_.list_count > 0) return writers_.overlapping(value);
    const Value* found = nullptr;
    each_written([&](const Parameter&, const Value& other) {
      if (&other != &value && may_overlap(other, value)) found = &other;
      return found == nullptr;
    });
    return found;
  }

  // A copy would lose what the kernel writes, so such an array must do as it is.
  bool check_written() {
    if (plan_.list_count > 0) {
      each_written([&](const Parameter&, const Value& value) { return writers_.add(value), true; });
      writers_.sort();
    }
    return each_written([&](const Parameter& parameter, Value& value) {
      std::string problem;
      if (value.storage.read_only) {
        problem = "writable, but it is read-only";
      } else if (value.storage.unpacked) {
        problem = "packed in uint8, but it has a byte for each element";
      } else if (!value.storage.addressable) {
        problem = "aligned and in native byte order, but it is not";
      } else if (!parameter.strided && !is_contiguous(value)) {
        problem = "contiguous, but it has other strides";
      } else if (may_overlap_itself(value)) {
        problem = "free of overlap, but its elements share memory";
      } else if (const Value* other = overlapping_writer(value)) {
        problem = "apart from " + name_of(*other) + ", but they may share memory";
      } else {
        if (!parameter.strided) value.set_contiguous_strides();
        return true;
      }
      raise({"ferrule.layout", name_of(value) + " is written, so it is expected to be " + problem,
             ""});
      return false;
    });
  }

  bool prepare_inputs() {
    for (int i = 0; i < plan_.input_count; ++i) {
      const auto prepare = [&](Value& value) { return prepare_input(plan_.parameters[i], value); };
      if (frame_.values[i].present && !is_written(i) && !frame_.each_array(plan_, i, prepare)) {
        return false;
      }
    }
    return true;
  }

  // Copies an input that the kernel cannot read as it lies, or would overwrite while it reads.
  bool prepare_input(const Parameter& parameter, Value& value) {
    const bool unpacked = value.storage.unpacked;
    if (value.storage.addressable && !unpacked && (parameter.strided || is_contiguous(value)) &&
        overlapping_writer(value) == nullptr) {
      if (!parameter.strided) value.set_contiguous_strides();
      return true;
    }
    if (!keep(PyObject_CallFunctionObjArgs(bridge_.copy, value.owner, nullptr), value))
      return false;
    Value copy;
    if (!read_array(bridge_, value.owner, copy) || (!unpacked && !is_contiguous(copy))) {
      raise({"ferrule.INTERNAL", "the copy of " + name_of(value) + " is not contiguous", ""});
      return false;
    }
    value.data = copy.data;
    const int64_t bytes = value.set_contiguous_strides();
    if (unpacked) {
      pack_in_place(static_cast<uint8_t*>(value.data), bytes, dtype_row(value.dtype).lanes);
    }
    return true;
  }

  bool allocate() {
    for (int i = plan_.input_count; i < plan_.count(); ++i) {
      Value& whole = frame_.values[i];
      if (whole.present || whole.omitted) continue;
      if (!frame_.each_array(plan_, i, [&](Value& value) { return allocate(value); })) return false;
      if (plan_.parameters[i].list >= 0 && !keep(new_list(plan_.parameters[i]), whole))
        return false;
      whole.present = true;
    }
    return true;
  }

  bool allocate(Value& value) {
    if (keep(allocate_array(bridge_, value), value)) return true;
    if (PyErr_ExceptionMatches(PyExc_MemoryError)) {
      PyErr_Clear();
      const std::string bytes = std::to_string(value.set_contiguous_strides());
      raise({"MemoryError", "cannot allocate " + bytes + " bytes for " + name_of(value), ""});
    }
    return false;
  }

  PyObject* new_list(const Parameter& parameter) const {
    PyObject* list = PyList_New(frame_.length);
    for (int64_t i = 0; list != nullptr && i < frame_.length; ++i) {
      PyList_SetItem(list, i, Py_NewRef(frame_.item(parameter, i).owner));
    }
    return list;
  }

  bool keep(PyObject* array, Value& value) {
    if (array == nullptr) return false;
    if (plan_.list_count > 0) {
      made_for_lists_.push_back(Ref(array));
    } else {
      made_[made_count_++] = array;
    }
    value.owner = array;
    return true;
  }

  PyObject* results() const {
    PyObject* arrays[kMaxNames];
    int count = 0;
    for (int i = 0; i < plan_.count(); ++i) {
      const Parameter& parameter = plan_.parameters[i];
      if (i < plan_.input_count ? parameter.mut : !parameter.scratch) {
        arrays[count++] = frame_.values[i].present ? frame_.values[i].owner : Py_None;
      }
    }
    if (count <= 1) return Py_NewRef(count == 1 ? arrays[0] : Py_None);
    PyObject* tuple = PyTuple_New(count);
    for (int i = 0; tuple != nullptr && i < count; ++i) {
      PyTuple_SetItem(tuple, i, Py_NewRef(arrays[i]));
    }
    return tuple;
  }

  void raise(const Failure& failure) const {
    const Ref message(PyBytes_FromStringAndSize(failure.message.data(), failure.message.size()));
    const Ref error(PyObject_CallFunction(plan_.make_error, "yOy", failure.kind.c_str(),
                                          message.get(), failure.backtrace.c_str()));
    if (error) PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error.get());
  }

  Plan& plan_;
  const ArrayBridge& bridge_;
  Frame frame_;
  uint32_t written_ = 0;   // The caller's arrays that the kernel writes, a bit each.
  uint32_t declined_ = 0;  // The outputs that are None in `out`.
  Extents writers_;
  // A call without lists has few, and is spared the allocation.
  PyObject* made_[kMaxNames];
  int made_count_ = 0;
  std::vector<Ref> made_for_lists_;
};

}  // namespace

PyObject* call_eagerly(Plan& plan, const ArrayBridge& bridge, PyObject* args, PyObject* kwargs) {
  return EagerCall(plan, bridge).run(args, kwargs);
}

}  // namespace ferrule::call

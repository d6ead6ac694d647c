#include "eager.h"

#include <cstring>
#include <string>

#include "invoke.h"
#include "layout.h"
#include "python.h"

namespace ferrule::call {
namespace {

// Takes only exact Python types. Operation.arrange converts or explains the others.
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
    if (!read(args, kwargs) || !check(plan_, frame_)) return Py_NewRef(Py_NotImplemented);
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
      if (parameter.kind != Kind::kArray) {
        if (!read_scalar(parameter.kind, object, value)) return false;
      } else if (object != Py_None || !parameter.optional) {
        if (!read_array(bridge_, object, value, storage_[i])) return false;
      }
      if (parameter.mut) written_ |= 1u << i;
    }
    return read_outputs(keyword(kOut)) && unused == 0;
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
      if (!read_array(bridge_, array, frame_.values[i], storage_[i])) return false;
      written_ |= 1u << i;
      ++taken;
    }
    return taken == available;
  }

  bool is_written(int index) const { return written_ >> index & 1; }

  // A written array, other than `index` itself, that may share its memory; or -1.
  int overlapping_writer(int index) const {
    for (int i = 0; written_ != 0 && i < plan_.count(); ++i) {
      if (i != index && is_written(i) && may_overlap(frame_.values[i], frame_.values[index])) {
        return i;
      }
    }
    return -1;
  }

  // A copy would lose what the kernel writes, so such an array must do as it is.
  bool check_written() {
    for (int i = 0; written_ != 0 && i < plan_.count(); ++i) {
      if (!is_written(i)) continue;
      const Parameter& parameter = plan_.parameters[i];
      Value& value = frame_.values[i];
      const Storage& storage = storage_[i];
      std::string problem;
      if (storage.read_only) {
        problem = "writable, but it is read-only";
      } else if (storage.unpacked) {
        problem = "packed in uint8, but it has a byte for each element";
      } else if (!storage.addressable) {
        problem = "aligned and in native byte order, but it is not";
      } else if (!parameter.strided && !is_contiguous(value)) {
        problem = "contiguous, but it has other strides";
      } else if (may_overlap_itself(value)) {
        problem = "free of overlap, but its elements share memory";
      } else if (const int other = overlapping_writer(i); other >= 0) {
        problem = "apart from " + plan_.parameters[other].name + ", but they may share memory";
      } else {
        if (!parameter.strided) value.set_contiguous_strides();
        continue;
      }
      raise({"ferrule.layout", parameter.name + " is written, so it is expected to be " + problem,
             ""});
      return false;
    }
    return true;
  }

  // Copies the inputs that the kernel cannot read as they lie, or would overwrite while it reads.
  bool prepare_inputs() {
    for (int i = 0; i < plan_.input_count; ++i) {
      const Parameter& parameter = plan_.parameters[i];
      Value& value = frame_.values[i];
      if (!value.present || is_written(i)) continue;
      const bool unpacked = storage_[i].unpacked;
      if (storage_[i].addressable && !unpacked && (parameter.strided || is_contiguous(value)) &&
          overlapping_writer(i) < 0) {
        if (!parameter.strided) value.set_contiguous_strides();
        continue;
      }
      if (!keep(PyObject_CallFunctionObjArgs(bridge_.copy, value.owner, nullptr), value))
        return false;
      Value copy;
      if (!read_array(bridge_, value.owner, copy, storage_[i]) ||
          (!unpacked && !is_contiguous(copy))) {
        raise({"ferrule.INTERNAL", "the copy of " + parameter.name + " is not contiguous", ""});
        return false;
      }
      value.data = copy.data;
      const int64_t bytes = value.set_contiguous_strides();
      if (unpacked) {
        pack_in_place(static_cast<uint8_t*>(value.data), bytes, dtype_row(value.dtype).lanes);
      }
    }
    return true;
  }

  bool allocate() {
    for (int i = plan_.input_count; i < plan_.count(); ++i) {
      Value& value = frame_.values[i];
      if (value.present) continue;
      if (!keep(allocate_array(bridge_, value), value)) {
        if (PyErr_ExceptionMatches(PyExc_MemoryError)) {
          PyErr_Clear();
          const std::string bytes = std::to_string(value.set_contiguous_strides());
          raise({"MemoryError",
                 "cannot allocate " + bytes + " bytes for " + plan_.parameters[i].name, ""});
        }
        return false;
      }
      value.present = true;
    }
    return true;
  }

  bool keep(PyObject* array, Value& value) {
    if (array != nullptr) value.owner = made_[made_count_++] = array;
    return array != nullptr;
  }

  PyObject* results() const {
    PyObject* arrays[kMaxNames];
    int count = 0;
    for (int i = 0; i < plan_.count(); ++i) {
      const Parameter& parameter = plan_.parameters[i];
      if (i < plan_.input_count ? parameter.mut : !parameter.scratch) {
        arrays[count++] = frame_.values[i].owner;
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
  Storage storage_[kMaxNames];
  uint32_t written_ = 0;  // The caller's arrays that the kernel writes, a bit each.
  PyObject* made_[kMaxNames];
  int made_count_ = 0;
};

}  // namespace

PyObject* call_eagerly(Plan& plan, const ArrayBridge& bridge, PyObject* args, PyObject* kwargs) {
  return EagerCall(plan, bridge).run(args, kwargs);
}

}  // namespace ferrule::call

// A signature as numbers, and one call of it. signature/lowering.py produces the numbers.
#pragma once

#include <Python.h>
#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "dtypes.h"
#include "expression.h"
#include "python.h"

namespace ferrule::call {

// The limits of signature/syntax.py, which the parser enforces.
inline constexpr int kMaxRank = 8;
inline constexpr int kMaxNames = 32;

enum class Kind { kArray, kInt, kFloat, kBool, kStr, kDType, kTuple };

struct Parameter {
  std::string name;
  PyObject* key;       // The name, interned.
  PyObject* fallback;  // The default, or None.
  Kind kind;
  // A row of the dtype table, then slots; -1 where there is none.
  int dtype, type_variable, group;
  int group_at;
  int list;       // Its number among the lists, or -1.
  int condition;  // The argument that an optional output needs, or -1.
  int length;     // Of a tuple, or -1 for any.
  bool mut, strided, optional, scratch;
  // The slot of an int, of each item of a tuple, or of a list's length; -1 where it is no dim.
  std::vector<int> fixes;
  std::vector<Expression> dims;
  uint32_t names = 0;  // The slots that those read, a bit each.
};

// A way to find the dim in `slot` from the size of one of an argument's dims.
struct Solution {
  int parameter, dim, slot;
  Expression value;
};

// The function chosen for one device and one set of types. Its plan and the calls that are running
// it share it, and the last of them may be on any thread.
struct Implementation {
  ~Implementation();

  DLDevice device;
  int8_t types[kMaxNames];
  PyObject* owner;              // What `resolve` returned, which keeps the next two alive.
  PyObject* callable;           // Used if there is no function.
  TVMFFIObjectHandle function;  // Null for a Python callable.
  std::vector<int> order;       // Parameters, or their count plus the slot of a dim.
  // Looks at what the callable returns, until it has seen enough. Guarded by the GIL.
  mutable PyObject* on_result;
};
using SharedImplementation = std::shared_ptr<const Implementation>;

// A published plan is never freed, so XLA's threads read its signature without a lock.
struct Plan {
  std::string name;
  std::vector<Parameter> parameters;  // Arguments, then outputs.
  int input_count;
  std::vector<uint64_t> allowed_types;  // For each type variable, a bit per row.
  std::vector<Solution> solutions;
  std::vector<Expression> constraints;
  uint32_t item_dims, item_groups;  // Those that each item of the lists fixes anew, a bit each.
  int list_count = 0;
  bool has_optional_output = false;
  Ref description;  // Holds the defaults and the callbacks.
  PyObject* resolve;
  PyObject* make_error;
  // Changing it takes the GIL and `plans_mutex()`, so reading it takes either.
  std::vector<SharedImplementation> implementations;
  uint64_t generation = 0;  // Counts how often the choices were forgotten. Guarded by the GIL.

  int count() const { return static_cast<int>(parameters.size()); }
};

struct Shape {
  int rank;
  int64_t sizes[kMaxRank];

  bool empty() const {
    for (int i = 0; i < rank; ++i) {
      if (sizes[i] == 0) return true;
    }
    return false;
  }
};

// How an array lies in its memory, beyond its strides.
struct Storage {
  bool read_only;
  bool addressable;  // Aligned items in native byte order, a whole number of items apart.
  bool unpacked;     // A type that kernels take packed, with a byte per element.
};

// One argument or output, or one item of a list.
struct Value {
  bool present;  // False for None, and for an output that is yet to be allocated.
  bool omitted;  // For an output: whether this call leaves it out.
  TVMFFIAny scalar;
  int dtype;
  Shape shape;                // In logical elements.
  int64_t strides[kMaxRank];  // In stored items: a byte, for a packed type.
  void* data;
  DLDevice device;
  PyObject* owner;  // Keeps `data` alive; null under XLA.
  Storage storage;
  int first, count;  // A tuple's place among the frame's integers.

  int64_t stored_size(int axis) const {
    const int lanes = dtype_row(dtype).lanes;
    return lanes > 1 && axis == shape.rank - 1 ? shape.sizes[axis] / lanes : shape.sizes[axis];
  }
  void set_dtype_scalar(int row) {
    dtype = row;
    scalar.type_index = kTVMFFIDataType;
    scalar.v_dtype = {dtype_row(row).dlpack.code, dtype_row(row).dlpack.bits, 1};
  }
  // Also returns the size in bytes.
  int64_t set_contiguous_strides() {
    int64_t items = 1;
    for (int i = shape.rank - 1; i >= 0; --i) {
      strides[i] = items;
      if (stored_size(i) > 0) items *= stored_size(i);
    }
    return shape.empty() ? 0 : items * dtype_row(dtype).itemsize;
  }
};

// Left uninitialized but for what a call uses: it is large, and a call takes nanoseconds.
struct Frame {
  Value values[kMaxNames];
  int8_t types[kMaxNames];
  int64_t sizes[kMaxNames];
  DLDevice device;
  void* stream;
  int64_t length = -1;  // Of every list, once one has been read.
  // List after list. Empty lists have one absent item each, so that there is something to check.
  std::vector<Value> items;
  std::vector<int64_t> integers;

  // False if an earlier list has another length.
  bool set_length(const Plan& plan, int64_t wanted) {
    if (length < 0) items.resize(plan.list_count * std::max<int64_t>(length = wanted, 1));
    return length == wanted;
  }
  Value& item(const Parameter& parameter, int64_t index) {
    return items[parameter.list * std::max<int64_t>(length, 1) + index];
  }
  const Value& item(const Parameter& parameter, int64_t index) const {
    return const_cast<Frame&>(*this).item(parameter, index);
  }

  // Visits a parameter's array or its list's items, absent ones too, while `visit` returns true.
  template <typename Visit>
  bool each_array(const Plan& plan, int index, Visit visit) {
    const Parameter& parameter = plan.parameters[index];
    if (parameter.list < 0) return parameter.kind != Kind::kArray || visit(values[index]);
    for (int64_t i = 0; i < length; ++i) {
      if (!visit(item(parameter, i))) return false;
    }
    return true;
  }
};

// Checks devices, dtypes and shapes, gives carriers their declared types, and for each output that
// is not given, says whether it is omitted or fills in its dtype and shape. It says only whether
// the call fits: binding.py explains why not.
[[nodiscard]] bool check(const Plan& plan, Frame& frame) noexcept;

// The plan that was published under that name, or null. Needs no GIL.
Plan* find_plan(const char* name, size_t length);

// Guards what XLA's threads share with Python's. Never run Python code while holding it.
std::mutex& plans_mutex();

// Creates the Python type that holds a plan.
PyObject* make_plan_type();

}  // namespace ferrule::call

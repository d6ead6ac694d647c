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
#include "python.h"

namespace ferrule::call {

// The limits of signature/syntax.py, which the parser enforces.
inline constexpr int kMaxRank = 8;
inline constexpr int kMaxNames = 32;
inline constexpr int kMaxNesting = 16;

enum class Kind { kArray, kInt, kFloat, kBool, kStr, kDType };
enum class Op { kNumber, kName, kAdd, kSubtract, kMultiply, kDivide, kCeilDivide, kAlign };

// A dim in postfix order. The operand is the number, or the name's slot.
using Expression = std::vector<std::pair<Op, int64_t>>;

struct Parameter {
  std::string name;
  PyObject* key;       // The name, interned.
  PyObject* fallback;  // The default, or None.
  Kind kind;
  // A row of the dtype table, then slots; -1 where there is none.
  int dtype, type_variable, dim, group;
  int group_at;
  bool mut, strided, optional, scratch;
  std::vector<Expression> dims;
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
};
using SharedImplementation = std::shared_ptr<const Implementation>;

// A published plan is never freed, so XLA's threads read its signature without a lock.
struct Plan {
  std::string name;
  std::vector<Parameter> parameters;  // Arguments, then outputs.
  int input_count;
  std::vector<uint64_t> allowed_types;  // For each type variable, a bit per row.
  Ref description;                      // Holds the defaults and the callbacks.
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

// One argument or output.
struct Value {
  bool present;  // False for None, and for an output that is yet to be allocated.
  TVMFFIAny scalar;
  int dtype;
  Shape shape;                // In logical elements.
  int64_t strides[kMaxRank];  // In stored items: a byte, for a packed type.
  void* data;
  DLDevice device;
  PyObject* owner;  // Keeps `data` alive; null under XLA.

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
};

// Checks devices, dtypes and shapes, gives carriers their declared types, and fills in the dtype
// and shape of absent outputs. It says only whether the call fits: binding.py explains why not.
[[nodiscard]] bool check(const Plan& plan, Frame& frame) noexcept;

// The plan that was published under that name, or null. Needs no GIL.
Plan* find_plan(const char* name, size_t length);

// Guards what XLA's threads share with Python's. Never run Python code while holding it.
std::mutex& plans_mutex();

// Creates the Python type that holds a plan.
PyObject* make_plan_type();

}  // namespace ferrule::call

// The checks before a kernel runs. signature/binding.py states the same rules with words.
#include <algorithm>

#include "plan.h"

namespace ferrule::call {
namespace {

class Checker {
 public:
  Checker(const Plan& plan, Frame& frame) : plan_(plan), frame_(frame) {}

  bool run() {
    std::fill_n(frame_.types, kMaxNames, -1);
    frame_.device = {kDLCPU, 0};
    for (int i = 0; i < plan_.input_count; ++i) {
      const Parameter& parameter = plan_.parameters[i];
      const Value& value = frame_.values[i];
      if (parameter.kind == Kind::kArray) continue;
      if (parameter.dim >= 0) fix_size(parameter.dim, value.scalar.v_int64);
      if (parameter.type_variable >= 0 && !fix_type(parameter.type_variable, value.dtype)) {
        return false;
      }
    }
    // A uint8 array may only carry a type, so the others fix the variables first.
    const auto fixes_type = [&](const Parameter& parameter, Value& value) {
      return value.dtype == dtype_table.uint8 || match_type(parameter, value);
    };
    const auto matches = [&](const Parameter& parameter, Value& value) {
      return match_device(value) && match_type(parameter, value) && match_shape(parameter, value);
    };
    const auto computes = [&](const Parameter& parameter, Value& value) {
      return match_expressions(parameter, value);
    };
    if (!each_array(0, plan_.input_count, fixes_type) || !each_array(0, plan_.count(), matches) ||
        !each_array(0, plan_.count(), computes)) {
      return false;
    }
    for (int i = plan_.input_count; i < plan_.count(); ++i) {
      Value& value = frame_.values[i];
      if (!value.present && !derive_output(plan_.parameters[i], value)) return false;
    }
    return true;
  }

 private:
  template <typename Check>
  bool each_array(int begin, int end, Check passes) {
    for (int i = begin; i < end; ++i) {
      const Parameter& parameter = plan_.parameters[i];
      Value& value = frame_.values[i];
      if (parameter.kind == Kind::kArray && value.present && !passes(parameter, value))
        return false;
    }
    return true;
  }

  bool match_device(const Value& value) {
    if (!placed_) frame_.device = value.device;
    placed_ = true;
    return value.device.device_type == frame_.device.device_type &&
           value.device.device_id == frame_.device.device_id;
  }

  bool fix_type(int variable, int dtype) {
    frame_.types[variable] = static_cast<int8_t>(dtype);
    return plan_.allowed_types[variable] >> dtype & 1;
  }

  int declared_type(const Parameter& parameter) const {
    return parameter.type_variable < 0 ? parameter.dtype : frame_.types[parameter.type_variable];
  }

  // What a uint8 array means for a variable: uint8 if allowed, else the only type it can carry.
  int carried_type(int variable) const {
    const uint64_t allowed = plan_.allowed_types[variable];
    int found = dtype_table.uint8;
    if (allowed >> found & 1) return found;
    for (int row = 0; row < dtype_table.count; ++row) {
      if (!(allowed >> row & 1) || !dtype_row(row).byte_carried) continue;
      if (found != dtype_table.uint8) return dtype_table.uint8;
      found = row;
    }
    return found;
  }

  bool match_type(const Parameter& parameter, Value& value) {
    const bool bytes = value.dtype == dtype_table.uint8;
    const int variable = parameter.type_variable;
    if (declared_type(parameter) < 0 &&
        !fix_type(variable, bytes ? carried_type(variable) : value.dtype)) {
      return false;
    }
    const int declared = declared_type(parameter);
    if (declared == value.dtype) return true;
    if (!bytes || !dtype_row(declared).byte_carried) return false;
    value.dtype = declared;
    if (value.shape.rank == 0) return true;
    int64_t& last = value.shape.sizes[value.shape.rank - 1];
    return !__builtin_mul_overflow(last, dtype_row(declared).lanes, &last);
  }

  static bool storable(const Value& value) {
    const int lanes = dtype_row(value.dtype).lanes;
    const Shape& shape = value.shape;
    return lanes == 1 || (shape.rank > 0 && shape.sizes[shape.rank - 1] % lanes == 0);
  }

  // Where dim `index` lies in an array whose group has `extra` axes.
  static int axis(const Parameter& parameter, int index, int extra) {
    return index < parameter.group_at ? index : index + extra;
  }

  void fix_size(int64_t slot, int64_t size) {
    frame_.sizes[slot] = size;
    fixed_sizes_ |= 1u << slot;
  }

  bool match_shape(const Parameter& parameter, const Value& value) {
    const int count = static_cast<int>(parameter.dims.size());
    const int extra = value.shape.rank - count;
    if (extra < 0 || (extra > 0 && parameter.group < 0) || !storable(value)) return false;
    if (parameter.group >= 0) {
      Shape& group = groups_[parameter.group];
      const int64_t* sizes = value.shape.sizes + parameter.group_at;
      if (!(fixed_groups_ >> parameter.group & 1)) {
        fixed_groups_ |= 1u << parameter.group;
        group.rank = extra;
        std::copy_n(sizes, extra, group.sizes);
      } else if (!std::equal(sizes, sizes + extra, group.sizes, group.sizes + group.rank)) {
        return false;
      }
    }
    for (int i = 0; i < count; ++i) {
      const Expression& dim = parameter.dims[i];
      if (dim.size() == 1 && dim[0].first == Op::kName && !(fixed_sizes_ >> dim[0].second & 1)) {
        fix_size(dim[0].second, value.shape.sizes[axis(parameter, i, extra)]);
      }
    }
    return true;
  }

  bool match_expressions(const Parameter& parameter, const Value& value) const {
    const int count = static_cast<int>(parameter.dims.size());
    for (int i = 0; i < count; ++i) {
      int64_t size;
      if (!evaluate(parameter.dims[i], size) ||
          size != value.shape.sizes[axis(parameter, i, value.shape.rank - count)]) {
        return false;
      }
    }
    return true;
  }

  bool derive_output(const Parameter& parameter, Value& value) const {
    const int count = static_cast<int>(parameter.dims.size());
    const int extra = parameter.group < 0 ? 0 : groups_[parameter.group].rank;
    if (count + extra > kMaxRank) return false;
    value.dtype = declared_type(parameter);
    value.device = frame_.device;
    value.shape.rank = count + extra;
    int64_t* sizes = value.shape.sizes;
    if (extra > 0) std::copy_n(groups_[parameter.group].sizes, extra, sizes + parameter.group_at);
    for (int i = 0; i < count; ++i) {
      if (!evaluate(parameter.dims[i], sizes[axis(parameter, i, extra)])) return false;
    }
    int64_t bytes = dtype_row(value.dtype).itemsize;
    for (int i = 0; i < value.shape.rank; ++i) {
      if (sizes[i] < 0 || (sizes[i] > 0 && __builtin_mul_overflow(bytes, sizes[i], &bytes))) {
        return false;
      }
    }
    return storable(value);
  }

  bool evaluate(const Expression& dim, int64_t& result) const {
    int64_t stack[kMaxNesting + 1];
    int depth = 0;
    result = 0;
    for (const auto& [op, operand] : dim) {
      if (op == Op::kNumber || op == Op::kName) {
        stack[depth++] = result;
        result = op == Op::kNumber ? operand : frame_.sizes[operand];
      } else if (!apply(op, stack[--depth], result, result)) {
        return false;
      }
    }
    return true;
  }

  static bool apply(Op op, int64_t left, int64_t right, int64_t& result) {
    if (op == Op::kAdd) return !__builtin_add_overflow(left, right, &result);
    if (op == Op::kSubtract) return !__builtin_sub_overflow(left, right, &result);
    if (op == Op::kMultiply) return !__builtin_mul_overflow(left, right, &result);
    if (right <= 0) return false;
    result = left / right + (left % right > 0);
    if (op == Op::kDivide) return left % right == 0;
    return op == Op::kCeilDivide || !__builtin_mul_overflow(result, right, &result);
  }

  const Plan& plan_;
  Frame& frame_;
  bool placed_ = false;
  uint32_t fixed_sizes_ = 0;
  uint32_t fixed_groups_ = 0;
  Shape groups_[kMaxNames];
};

}  // namespace

bool check(const Plan& plan, Frame& frame) noexcept { return Checker(plan, frame).run(); }

}  // namespace ferrule::call

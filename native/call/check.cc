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
      if (frame_.values[i].present && !fix_by_value(plan_.parameters[i], frame_.values[i])) {
        return false;
      }
    }
    if (plan_.list_count == 0) return match_arrays();
    if (frame_.length < 0) frame_.set_length(plan_, 0);
    for (item_ = 0; item_ < std::max<int64_t>(frame_.length, 1); ++item_) {
      fixed_sizes_ &= ~plan_.item_dims;
      fixed_groups_ &= ~plan_.item_groups;
      if (!match_arrays()) return false;
    }
    return true;
  }

 private:
  // What a scalar fixes, or the length of a list.
  bool fix_by_value(const Parameter& parameter, const Value& value) {
    for (size_t i = 0; i < parameter.fixes.size(); ++i) {
      if (parameter.fixes[i] < 0) continue;
      fix_size(parameter.fixes[i], parameter.kind == Kind::kInt ? value.scalar.v_int64
                                   : parameter.kind == Kind::kTuple
                                       ? frame_.integers[value.first + i]
                                       : frame_.length);
    }
    return parameter.kind != Kind::kDType || parameter.type_variable < 0 ||
           fix_type(parameter.type_variable, value.dtype);
  }

  // With the current item in place of each list.
  bool match_arrays() {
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
    if (!each_input(fixes_type) || !each_input(matches) || !solve() || !each_input(computes)) {
      return false;
    }
    for (const Expression& constraint : plan_.constraints) {
      int64_t holds;
      // One that names a dim of an absent argument does not apply.
      if (is_fixed(constraint.names) && !(constraint.evaluate(frame_.sizes, holds) && holds)) {
        return false;
      }
    }
    for (int i = plan_.input_count; i < plan_.count(); ++i) {
      const Parameter& parameter = plan_.parameters[i];
      Value &whole = frame_.values[i], &value = at(i);
      const bool has_no_items = parameter.list >= 0 && frame_.length == 0;
      const bool is_known = has_no_items || is_fixed(parameter);
      whole.omitted = parameter.optional && !(is_known && meets_condition(parameter));
      if (whole.omitted ? whole.present : !is_known) return false;
      if (whole.omitted || has_no_items) continue;
      if (!(value.present ? matches(parameter, value) && computes(parameter, value)
                          : derive_output(parameter, value))) {
        return false;
      }
    }
    return true;
  }

  Value& at(int index) {
    const Parameter& parameter = plan_.parameters[index];
    return parameter.list < 0 ? frame_.values[index] : frame_.item(parameter, item_);
  }

  template <typename Check>
  bool each_input(Check passes) {
    for (int i = 0; i < plan_.input_count; ++i) {
      const Parameter& parameter = plan_.parameters[i];
      Value& value = at(i);
      if (parameter.kind == Kind::kArray && value.present && !passes(parameter, value))
        return false;
    }
    return true;
  }

  bool is_fixed(uint32_t names) const { return (names & ~fixed_sizes_) == 0; }
  bool is_fixed(const Parameter& parameter) const {
    return is_fixed(parameter.names) && declared_type(parameter) >= 0 &&
           (parameter.group < 0 || fixed_groups_ >> parameter.group & 1);
  }

  bool meets_condition(const Parameter& output) const {
    if (output.condition < 0) return true;
    const Value& value = frame_.values[output.condition];
    return value.present &&
           (plan_.parameters[output.condition].kind != Kind::kBool || value.scalar.v_int64);
  }

  bool solve() {
    for (bool found = !plan_.solutions.empty(); std::exchange(found, false);) {
      for (const auto& [index, dim, slot, expression] : plan_.solutions) {
        const Parameter& parameter = plan_.parameters[index];
        const Value& value = at(index);
        if (!value.present || is_fixed(1u << slot) || !is_fixed(expression.names)) continue;
        const int extra = value.shape.rank - static_cast<int>(parameter.dims.size());
        int64_t solved;
        if (!expression.evaluate(frame_.sizes, solved,
                                 value.shape.sizes[axis(parameter, dim, extra)]) ||
            solved < 0) {
          return false;
        }
        fix_size(slot, solved);
        found = true;
      }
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
      if (const int64_t slot = parameter.dims[i].lone_name(); slot >= 0 && !is_fixed(1u << slot)) {
        fix_size(slot, value.shape.sizes[axis(parameter, i, extra)]);
      }
    }
    return true;
  }

  bool match_expressions(const Parameter& parameter, const Value& value) const {
    if (!is_fixed(parameter.names)) return false;
    const int count = static_cast<int>(parameter.dims.size());
    for (int i = 0; i < count; ++i) {
      int64_t size;
      if (!parameter.dims[i].evaluate(frame_.sizes, size) ||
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
      if (!parameter.dims[i].evaluate(frame_.sizes, sizes[axis(parameter, i, extra)])) return false;
    }
    int64_t bytes = dtype_row(value.dtype).itemsize;
    for (int i = 0; i < value.shape.rank; ++i) {
      if (sizes[i] < 0 || (sizes[i] > 0 && __builtin_mul_overflow(bytes, sizes[i], &bytes))) {
        return false;
      }
    }
    return storable(value);
  }

  const Plan& plan_;
  Frame& frame_;
  int64_t item_ = 0;
  bool placed_ = false;
  uint32_t fixed_sizes_ = 0;
  uint32_t fixed_groups_ = 0;
  Shape groups_[kMaxNames];
};

}  // namespace

bool check(const Plan& plan, Frame& frame) noexcept { return Checker(plan, frame).run(); }

}  // namespace ferrule::call

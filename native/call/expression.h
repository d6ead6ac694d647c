// The integer expressions of a signature. signature/expressions.py has the same arithmetic.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace ferrule::call {

// The parser's limit. A solution may be twice as deep, and a constraint adds two levels.
inline constexpr int kMaxNesting = 16;

// clang-format off
enum class Op {
  kNumber, kName, kSize,
  kAdd, kSubtract, kMultiply, kDivide, kFloorDivide, kModulo,
  kCeilDivide, kAlign, kMin, kMax, kNextPowerOf2,
  kEqual, kUnequal, kLess, kAtMost, kGreater, kAtLeast
};
// clang-format on

struct Expression {
  // In postfix order. The operand is the number, or the name's slot.
  std::vector<std::pair<Op, int64_t>> steps;
  uint32_t names = 0;  // The slots that it reads, a bit each.

  // The slot, if it is a name and no more; or -1.
  int64_t lone_name() const {
    return steps.size() == 1 && steps[0].first == Op::kName ? steps[0].second : -1;
  }

  // False for an overflow or a bad division. `size` is that of the axis which a solution is for.
  bool evaluate(const int64_t* sizes, int64_t& result, int64_t size = 0) const {
    // Most dims are a name alone, and this much can be inlined.
    const int64_t slot = lone_name();
    if (slot < 0) return run_steps(sizes, result, size);
    result = sizes[slot];
    return true;
  }

 private:
  bool run_steps(const int64_t* sizes, int64_t& result, int64_t size) const {
    int64_t stack[2 * kMaxNesting + 4];
    int depth = 0;
    result = 0;
    for (const auto& [op, operand] : steps) {
      if (op <= Op::kSize) {
        stack[depth++] = result;
        result = op == Op::kName ? sizes[operand] : op == Op::kNumber ? operand : size;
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
    if (op <= Op::kAlign) return right > 0 && divide(op, left, right, result);
    if (op == Op::kNextPowerOf2) {
      if (left > int64_t{1} << 62) return false;
      result = left <= 1 ? 1 : int64_t{1} << (64 - __builtin_clzll(left - 1));
    } else if (op <= Op::kMax) {
      result = op == Op::kMin ? std::min(left, right) : std::max(left, right);
    } else {
      const bool answers[] = {(left == right), (left != right), (left < right),
                              (left <= right), (left > right),  (left >= right)};
      result = answers[static_cast<int>(op) - static_cast<int>(Op::kEqual)];
    }
    return true;
  }

  static bool divide(Op op, int64_t left, int64_t right, int64_t& result) {
    const int64_t quotient = left / right, rest = left % right;
    result = op == Op::kModulo        ? rest + (rest < 0 ? right : 0)
             : op == Op::kFloorDivide ? quotient - (rest < 0)
                                      : quotient + (rest > 0);
    if (op == Op::kDivide) return rest == 0;
    return op != Op::kAlign || !__builtin_mul_overflow(result, right, &result);
  }
};

}  // namespace ferrule::call

#include "program.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <unordered_set>

namespace ferrule::cuda {
namespace {

template <typename T>
int64_t bits_of(T value) {
  int64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(value));
  return bits;
}

const char* intern(std::string text) {
  static std::mutex mutex;
  static auto* texts = new std::unordered_set<std::string>;
  const std::lock_guard lock(mutex);
  return texts->insert(std::move(text)).first->c_str();
}

[[noreturn]] void refuse(const char* problem) {
  throw Exception(FERRULE_ERROR(kOutOfRange, "the launch's grid or a parameter ", problem));
}

// Sizes count logical elements, as signatures do; strides count stored ones, as pointers do.
int64_t measure(const Instruction& instruction, const Array& array) {
  const int64_t lanes = array.dtype().lanes;
  switch (instruction.operation) {
    case Operation::pointer:
      return bits_of(array.data());
    case Operation::bytes:
      return array.size() * ((array.dtype().bits * lanes + 7) / 8);
    case Operation::size:
      return array.size() * lanes;
    case Operation::rows:
      return array.rows();
    default:
      break;
  }
  const int64_t axis = instruction.second + (instruction.second < 0 ? array.rank() : 0);
  if (axis < 0 || axis >= array.rank()) refuse("reads an axis that its array lacks");
  if (instruction.operation == Operation::stride) return array.stride(axis);
  return array.dim(axis) * (axis == array.rank() - 1 ? lanes : 1);
}

int64_t read(const Instruction& instruction, const Arguments& arguments) {
  const int index = static_cast<int>(instruction.first);
  if (instruction.operation == Operation::constant) return instruction.first;
  if (index >= 0 && index < arguments.size() && arguments.absent(index)) return 0;
  switch (instruction.operation) {
    case Operation::present:
      return 1;
    case Operation::item:
      return arguments.get<std::vector<int64_t>>(index).at(instruction.second);
    case Operation::integer:
      return arguments.get<int64_t>(index);
    case Operation::float32:
      return bits_of(arguments.get<float>(index));
    case Operation::float64:
      return bits_of(arguments.get<double>(index));
    case Operation::dtype:
      return bits_of(arguments.get<DLDataType>(index));
    case Operation::text:
      return bits_of(intern(arguments.get<std::string>(index)));
    default:
      return measure(instruction, arguments.get<Array>(index));
  }
}

int64_t transform(const Instruction& instruction, int64_t value) {
  if (instruction.operation == Operation::within) {
    if (value < instruction.first || value > instruction.second) {
      throw Exception(FERRULE_ERROR(kOutOfRange, "a parameter is ", value,
                                    ", which does not fit its annotated type"));
    }
    return value;
  }
  if (value > int64_t{1} << 62) refuse("overflows 64 bits");
  return value <= 1 ? 1 : int64_t{1} << (64 - __builtin_clzll(value - 1));
}

int64_t combine(Operation operation, int64_t left, int64_t right) {
  int64_t result = 0;
  bool overflow = false;
  switch (operation) {
    case Operation::minimum:
      return std::min(left, right);
    case Operation::maximum:
      return std::max(left, right);
    case Operation::equal:
      return left == right;
    case Operation::add:
      overflow = __builtin_add_overflow(left, right, &result);
      break;
    case Operation::subtract:
      overflow = __builtin_sub_overflow(left, right, &result);
      break;
    case Operation::multiply:
      overflow = __builtin_mul_overflow(left, right, &result);
      break;
    default:
      if (right == 0) refuse("divides by zero");
      if (left == INT64_MIN && right == -1) refuse("overflows 64 bits");
      const bool round_down = left % right != 0 && (left < 0) != (right < 0);
      if (operation == Operation::divide_exactly && left % right != 0) refuse("leaves a remainder");
      if (operation != Operation::modulo) return left / right - round_down;
      return left % right + (round_down ? right : 0);
  }
  if (overflow) refuse("overflows 64 bits");
  return result;
}

}  // namespace

void evaluate(const Program& program, const Arguments& arguments, Values& stack) {
  stack.clear();
  for (const Instruction& instruction : program) {
    if (instruction.operation < Operation::next_power_of_2) {
      stack.push_back(read(instruction, arguments));
    } else if (instruction.operation < Operation::add) {
      stack.back() = transform(instruction, stack.back());
    } else {
      const int64_t right = stack.back();
      stack.pop_back();
      stack.back() = combine(instruction.operation, stack.back(), right);
    }
  }
}

}  // namespace ferrule::cuda

// The stack programs that compute a launch's grid and parameters from a call's arguments.
#ifndef FERRULE_CUDA_PROGRAM_H_
#define FERRULE_CUDA_PROGRAM_H_

#include <ferrule/arguments.h>

#include <vector>

namespace ferrule::cuda {

// Python reads these names from the library, so their order is written only here.
// clang-format off
#define FERRULE_OPERATIONS(X)                                                        \
  /* Push `first`, or something about the argument at that position. */              \
  X(constant) X(integer) X(float32) X(float64) X(dtype) X(text) X(present) X(item)   \
  X(pointer) X(bytes) X(size) X(rows) X(shape) X(stride)                             \
  /* Replace the top value. `within` checks that it lies in [first, second]. */      \
  X(next_power_of_2) X(within)                                                       \
  /* Replace the top two. Division rounds down, as in Python. */                     \
  X(add) X(subtract) X(multiply) X(divide) X(divide_exactly) X(modulo)               \
  X(minimum) X(maximum) X(equal)
// clang-format on

#define FERRULE_ENUMERATOR(name) name,
enum class Operation : int64_t { FERRULE_OPERATIONS(FERRULE_ENUMERATOR) };
#undef FERRULE_ENUMERATOR

struct Instruction {
  Operation operation;
  int64_t first;
  int64_t second;  // An axis, an item of a tuple, or an upper limit.
};

using Program = std::vector<Instruction>;
using Values = std::vector<int64_t>;

// Replaces `stack` by what `program` leaves: floats, types and pointers as their bits, and a string
// as the address of a lasting copy. An absent argument reads as zeros. Throws an Exception.
void evaluate(const Program& program, const Arguments& arguments, Values& stack);

}  // namespace ferrule::cuda

#endif  // FERRULE_CUDA_PROGRAM_H_

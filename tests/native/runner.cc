// Runs kernels for a Python process that cannot load this build. A request on standard input is the
// instruction set, the operation and its options as one line each, then the numbers of inputs and
// of arrays, each array's three sizes, and the inputs' bytes. The answer is the outputs' bytes.
// An array that is absent has items of no bytes.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "runtime/float_mode.h"
#include "runtime/tiles.h"

namespace ferrule::cpu {

// The one table that is built is the one under test.
#if defined(__x86_64__)
const Primitives kAvx512{}, kAvx2{};
constexpr uint64_t kOddMode = 0xC040;  // Rounds up, flushes subnormals, and traps on everything.
#else
const Primitives kPortable{};
constexpr uint64_t kOddMode = 0x7480000;  // Rounds down, flushes, and has other NaN and float16.
#endif

void receive(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

std::string receive_line() {
  std::string line;
  for (char letter; receive(&letter, 1), letter != '\n';) line += letter;
  return line;
}

void serve() {
  const std::string isa = receive_line(), name = receive_line(), options = receive_line();
  int64_t counts[2];
  receive(counts, sizeof(counts));
  const auto [inputs, count] = counts;
  std::vector<Array> arrays(count);
  const auto bytes = [](const Array& array) { return size_of(array) * array.item_bytes; };
  for (Array& array : arrays) {
    receive(&array.rows, 3 * sizeof(int64_t));
    const int64_t size = align(bytes(array) + 1, kCacheLine);
    array.data = static_cast<char*>(std::memset(std::aligned_alloc(kCacheLine, size), 0xA5, size));
  }
  for (int i = 0; i < inputs; ++i) receive(arrays[i].data, bytes(arrays[i]));
  {
    const FloatMode mode(kOddMode);
    const uint64_t before = FloatMode::current();
    std::vector<Array> given = arrays;
    for (Array& array : given) array.data = array.item_bytes ? array.data : nullptr;
    Kernel(isa, name, options)(given.data(), count);
    if (FloatMode::current() != before) std::abort();
  }
  for (int i = 0; i < count; ++i) {
    if (arrays[i].data[bytes(arrays[i])] != '\xA5') std::abort();
    if (i >= inputs) std::fwrite(arrays[i].data, 1, bytes(arrays[i]), stdout);
    std::free(arrays[i].data);
  }
  std::fflush(stdout);
}

}  // namespace ferrule::cpu

int main() {
  for (;;) ferrule::cpu::serve();
}

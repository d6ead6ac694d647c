// The largest magnitude of a tensor.
#include "../runtime/operation.h"
#include "../runtime/pool.h"

namespace ferrule::cpu {
namespace {

struct Amax {
  explicit Amax(const Options& options) : type(options.float_type("T")) {}

  void operator()(const Call& call) const {
    const Array& x = call.arrays[0];
    float largest = 0;
    parallel_for(size_of(x), 2 * kGrain, [&](int64_t begin, int64_t end) {
      raise_to(largest, call.typed(type).amax(x.data + begin * x.item_bytes, end - begin));
    });
    *floats(call.arrays[1]) = largest;
  }

  FloatType type;
};

FERRULE_CPU_OPERATION(amax, Amax);

}  // namespace
}  // namespace ferrule::cpu

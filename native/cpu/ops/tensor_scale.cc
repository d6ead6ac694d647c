// From a tensor's maximum to the scale that the whole tensor shares.
#include <cstring>

#include "../runtime/operation.h"

namespace ferrule::cpu {
namespace {

struct ChooseTensorScale {
  explicit ChooseTensorScale(const Options& options) : scaling(options.format_and_rule()) {}

  void operator()(const Call& call) const {
    float maxima[kSlack] = {*floats(call.arrays[0])}, multipliers[kSlack];
    if (has_tensor_scale(scaling)) {
      multipliers[0] = global_multiplier(scaling, maxima[0]);
      *floats(call.arrays[2]) = 1 / multipliers[0];
    } else {
      uint32_t scales[kSlack];
      call.loops.choose_scales(scaling, maxima, 1, scales, multipliers);
      std::memcpy(call.arrays[2].data, scales, sizeof(float));
    }
    *floats(call.arrays[1]) = multipliers[0];
  }

  Scaling scaling;
};

FERRULE_CPU_OPERATION(tensor_scale, ChooseTensorScale);

}  // namespace
}  // namespace ferrule::cpu

// The scale that a whole tensor shares, and delayed scaling's state.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "kernels.h"

namespace ferrule::cpu {
namespace {

bool is_usable(float amax) { return amax > 0 && amax <= FLT_MAX; }

}  // namespace

float global_multiplier(const Scaling& scaling, float amax) {
  if (!is_usable(amax)) return 1;
  return std::min(scaling.element.max * scaling.scale_element.max / amax, FLT_MAX);
}

void tensor_scale(const Call& call) {
  const Scaling& scaling = call.spec.scaling;
  float maxima[kSlack] = {*floats(call.arrays[0])}, multipliers[kSlack];
  if (scaling.kind == Kind::kNvfp4) {
    multipliers[0] = global_multiplier(scaling, maxima[0]);
    *floats(call.arrays[2]) = 1 / multipliers[0];
  } else {
    uint32_t scales[kSlack];
    call.loops.choose_scales(scaling, maxima, 1, scales, multipliers);
    std::memcpy(call.arrays[2].data, scales, sizeof(float));
  }
  *floats(call.arrays[1]) = multipliers[0];
}

// The outputs may be the inputs' memory.
void update_delayed(const Call& call) {
  const Update& update = call.spec.update;
  const float target = std::ldexp(call.spec.scaling.element.max, -update.margin);
  const int64_t length = call.arrays[1].columns;
  for (int64_t state = 0; state < call.arrays[0].rows; ++state) {
    const float* const history = floats(call.arrays[1]) + state * length;
    float* const new_history = floats(call.arrays[4]) + state * length;
    const float multiplier = floats(call.arrays[0])[state], latest = floats(call.arrays[2])[state];
    const bool held = update.hold_on_zero && latest == 0;

    float chosen = latest > 0 ? latest : 0;
    for (int64_t i = 1; update.whole_history && i < length; ++i) {
      chosen = history[i] > chosen ? history[i] : chosen;
    }
    const bool changes = !held && is_usable(chosen);
    floats(call.arrays[3])[state] = changes ? std::min(target / chosen, FLT_MAX) : multiplier;

    if (length == 0) continue;
    const int64_t dropped = held ? 0 : 1;
    std::memmove(new_history, history + dropped, (length - dropped) * sizeof(float));
    if (!held) new_history[length - 1] = latest;
    new_history[0] = 0;
  }
}

}  // namespace ferrule::cpu

// The step of delayed scaling from one state to the next.
#include <cmath>
#include <cstring>

#include "../runtime/operation.h"

namespace ferrule::cpu {
namespace {

struct DelayedUpdate {
  explicit DelayedUpdate(const Options& options)
      : target(std::ldexp(options.element("element").max, -options.integer("margin"))),
        whole_history(options.word("algo") == "max"),
        hold_on_zero(options.flag("hold_on_zero")) {}

  // The outputs may be the inputs' memory.
  void operator()(const Call& call) const {
    const int64_t length = call.arrays[1].columns;
    for (int64_t state = 0; state < call.arrays[0].rows; ++state) {
      const float* const history = floats(call.arrays[1]) + state * length;
      float* const new_history = floats(call.arrays[4]) + state * length;
      const float multiplier = floats(call.arrays[0])[state];
      const float latest = floats(call.arrays[2])[state];
      const bool held = hold_on_zero && latest == 0;

      float chosen = latest > 0 ? latest : 0;
      for (int64_t i = 1; whole_history && i < length; ++i) {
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

  float target;
  bool whole_history, hold_on_zero;
};

FERRULE_CPU_OPERATION(delayed_update, DelayedUpdate);

}  // namespace
}  // namespace ferrule::cpu

// GPTQ's inner loop, under each of several scales. Rows of the weight are independent.
#include "../runtime/tiles.h"

namespace ferrule::cpu {
namespace {

struct RoundWithFeedback {
  explicit RoundWithFeedback(const Options& options) : element(options.element("element")) {}

  void operator()(const Call& call) const {
    const Array &weights = call.arrays[0], &scales = call.arrays[2];
    if (weights.rows > kLargestFeedback || scales.rows == 0) {
      throw std::invalid_argument("a block has at most " + std::to_string(kLargestFeedback) +
                                  " weights, and at least one scale");
    }
    const Feedback block{weights.rows,
                         weights.columns,
                         scales.rows,
                         floats(weights),
                         floats(call.arrays[1]),
                         floats(scales),
                         floats(call.arrays[3]),
                         floats(call.arrays[4]),
                         reinterpret_cast<int32_t*>(call.arrays[5].data)};
    const int64_t work = kSlack * block.size * block.size * block.candidates;
    parallel_for(cdiv(block.rows, kSlack), cdiv(kGrain, work + 1), [&](int64_t begin, int64_t end) {
      const int64_t first = begin * kSlack;
      call.loops.round_with_feedback(element, block, first,
                                     std::min(end * kSlack, block.rows) - first);
    });
  }

  Element element;
};

FERRULE_CPU_OPERATION(round_with_feedback, RoundWithFeedback);

}  // namespace
}  // namespace ferrule::cpu

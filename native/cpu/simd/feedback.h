// Rounds a block of weights one after another, each making up for the errors before it.
#ifndef FERRULE_CPU_SIMD_FEEDBACK_H_
#define FERRULE_CPU_SIMD_FEEDBACK_H_

#include "rounding.h"

namespace ferrule::cpu {
namespace {

// Several scales are tried at once, because each value waits for the one before it.
constexpr int kTriedAtOnce = 3;

inline void round_with_feedback(const Element& element, const Feedback& block, int64_t first,
                                int64_t count) {
  const Rounder rounder(element);
  const int64_t size = block.size;
  for (int64_t row = first; row < first + count; row += kFloats) {
    const int64_t bytes = min<int64_t>(kFloats, first + count - row) * sizeof(float);
    const auto read = [&](const float* lines, int64_t line) FERRULE_INLINED {
      return load_up_to<F32>(lines + line * block.rows + row, bytes);
    };
    F32 weights[kLargestFeedback], best[kLargestFeedback] = {}, least = splat<F32>(kLargest);
    I32 choice{};
    for (int64_t j = 0; j < size; ++j) weights[j] = read(block.weights, j);

    for (int64_t tried = 0; tried < block.candidates; tried += kTriedAtOnce) {
      F32 scales[kTriedAtOnce], multipliers[kTriedAtOnce], losses[kTriedAtOnce] = {};
      F32 errors[kLargestFeedback][kTriedAtOnce], values[kLargestFeedback][kTriedAtOnce];
      FERRULE_UNROLL
      for (int c = 0; c < kTriedAtOnce; ++c) {
        scales[c] = read(block.scales, min<int64_t>(tried + c, block.candidates - 1));
        multipliers[c] = scales[c] > 0 ? min(1 / scales[c], splat<F32>(kLargest)) : 0;
      }
      for (int64_t j = 0; j < size; ++j) {
        const float* const factors = block.factor + j * size;
        F32 carried[kTriedAtOnce] = {};
        for (int64_t i = 0; i < j; ++i) {
          FERRULE_UNROLL
          for (int c = 0; c < kTriedAtOnce; ++c) carried[c] += errors[i][c] * factors[i];
        }
        const float inverse = 1 / factors[j];
        FERRULE_UNROLL
        for (int c = 0; c < kTriedAtOnce; ++c) {
          const auto wanted = (I32)((weights[j] + carried[c] * inverse) * multipliers[c]);
          values[j][c] =
              (F32)((I32)rounder.value((F32)(wanted & INT32_MAX)) | (wanted & INT32_MIN));
          errors[j][c] = weights[j] - values[j][c] * scales[c];
          const F32 left = carried[c] + errors[j][c] * factors[j];
          losses[c] += left * left;
        }
      }
      for (int c = 0; c < kTriedAtOnce; ++c) {
        const I32 is_better = (losses[c] < least) | -(tried + c == 0);
        least = is_better ? losses[c] : least;
        choice = is_better ? static_cast<int32_t>(tried + c) : choice;
        for (int64_t j = 0; j < size; ++j) best[j] = is_better ? values[j][c] : best[j];
      }
    }

    const auto write = [&](void* to, auto vector) FERRULE_INLINED {
      if (bytes == kBytes) return store(to, vector);
      std::memcpy(to, &vector, bytes);
    };
    for (int64_t j = 0; j < size; ++j) write(block.values + j * block.rows + row, best[j]);
    write(block.losses + row, least);
    write(block.choices + row, choice);
  }
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_FEEDBACK_H_

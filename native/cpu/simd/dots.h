// Multiplies rows of weights by a few rows of float32, decoding each code where it lies.
#ifndef FERRULE_CPU_SIMD_DOTS_H_
#define FERRULE_CPU_SIMD_DOTS_H_

#include "fast_paths.h"

namespace ferrule::cpu {
namespace {

template <int Distance>
struct Across {
  static constexpr int source(int i, int) { return i ^ Distance; }
};

template <int Distance = kFloats / 2>
FERRULE_INLINE float sum_of(F32 values) {
  if constexpr (Distance == 0) {
    return values[0];
  } else {
    return sum_of<Distance / 2>(values + shuffle<Across<Distance>, float>(values, values));
  }
}

// Calls `body` with `count`, from 1 to Most, as a constant.
template <int Most, typename Body>
FERRULE_INLINE void with_constant(int64_t count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

constexpr int kStepVectors = kDotStep / kFloats;

// A reader gives the values of one step of a row, and then says what the row's sum lacks.
struct FloatReader {
  FERRULE_INLINE void read(const char* row, int64_t i, F32 (&values)[kStepVectors]) {
    FERRULE_UNROLL
    for (int v = 0; v < kStepVectors; ++v) values[v] = load<F32>(row + (i + v * kFloats) * 4);
  }
  FERRULE_INLINE float finish_row() { return 1; }
};

// FP8 and FP6, through float16 as in decode.h.
class ByteReader {
 public:
  FERRULE_INLINE ByteReader(const Element& element, int64_t ahead)
      : ahead_(ahead),
        left_(1 << (10 - element.mantissa_bits)),
        sign_(0x8000 / sign_bit(element)),
        field_((sign_bit(element) - 1) * left_),
        largest_(largest_code(element)),
        rebias_(power_of_two(15 - element.bias)) {}

  FERRULE_INLINE void read(const char* row, int64_t i, F32 (&values)[kStepVectors]) {
    prefetch<kDotStep>(row + i, ahead_);
    FERRULE_UNROLL
    for (int v = 0; v < kStepVectors; v += 2) {
      const U16 codes = zero_extend(load<HalfBytes>(row + i + v * kFloats));
      const U16 magnitude = codes * left_ & field_;
      seen_ = max(seen_, magnitude);
      const Pair pair = from_halves((I16)(magnitude | (codes * sign_ & 0x8000)));
      values[v] = pair.low;
      values[v + 1] = pair.high;
    }
  }
  FERRULE_INLINE float finish_row() {
    const bool is_finite = !any(seen_ > static_cast<uint16_t>(largest_ * left_));
    seen_ = U16{};
    return is_finite ? rebias_ : kQuietNan;
  }

 private:
  int64_t ahead_;
  uint16_t left_, sign_, field_, largest_;
  float rebias_;
  U16 seen_{};
};

// The same in fewer steps, for the one format that models are shipped in.
class E4M3Reader {
 public:
  FERRULE_INLINE explicit E4M3Reader(int64_t ahead) : ahead_(ahead) {}

  FERRULE_INLINE void read(const char* row, int64_t i, F32 (&values)[kStepVectors]) {
    prefetch<kDotStep>(row + i, ahead_);
    FERRULE_UNROLL
    for (int at = 0; at < kDotStep; at += sizeof(Codes)) {
      seen_ = max(seen_, load<Codes>(row + i + at) & 0x7F);
    }
    FERRULE_UNROLL
    for (int v = 0; v < kStepVectors; v += 2) {
      const I16 codes = sign_extend(load<HalfBytes>(row + i + v * kFloats));
      const Pair pair = from_halves((I16)((U16)codes << 7 & 0xBFFF));
      values[v] = pair.low;
      values[v + 1] = pair.high;
    }
  }
  FERRULE_INLINE float finish_row() {
    U8 wide{};
    store(&wide, seen_);
    seen_ = Codes{};
    return any(wide == 0x7F) ? kQuietNan : 256;
  }

 private:
  using Codes = Vector<uint8_t, (kBytes < kDotStep ? kBytes : kDotStep)>;
  int64_t ahead_;
  Codes seen_{};
};

template <int Rows, typename Reader>
__attribute__((noinline)) void dot_rows(const Dots& dots, const Factors& scales, Reader reader) {
  const auto [weights, x, x_pitch, x_rows, sums, sums_pitch] = dots;
  const int shift = scales.shift;
  for (int64_t j = 0; j < weights.rows; ++j) {
    const char* const row = weights.data + j * weights.pitch;
    const float* const factors = scales.values + j * scales.pitch;
    F32 totals[Rows] = {};
    for (int64_t i = 0; i < weights.count; i += kDotStep) {
      F32 values[kStepVectors];
      reader.read(row, i, values);
      const F32 factor = splat<F32>(factors[i >> shift]);
      FERRULE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const char* const own = x + r * x_pitch + i * sizeof(float);
        F32 sum = values[0] * load<F32>(own);
        FERRULE_UNROLL
        for (int v = 1; v < kStepVectors; ++v) {
          sum = fused(values[v], load<F32>(own + v * kBytes), sum);
        }
        totals[r] = fused(sum, factor, totals[r]);
      }
    }
    const float missing = reader.finish_row();
    FERRULE_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r * sums_pitch + j] += sum_of(totals[r]) * missing;
  }
}

template <typename Reader>
FERRULE_INLINE void dot_with(const Dots& dots, const Factors& scales, const Reader& reader) {
  with_constant<kDotRows>(dots.x_rows, [&](auto rows) { dot_rows<rows>(dots, scales, reader); });
}

inline void dot_floats(const Dots& dots) {
  const float one = 1;
  dot_with(dots, {&one, FastPath::kNone, {}, {}, kPerRow, 0}, FloatReader{});
}

inline void dot_bytes(const Dots& dots, const Coding& coding) {
  const Element& element = coding.element;
  const Source& codes = dots.weights;
  const int64_t ahead = codes.prefetch.address - reinterpret_cast<uintptr_t>(codes.data);
  if (element.exponent_bits == 4) return dot_with(dots, coding.factors, E4M3Reader(ahead));
  dot_with(dots, coding.factors, ByteReader(element, ahead));
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_DOTS_H_

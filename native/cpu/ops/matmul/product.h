// One product of some rows of x with one quantized matrix.
#ifndef FERRULE_CPU_OPS_MATMUL_PRODUCT_H_
#define FERRULE_CPU_OPS_MATMUL_PRODUCT_H_

#include <cstring>

#include "../../runtime/tile_decoder.h"

namespace ferrule::cpu {

constexpr int64_t kFloatBytes = sizeof(float);

struct Product {
  const Primitives& loops;
  FloatType x_type, bias_type, y_type;
  // The weight is `size.rows` rows of this matrix from `first_row` on, times `factor`.
  TileDecoder weight;
  int64_t first_row;
  Extent size;
  float factor;
  Source x;
  // Null without one.
  const char* bias;
  Target y;

  const TypedLoops& typed(FloatType type) const { return loops.typed[static_cast<int>(type)]; }

  // A part of the weight, as the decoder counts it.
  Rectangle tile(int64_t row, int64_t rows, int64_t column, int64_t most_columns) const {
    return {first_row + row, column, rows, std::min(most_columns, size.columns - column)};
  }

  // Rows of x as float32, with zeros up to a whole step.
  void widen_x(const Rectangle& part, Target to) const {
    for (int64_t r = 0; r < part.rows; ++r) {
      float* const line = reinterpret_cast<float*>(below(to, r).data);
      typed(x_type).widen(x.data + (part.row + r) * x.pitch + part.column * bytes_of(x_type),
                          part.columns, line);
      std::fill(line + part.columns, line + align(part.columns, kDotStep), 0.0f);
    }
  }

  // Writes the columns of y from `column` on. `sums` has slack.
  void store(const Source& sums, int64_t column) const {
    thread_local Buffer<float> scratch;
    float* const widened = bias ? scratch.take(sums.count) : nullptr;
    if (bias) typed(bias_type).widen(bias + column * bytes_of(bias_type), sums.count, widened);
    for (int64_t r = 0; r < sums.rows; ++r) {
      typed(y_type).store_sums(reinterpret_cast<const float*>(sums.data + r * sums.pitch),
                               sums.count, factor, widened,
                               below(y, r).data + column * bytes_of(y_type));
    }
  }
};

// The bytes of a row of float32, with an odd number of lines as in `take_rectangle`.
constexpr int64_t float_pitch(int64_t count) {
  return (cdiv(align(count, kDotStep) * kFloatBytes, kCacheLine) | 1) * kCacheLine;
}

inline Target take_floats(Buffer<char>& buffer, int64_t rows, int64_t count) {
  return take_rectangle(buffer, rows, float_pitch(count));
}

inline Target take_zeros(Buffer<char>& buffer, int64_t rows, int64_t count) {
  const Target zeros = take_floats(buffer, rows, count);
  std::memset(zeros.data, 0, rows * zeros.pitch);
  return zeros;
}

// A way to compute a product, in two rounds on the pool. The first brings pieces of x into the form
// that the loops take, and the second computes pieces of y. No sum depends on who computes it.
class Method {
 public:
  virtual ~Method() = default;
  virtual int64_t workspace_bytes() const = 0;
  virtual int64_t x_pieces() const = 0;
  virtual int64_t y_pieces() const = 0;
  virtual void prepare(int64_t piece, char* workspace) const = 0;
  virtual void compute(int64_t piece, const char* workspace) const = 0;
};

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_OPS_MATMUL_PRODUCT_H_

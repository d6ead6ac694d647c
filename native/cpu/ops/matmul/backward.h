// x @ w, which is the gradient of a linear layer to its input. Decoded rows of the weight are
// panels as they lie.
#ifndef FERRULE_CPU_OPS_MATMUL_BACKWARD_H_
#define FERRULE_CPU_OPS_MATMUL_BACKWARD_H_

#include "product.h"

namespace ferrule::cpu {

class Backward final : public Method {
 public:
  explicit Backward(const Product& product)
      : product_(product), slabs_(cdiv(product.size.rows, kDepth)) {}

  int64_t workspace_bytes() const override { return slabs_ * slab_bytes(); }
  int64_t x_pieces() const override { return slabs_; }
  int64_t y_pieces() const override { return cdiv(product_.size.columns, kWidth); }

  void prepare(int64_t slab, char* workspace) const override {
    product_.widen_x({0, slab * kDepth, product_.x.rows, depth_of(slab)},
                     {workspace + slab * slab_bytes(), float_pitch(kDepth)});
  }

  void compute(int64_t piece, const char* workspace) const override {
    thread_local Buffer<char> value_scratch, sum_scratch;
    const int64_t column = piece * kWidth, x_rows = product_.x.rows;
    const int64_t count = std::min(kWidth, product_.size.columns - column);
    const int64_t width = product_.loops.panel_width;
    const Target values = take_floats(value_scratch, kDepth, kWidth);
    const Target sums = take_zeros(sum_scratch, x_rows, kWidth);
    for (int64_t slab = 0; slab < slabs_; ++slab) {
      const int64_t depth = depth_of(slab);
      const Rectangle tile = product_.tile(slab * kDepth, depth, column, count);
      product_.weight.decode(tile, FloatType::kFloat32, values,
                             16 * product_.weight.codes(tile, 0).pitch);
      const Source left{workspace + slab * slab_bytes(), float_pitch(kDepth), x_rows, depth, {}};
      for (int64_t at = 0; at < count; at += width) {
        const Source right{
            values.data + at * kFloatBytes, values.pitch, depth, std::min(width, count - at), {}};
        product_.loops.multiply_floats(
            {left, right, nullptr, {sums.data + at * kFloatBytes, sums.pitch}});
      }
    }
    product_.store(source_of(sums, x_rows, count), column);
  }

 private:
  static constexpr int64_t kDepth = 128, kWidth = kLargestBlock;

  int64_t slab_bytes() const { return product_.x.rows * float_pitch(kDepth); }
  int64_t depth_of(int64_t slab) const {
    return std::min(kDepth, product_.size.rows - slab * kDepth);
  }

  const Product product_;
  const int64_t slabs_;
};

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_OPS_MATMUL_BACKWARD_H_

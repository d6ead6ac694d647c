// x @ w.T for many rows of x. A tile of the weight is decoded into the cache once for all of them.
// x is transposed instead of the weight, so the sums are those of y.T.
#ifndef FERRULE_CPU_OPS_MATMUL_MANY_ROWS_H_
#define FERRULE_CPU_OPS_MATMUL_MANY_ROWS_H_

#include "product.h"

namespace ferrule::cpu {

class ManyRows final : public Method {
 public:
  // Whether it multiplies bfloat16 as it is. That holds a code times a one-byte scale exactly,
  // while a float32 scale must wait for the sum of its cell. The instructions take subnormal
  // numbers as zero.
  static bool works_in_pairs(const Product& product) {
    if (product.x_type != FloatType::kBFloat16 || product.y_type != FloatType::kBFloat16) {
      return false;
    }
    const int64_t cell = product.weight.cell().columns;
    const bool has_long_cells = product.weight.has_tuned_cells() && cell % kLargestBlock == 0;
    return (has_byte_scales(product.weight.scaling()) || has_long_cells) &&
           product.loops.multiply_pairs && product.loops.has_fast_pairs();
  }

  explicit ManyRows(const Product& product)
      : product_(product),
        in_pairs_(works_in_pairs(product)),
        per_word_(in_pairs_ ? 2 : 1),
        scales_wait_(in_pairs_ && !has_byte_scales(product.weight.scaling())),
        width_(product.loops.panel_width),
        words_(cdiv(product.size.columns, per_word_)),
        slab_(scales_wait_ && product.weight.cell().columns != kWhole
                  ? kLargestBlock
                  : per_word_ * std::max(kLargestBlock, kPanelBytes / kFloatBytes / width_)) {}

  int64_t workspace_bytes() const override { return x_pieces() * panel_bytes(); }
  int64_t x_pieces() const override { return cdiv(product_.x.rows, width_); }
  int64_t y_pieces() const override { return cdiv(product_.size.rows, kTileRows); }

  // A panel has a line for each word of a row of x: a float32, or two bfloat16.
  void prepare(int64_t panel, char* workspace) const override {
    thread_local Buffer<char> scratch;
    const Target words = take_zeros(scratch, width_, slab_);
    const Source& x = product_.x;
    const int64_t first = panel * width_, rows = std::min(width_, x.rows - first);
    for (int64_t column = 0; column < x.count; column += slab_) {
      const int64_t count = std::min(slab_, x.count - column);
      if (in_pairs_) {
        product_.loops.copy({x.data + first * x.pitch + 2 * column, x.pitch, rows, 2 * count, {}},
                            words);
        complete_pairs(words, rows, count);
      } else {
        product_.widen_x({first, column, rows, count}, words);
      }
      product_.typed(FloatType::kFloat32)
          .transpose(source_of(words, width_, cdiv(count, per_word_)),
                     {workspace + offset_of(panel, column), width_ * kFloatBytes});
    }
  }

  void compute(int64_t piece, const char* workspace) const override {
    thread_local Buffer<char> value_scratch, sum_scratch, flipped_scratch;
    const int64_t first = piece * kTileRows, rows = std::min(kTileRows, product_.size.rows - first);
    const int64_t x_rows = product_.x.rows;
    const Target values = take_floats(value_scratch, rows, slab_ / per_word_);
    const Target sums = take_zeros(sum_scratch, rows, align(x_rows, width_));
    float factors[kTileRows];
    std::fill(factors, factors + rows, 1.0f);
    const auto multiply =
        in_pairs_ ? product_.loops.multiply_pairs : product_.loops.multiply_floats;
    for (int64_t column = 0; column < product_.size.columns; column += slab_) {
      const Rectangle tile = product_.tile(first, rows, column, slab_);
      decode(tile, values, factors);
      const int64_t depth = cdiv(tile.columns, per_word_);
      for (int64_t panel = 0; panel < x_pieces(); ++panel) {
        const Source right{workspace + offset_of(panel, column),
                           width_ * kFloatBytes,
                           depth,
                           std::min(width_, x_rows - panel * width_),
                           {}};
        multiply({source_of(values, rows, depth),
                  right,
                  factors,
                  {sums.data + panel * width_ * kFloatBytes, sums.pitch}});
      }
    }
    const Target flipped = take_floats(flipped_scratch, x_rows, rows);
    product_.typed(FloatType::kFloat32).transpose(source_of(sums, rows, x_rows), flipped);
    product_.store(source_of(flipped, x_rows, rows), first);
  }

 private:
  // A tile's values and sums stay in the second-level cache, and a slab of a panel in the first.
  static constexpr int64_t kTileRows = 16 * kPanelRows, kPanelBytes = 16 << 10;

  int64_t panel_bytes() const { return align(words_ * width_ * kFloatBytes, kCacheLine); }
  int64_t offset_of(int64_t panel, int64_t column) const {
    return panel * panel_bytes() + column / per_word_ * width_ * kFloatBytes;
  }

  static void complete_pairs(Target values, int64_t rows, int64_t count) {
    for (int64_t r = 0; count % 2 && r < rows; ++r)
      std::memset(below(values, r).data + 2 * count, 0, 2);
  }

  void decode(const Rectangle& tile, Target values, float* factors) const {
    const TileDecoder& weight = product_.weight;
    const FloatType type = in_pairs_ ? FloatType::kBFloat16 : FloatType::kFloat32;
    const int64_t ahead = slab_ / codes_per_byte(weight.scaling().element);
    if (scales_wait_) {
      weight.decode_unscaled(tile, type, values, ahead);
      const auto note = [&](int64_t first, int64_t rows, int64_t, const Factors& found) {
        for (int64_t r = 0; r < rows; ++r) factors[first + r] = found.values[r * found.pitch];
      };
      weight.for_each_scaled_run(tile, nullptr, false, note);
    } else {
      weight.decode(tile, type, values, ahead);
    }
    if (in_pairs_) complete_pairs(values, tile.rows, tile.columns);
  }

  const Product product_;
  const bool in_pairs_;
  const int64_t per_word_;
  const bool scales_wait_;
  // A slab is the columns that are decoded at a time.
  const int64_t width_, words_, slab_;
};

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_OPS_MATMUL_MANY_ROWS_H_

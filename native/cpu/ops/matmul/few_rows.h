// x @ w.T for a few rows of x: the weight streams by once, and is decoded in registers.
#ifndef FERRULE_CPU_OPS_MATMUL_FEW_ROWS_H_
#define FERRULE_CPU_OPS_MATMUL_FEW_ROWS_H_

#include <cmath>

#include "product.h"

namespace ferrule::cpu {

class FewRows final : public Method {
 public:
  enum class Kind { kNibbles, kBytes, kDecoded };

  // kDecoded serves every format and size, by way of a buffer.
  static Kind kind_for(const Product& product) {
    const Scaling& scaling = product.weight.scaling();
    const int64_t columns = product.size.columns, cell = product.weight.cell().columns;
    if (codes_per_byte(scaling.element) == 2) {
      const int64_t step = product.loops.nibble_step;
      return step && columns >= step && has_byte_scales(scaling) ? Kind::kNibbles : Kind::kDecoded;
    }
    const bool fits = columns % kDotStep == 0 && cell % kDotStep == 0;
    return fits && product.weight.has_tuned_cells() ? Kind::kBytes : Kind::kDecoded;
  }

  explicit FewRows(const Product& product)
      : product_(product),
        loops_(product.loops),
        kind_(kind_for(product)),
        x_pitch_(float_pitch(product.size.columns)),
        most_steps_(kind_ == Kind::kNibbles
                        ? kMostTerms * cdiv(product.size.columns, loops_.nibble_step)
                        : 0),
        terms_at_(kDotRows * x_pitch_),
        columns_at_(terms_at_ + most_steps_ * kDotRows * loops_.term_bytes),
        group_bytes_(align(columns_at_ + (most_steps_ + 1) * sizeof(int64_t), kCacheLine)),
        tile_rows_(std::clamp<int64_t>(kTileWeights / x_pitch_ * kFloatBytes / 16 * 16, 16, 128)) {}

  int64_t workspace_bytes() const override { return x_pieces() * group_bytes_; }
  int64_t x_pieces() const override { return cdiv(product_.x.rows, kDotRows); }
  int64_t y_pieces() const override { return cdiv(product_.size.rows, tile_rows_); }

  // A group of rows is held as float32, then as terms, then the count and columns of their steps.
  void prepare(int64_t group, char* workspace) const override {
    char* const own = workspace + group * group_bytes_;
    const int64_t rows = rows_in(group), count = product_.size.columns;
    product_.widen_x({group * kDotRows, 0, rows, count}, {own, x_pitch_});
    int64_t* const steps = reinterpret_cast<int64_t*>(own + columns_at_);
    *steps = 0;
    if (kind_ != Kind::kNibbles) return;
    *steps = loops_.split_into_terms(source_of({own, x_pitch_}, rows, count), tolerance(),
                                     steps + 1, own + terms_at_);
  }

  void compute(int64_t piece, const char* workspace) const override {
    thread_local Buffer<char> scratch;
    const int64_t first = piece * tile_rows_,
                  rows = std::min(tile_rows_, product_.size.rows - first);
    const Target sums = take_zeros(scratch, product_.x.rows, rows);
    if (kind_ == Kind::kDecoded) {
      add_decoded(first, rows, workspace, 0, x_pieces(), sums);
    } else {
      for (int64_t group = 0; group < x_pieces(); ++group) {
        const Dots dots = dots_for(group, workspace, sums);
        const bool ran =
            kind_ == Kind::kBytes ? add_bytes(first, rows, dots) : add_nibbles(first, rows, dots);
        if (ran && are_finite(dots, rows)) continue;
        // The fast loops only notice NaN and infinity, and do not carry them rightly.
        std::memset(dots.sums, 0, dots.x_rows * sums.pitch);
        add_decoded(first, rows, workspace, group, group + 1, sums);
      }
    }
    product_.store(source_of(sums, product_.x.rows, rows), first);
  }

 private:
  // A tile's codes stay in the second-level cache, and a segment of x in the first.
  static constexpr int64_t kTileWeights = 256 << 10, kSegmentBytes = 20 << 10;
  static constexpr int64_t kPrefetchBytes = 4096;

  int64_t rows_in(int64_t group) const {
    return std::min<int64_t>(kDotRows, product_.x.rows - group * kDotRows);
  }

  // What a value of x may be off by, as a share of a typical maximum. y's rounding is far larger.
  float tolerance() const {
    if (product_.y_type == FloatType::kFloat32) return 0x1p-24f;
    return product_.y_type == FloatType::kFloat16 ? 0x1p-14f : 0x1p-12f;
  }

  Dots dots_for(int64_t group, const char* workspace, Target sums) const {
    return {{},
            workspace + group * group_bytes_,
            x_pitch_,
            rows_in(group),
            reinterpret_cast<float*>(below(sums, group * kDotRows).data),
            sums.pitch / kFloatBytes};
  }

  static bool are_finite(const Dots& dots, int64_t count) {
    for (int64_t r = 0; r < dots.x_rows; ++r) {
      const float* const line = dots.sums + r * dots.sums_pitch;
      if (!std::all_of(line, line + count, [](float sum) { return std::isfinite(sum); })) {
        return false;
      }
    }
    return true;
  }

  // The same columns, enough rows later that `bytes` of each make up the distance.
  int64_t ahead(int64_t bytes) const {
    const int64_t pitch = product_.size.columns / codes_per_byte(product_.weight.scaling().element);
    return cdiv(kPrefetchBytes, bytes) * pitch;
  }

  bool add_nibbles(int64_t first, int64_t rows, Dots dots) const {
    const int64_t* const steps = reinterpret_cast<const int64_t*>(dots.x + columns_at_);
    const int64_t count = *steps, step_bytes = dots.x_rows * loops_.term_bytes;
    if (count == 0) return false;
    const int64_t length = cdiv(count, cdiv(count * step_bytes, kSegmentBytes));
    const Rectangle tile = product_.tile(first, rows, 0, product_.size.columns);
    const Source scales = product_.weight.scale_bytes(tile);
    dots.weights = product_.weight.codes(tile, ahead(length * loops_.nibble_step / 2));
    dots.x += terms_at_;
    for (int64_t step = 0; step < count; step += length, dots.x += length * step_bytes) {
      dots.weights.count = std::min(length, count - step);
      loops_.dot_nibbles(dots, scales, product_.weight.scaling().scale_type, steps + 1 + step);
    }
    return true;
  }

  bool add_bytes(int64_t first, int64_t rows, const Dots& dots) const {
    const int64_t columns = product_.size.columns;
    const int64_t width = even_width(columns, kSegmentBytes / kFloatBytes / dots.x_rows);
    for (int64_t column = 0; column < columns; column += width) {
      const Rectangle tile = product_.tile(first, rows, column, width);
      const Source codes = product_.weight.codes(tile, ahead(width));
      const auto run = [&](int64_t row, int64_t height, int64_t count, const Factors& factors) {
        loops_.dot_bytes({part_of(codes, row, height, count), dots.x + column * kFloatBytes,
                          dots.x_pitch, dots.x_rows, dots.sums + row, dots.sums_pitch},
                         {product_.weight.scaling().element, factors, false});
      };
      product_.weight.for_each_scaled_run(tile, nullptr, false, run);
    }
    return true;
  }

  void add_decoded(int64_t first, int64_t rows, const char* workspace, int64_t first_group,
                   int64_t end_group, Target sums) const {
    constexpr int64_t kHeight = 8, kWidth = 512;
    thread_local Buffer<char> scratch;
    const Target values = take_floats(scratch, kHeight, kWidth);
    for (int64_t row = 0; row < rows; row += kHeight) {
      for (int64_t column = 0; column < product_.size.columns; column += kWidth) {
        const Rectangle tile =
            product_.tile(first + row, std::min(kHeight, rows - row), column, kWidth);
        product_.weight.decode(tile, FloatType::kFloat32, values, ahead(kPrefetchBytes / kHeight));
        const int64_t count = align(tile.columns, kDotStep);
        for (int64_t r = 0; count > tile.columns && r < tile.rows; ++r) {
          float* const line = reinterpret_cast<float*>(below(values, r).data);
          std::fill(line + tile.columns, line + count, 0.0f);
        }
        for (int64_t group = first_group; group < end_group; ++group) {
          Dots dots = dots_for(group, workspace, sums);
          dots.weights = source_of(values, tile.rows, count);
          dots.x += column * kFloatBytes;
          dots.sums += row;
          loops_.dot_floats(dots);
        }
      }
    }
  }

  const Product product_;
  const Primitives& loops_;
  const Kind kind_;
  const int64_t x_pitch_, most_steps_, terms_at_, columns_at_, group_bytes_, tile_rows_;
};

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_OPS_MATMUL_FEW_ROWS_H_

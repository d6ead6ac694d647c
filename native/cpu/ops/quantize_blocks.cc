// Quantizes to float32 scales for blocks of any size, and searches those scales if asked to. One
// pass chooses all scales, and a second encodes.
//
// Rounding to FP8 changes a value by a fraction that depends only on the significands of the value
// and of the scale. So the search finds the error of all 128 scales of 8 significant bits, from the
// default one to twice it, without trying them:
//
// 1. The block's squares are summed by the first 7 bits of each value's fraction, and the 128 sums
//    are rounded to whole shares of 4000.
// 2. A table has the squared relative error for each pair of significands, in whole 4000ths of the
//    largest. A float16 or float32 value counts as the middle of its bin.
// 3. The significand with the least product of shares and errors wins, and the smallest on a tie.
//    The scale is the first number with that significand from the default scale up.
// 4. Values are divided by the scale, and cast.
//
// A block keeps the default if it holds NaN, Inf or only zeros, if its scale is at most 2^-60 or
// its squares overflow, or if `scale_dtype` cannot hold the winner. The table ignores FP8's
// subnormals, so a rare block comes out slightly worse than by default.
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "../runtime/noise.h"
#include "../runtime/scale_grid.h"

namespace ferrule::cpu {
namespace {

// Shares and errors are whole numbers up to this, so that their products add up exactly in float32
// and in any order.
constexpr double kUnits = 4000;
constexpr int kSignificandShift = 16;
constexpr int64_t kBlocksAtOnce = 64, kSegment = 1024;

uint32_t float_bits(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof(bits));
  return bits;
}

float float_from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

// The squared relative error of rounding, by the value's significand and then the scale's.
std::vector<float> rounding_errors(const Element& element, FloatType type) {
  // A value of a finer type counts as the middle of its bin.
  const double offset = type == FloatType::kBFloat16 ? 0 : 0.5;
  std::vector<double> errors;
  for (int value = 0; value < kSignificands; ++value) {
    for (int scale = 0; scale < kSignificands; ++scale) {
      int exponent;
      const double ratio = (kSignificands + value + offset) / (kSignificands + scale);
      const double steps = std::frexp(ratio, &exponent) * (2 << element.mantissa_bits);
      const double miss = std::nearbyint(steps) / steps - 1;
      errors.push_back(miss * miss);
    }
  }
  const double factor = kUnits / *std::max_element(errors.begin(), errors.end());
  std::vector<float> table;
  for (const double error : errors) table.push_back(std::nearbyint(error * factor));
  return table;
}

// The scale with the least of `errors`, from `least`, which saturates nothing, to twice that.
float best_scale(const float* errors, float least, FloatType scale_dtype) {
  // A block of zeros has no shares, and far from 1 the squares leave float32's range.
  if (!std::isfinite(errors[0]) || !(least > 0x1p-60f)) return least;
  const uint32_t significand = std::min_element(errors, errors + kSignificands) - errors;
  float found =
      float_from_bits((float_bits(least) & 0xFF800000) | significand << kSignificandShift);
  if (found < least) found *= 2;
  const float steps = found * 0x1p24f;
  const bool is_float16 = found <= 65504 && std::floor(steps) == steps;
  return scale_dtype != FloatType::kFloat16 || is_float16 ? found : least;
}

// One direction of one call.
class BlockQuantizer {
 public:
  BlockQuantizer(const Call& call, FloatType type, const Scaling& scaling, const Storage& storage,
                 const float* error_table)
      : call_(call),
        typed_(call.typed(type)),
        scaling_(scaling),
        storage_(storage),
        error_table_(error_table),
        x_(call.arrays[0]),
        block_{storage.block.rows == kWhole ? std::max<int64_t>(x_.rows, 1) : storage.block.rows,
               storage.block.columns == kWhole ? std::max<int64_t>(x_.columns, 1)
                                               : storage.block.columns} {}

  void run(const Array& data, const Array& scales, const Noise* noise) {
    const ScaleGrid grid(call_.loops, storage_, {x_.rows, x_.columns}, scales);
    cells_ = grid.cells();
    factors_.resize(cells_.rows * cells_.columns);
    grid.clear_padding();
    const int64_t across = std::clamp<int64_t>(cells_.columns, 1, kBlocksAtOnce);
    const Extent group{kBlocksAtOnce / across, across};
    const int64_t groups_across = cdiv(cells_.columns, across);
    parallel_for(cdiv(cells_.rows, group.rows) * groups_across,
                 cdiv(kGrain / 4, kBlocksAtOnce * block_.rows * block_.columns),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t i = begin; i < end; ++i) {
                     const int64_t row = i / groups_across * group.rows;
                     const int64_t column = i % groups_across * across;
                     choose_scales({row, column, std::min(group.rows, cells_.rows - row),
                                    std::min(across, cells_.columns - column)},
                                   grid);
                   }
                 });
    for_each_tile({x_.rows, x_.columns}, {kLargestBlock, kSegment},
                  [&](Rectangle tile, Rectangle) { encode(tile, data, noise); });
  }

 private:
  // Calls `body(values, count, cell)` for the part of each row that lies in one of `cells`, in
  // row-major order. A long part comes in several pieces.
  template <typename Body>
  void for_each_segment(const Rectangle& cells, const Body& body) const {
    const int64_t top = cells.row * block_.rows, left = cells.column * block_.columns;
    const int64_t bottom = std::min(x_.rows, top + cells.rows * block_.rows);
    const int64_t right = std::min(x_.columns, left + cells.columns * block_.columns);
    alignas(kCacheLine) float values[kSegment + kSlack];
    for (int64_t row = top; row < bottom; ++row) {
      for (int64_t at = left; at < right; at += kSegment) {
        const int64_t count = std::min(kSegment, right - at);
        typed_.widen(place(x_, row, at).data, count, values);
        int64_t cell = (row - top) / block_.rows * cells.columns + (at - left) / block_.columns;
        int64_t length = block_.columns - (at - left) % block_.columns;
        for (int64_t done = 0; done < count; done += length, length = block_.columns) {
          body(values + done, std::min(length, count - done), cell++);
        }
      }
    }
  }

  void choose_scales(const Rectangle& cells, const ScaleGrid& grid) {
    thread_local Buffer<double> energy_buffer;
    thread_local Buffer<char> scale_buffer;
    const int64_t count = cells.size();
    double* const energies = energy_buffer.take(count * kSignificands);
    if (error_table_) std::fill_n(energies, count * kSignificands, 0.0);
    float maxima[kBlocksAtOnce + kSlack] = {}, multipliers[kBlocksAtOnce + kSlack];
    const auto amax = call_.typed(FloatType::kFloat32).amax;
    for_each_segment(cells, [&](const float* values, int64_t length, int64_t cell) {
      const float largest = length == 1 ? std::fabs(values[0]) : amax(values, length);
      if (largest > maxima[cell]) maxima[cell] = largest;
      double* const energy = energies + cell * kSignificands;
      for (int64_t i = 0; error_table_ && i < length; ++i) {
        energy[(float_bits(values[i]) >> kSignificandShift) % kSignificands] +=
            values[i] * values[i];
      }
    });

    uint32_t scales[kBlocksAtOnce + kSlack];
    call_.loops.choose_scales(scaling_, maxima, count, scales, multipliers);
    if (error_table_) search(energies, count, scales);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = cells.row + i / cells.columns, column = cells.column + i % cells.columns;
      factors_[row * cells_.columns + column] =
          error_table_ ? float_from_bits(scales[i]) : multipliers[i];
    }
    char* const stored = grid.take_scratch(scale_buffer, cells);
    std::memcpy(stored, scales, count * sizeof(float));
    grid.write(cells, stored);
  }

  void search(const double* energies, int64_t count, uint32_t* scales) const {
    for (int64_t first = 0; first < count; first += kPricedAtOnce) {
      const int64_t blocks = std::min<int64_t>(kPricedAtOnce, count - first);
      alignas(kCacheLine) float shares[kPricedAtOnce][kSignificands] = {};
      alignas(kCacheLine) float errors[kPricedAtOnce][kSignificands];
      for (int64_t k = 0; k < blocks; ++k) {
        const double* const energy = energies + (first + k) * kSignificands;
        const double factor = kUnits / std::accumulate(energy, energy + kSignificands, 0.0);
        // Adding this leaves no bits below the units.
        constexpr double kRounder = 0x1p52;
        for (int i = 0; i < kSignificands; ++i) {
          shares[k][i] = static_cast<float>(energy[i] * factor + kRounder - kRounder);
        }
      }
      call_.loops.candidate_errors(shares[0], error_table_, errors[0]);
      for (int64_t k = 0; k < blocks; ++k) {
        const float least = float_from_bits(scales[first + k]);
        scales[first + k] = float_bits(best_scale(errors[k], least, scaling_.scale_dtype));
      }
    }
  }

  void encode(const Rectangle& tile, const Array& data, const Noise* noise) const {
    thread_local Buffer<char> code_buffer;
    const Target codes = storage_.transposed ? take_rectangle(code_buffer, tile.rows, tile.columns)
                                             : place(data, tile.row, tile.column);
    alignas(kCacheLine) float factors[kSegment + kSlack] = {}, values[kSegment + kSlack];
    const float one[kSlack] = {1};
    for (int64_t i = 0; i < tile.rows; ++i) {
      const int64_t row = tile.row + i;
      if (i == 0 || row % block_.rows == 0) {
        call_.loops.repeat(factors_.data() + row / block_.rows * cells_.columns, block_.columns,
                           tile.column, tile.columns, factors);
      }
      const Noise own = noise ? noise_at(*noise, row * x_.columns + tile.column) : Noise{};
      Source source = source_of(place(x_, row, tile.column), 1, tile.columns);
      Coding coding{scaling_.element, {factors, FastPath::kNone, {}, {}, kPerElement, 0}, false};
      const TypedLoops* loops = &typed_;
      if (error_table_) {
        // A searched scale has no exact reciprocal, and a product would break ties another way.
        typed_.widen(source.data, tile.columns, values);
        call_.loops.divide(values, factors, tile.columns);
        source.data = reinterpret_cast<const char*>(values);
        coding.factors = {one, FastPath::kNone, {}, {}, kPerRow, 0};
        loops = &call_.typed(FloatType::kFloat32);
      }
      loops->encode(source, coding, noise ? &own : nullptr, below(codes, i));
    }
    if (storage_.transposed) {
      call_.loops.transpose(source_of(codes, tile.rows, tile.columns),
                            place(data, tile.column, tile.row), false);
    }
  }

  const Call& call_;
  const TypedLoops& typed_;
  const Scaling& scaling_;
  const Storage& storage_;
  const float* const error_table_;  // Null without a search.
  const Array& x_;
  const Extent block_;
  Extent cells_{};
  // For each block, its multiplier, or after a search its scale.
  std::vector<float> factors_;
};

struct QuantizeBlocks {
  explicit QuantizeBlocks(const Options& options)
      : type(options.float_type("T")),
        scaling(options.format_and_rule()),
        stochastic(options.flag("stochastic")),
        storages(options.storages("storages")) {
    if (scaling.rule == Rule::kSearch) error_table = rounding_errors(scaling.element, type);
  }

  void operator()(const Call& call) const {
    const Noise noise = stochastic ? noise_of(call.arrays[1], call.arrays[0]) : Noise{};
    const Array* outputs = call.arrays + (stochastic ? 2 : 1);
    for (const Storage& storage : storages) {
      BlockQuantizer(call, type, scaling, storage, error_table.empty() ? nullptr : &error_table[0])
          .run(outputs[0], outputs[1], stochastic ? &noise : nullptr);
      outputs += 2;
    }
  }

  FloatType type;
  Scaling scaling;
  bool stochastic;
  std::vector<Storage> storages;
  std::vector<float> error_table;
};

FERRULE_CPU_OPERATION(quantize_blocks, QuantizeBlocks);

}  // namespace
}  // namespace ferrule::cpu

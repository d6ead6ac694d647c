// Quantizes tile by tile. A tile is read in strips that stay in the cache while each direction
// takes its maxima, chooses its scales and encodes. Transposed codes and all block scales wait in
// the thread's own buffers until the tile is done, and then leave in long runs.
#include <cstring>
#include <vector>

#include "../runtime/factors.h"
#include "../runtime/noise.h"
#include "../runtime/scale_grid.h"
#include "quantize/line_maxima.h"
#include "quantize/tiling.h"

namespace ferrule::cpu {
namespace {

// The processor follows this many rows by itself.
constexpr int64_t kRowsAtOnce = 8;

// A large output would only push the input out of the cache.
bool is_streamed(const Array& data) { return size_of(data) >= 4 << 20; }

// The first tiles of all threads reach every page of a transposed output in the same order. If the
// pages are new, each thread would then clear each of them.
void touch_pages(const Array& data) {
  constexpr int64_t kPage = 4096, kHugePage = 2 << 20;
  for_each_tile({1, size_of(data)}, {1, kHugePage}, [&](Rectangle part, Rectangle) {
    for (int64_t at = 0; at < part.columns; at += kPage) data.data[part.column + at] = 0;
  });
}

struct Quantize {
  explicit Quantize(const Options& options)
      : type(options.float_type("T")),
        scaling(options.format_and_rule()),
        stochastic(options.flag("stochastic")),
        hadamard(options.flag("hadamard")),
        storages(options.storages("storages")) {}

  // Whether it is worth looking for multipliers that are powers of two.
  bool may_have_powers() const {
    return type == FloatType::kBFloat16 && !stochastic &&
           (scaling.scale_type == ScaleType::kE8M0 || !scaling.has_blocks || scaling.pow2);
  }

  void operator()(const Call& call) const;

  FloatType type;
  Scaling scaling;
  bool stochastic, hadamard;
  std::vector<Storage> storages;
};

struct Output {
  const Storage* storage;
  Array data;
  ScaleGrid grid;
  // After a Hadamard transform, the two directions differ in their tensor scale.
  Scaling scaling;
  // The multipliers of blocks that span an axis, or null where each strip chooses its own.
  const float* given;
  std::vector<float> line_factors;
};

struct EncodeScratch {
  Buffer<float> maxima, column_maxima, multipliers;
  Buffer<uint32_t> scales;
  Buffer<char> tile_scales[2], codes, transformed;
  FactorScratch factors;
};

class Quantizer {
 public:
  Quantizer(const Quantize& operation, const Call& call)
      : call_(call),
        loops_(call.loops),
        typed_(call.typed(operation.type)),
        scaling_(operation.scaling),
        x_(call.arrays[0]),
        per_byte_(codes_per_byte(scaling_.element)),
        scale_bytes_(has_byte_scales(scaling_) ? 1 : sizeof(float)),
        directions_(operation.storages.size()),
        stochastic_(operation.stochastic),
        hadamard_(operation.hadamard),
        prepare_(operation.may_have_powers() ? loops_.prepare_encoding : nullptr) {
    const Array* next = read_inputs(call.arrays + 1);
    for (int i = 0; i < directions_; ++i) {
      Output& output = outputs_[i];
      output.storage = &operation.storages[i];
      output.data = *next++;
      output.given = multiplier_;
      if (!scaling_.has_blocks) continue;
      output.given = nullptr;
      output.grid = ScaleGrid(loops_, *output.storage, {x_.rows, x_.columns}, *next++);
    }
    const Storage& last = *outputs_[directions_ - 1].storage;
    shares_codes_ = directions_ == 2 && last.block.rows == last.block.columns;
    tiling_ = choose_tiling(x_, scaling_, last);
    if (tiling_.is_flat) {
      x_ = flattened(x_);
      outputs_[0].data = flattened(outputs_[0].data);
    }
  }

  void run() {
    if (scaling_.has_blocks) {
      for (int i = 0; i < directions_; ++i) outputs_[i].grid.clear_padding();
      scale_whole_lines();
    }
    if (const Output& last = outputs_[directions_ - 1];
        last.storage->transposed && is_streamed(last.data)) {
      touch_pages(last.data);
    }
    for_each_tile(
        {x_.rows, x_.columns}, tiling_.tile,
        [this](const Rectangle& tile, const Rectangle& next) { quantize_tile(tile, next); });
    if (scaling_.rule == Rule::kDelayed) {
      *floats(call_.arrays[call_.count - 2]) = 1 / multiplier_[0];
      *floats(call_.arrays[call_.count - 1]) = amax_;
    }
  }

 private:
  const Array* read_inputs(const Array* next) {
    if (has_one_scale(scaling_)) multiplier_[0] = *floats(*next++);
    float amax = 0;
    for (int i = 0; i < directions_; ++i) {
      Scaling& scaling = outputs_[i].scaling = scaling_;
      if (!has_tensor_scale(scaling)) continue;
      if (i == 0 || hadamard_) amax = *floats(*next++);
      const float multiplier = global_multiplier(scaling, amax);
      scaling.tensor = amax;
      scaling.to_scale = multiplier * (1 / scaling.element.max);
      scaling.global_scale = 1 / multiplier;
    }
    if (stochastic_) noise_ = noise_of(*next++, x_);
    return next;
  }

  // Blocks that are whole rows or columns get their scales before any tile.
  void scale_whole_lines() {
    float* maxima[2] = {};  // Of rows, and of columns.
    for (int i = 0; i < directions_ && !tiling_.holds_whole_rows; ++i) {
      Output& output = outputs_[i];
      const Extent block = output.storage->block, cells = output.grid.cells();
      if (block.rows != kWhole && block.columns != kWhole) continue;
      output.line_factors.resize(cells.rows * cells.columns + kSlack);
      output.given = maxima[block.rows == kWhole] = output.line_factors.data();
    }
    if (!maxima[0] && !maxima[1]) return;
    line_maxima(typed_, x_, maxima[0], maxima[1]);
    for (int i = 0; i < directions_; ++i) {
      Output& output = outputs_[i];
      const Extent cells = output.grid.cells();
      float* const values = output.line_factors.data();
      std::vector<uint32_t> scales(output.line_factors.size());
      loops_.choose_scales(scaling_, values, cells.rows * cells.columns, scales.data(), values);
      output.grid.write({0, 0, cells.rows, cells.columns}, reinterpret_cast<char*>(scales.data()));
    }
  }

  void quantize_tile(const Rectangle& tile, const Rectangle& next) {
    thread_local EncodeScratch own;
    EncodeScratch& scratch = own;
    const Output& last = outputs_[directions_ - 1];
    const bool transposed = last.storage->transposed;
    const Target codes =
        transposed ? take_rectangle(scratch.codes, tile.rows / per_byte_ + tiling_.strip_rows,
                                    tile.columns)
                   : Target{};
    const int first_encoded = directions_ - encodings();
    char* scales[2] = {};
    for (int i = first_encoded; i < directions_; ++i) {
      if (outputs_[i].given) continue;
      // Shared scales go to both grids, and the colwise one is then the transposed one.
      scales[i] = outputs_[i].grid.take_scratch(scratch.tile_scales[i],
                                                cells_of(tile, outputs_[i].storage->block));
    }

    for (int64_t first = 0; first < tile.rows; first += tiling_.strip_rows) {
      const Rectangle strip = tile.strip(first, tiling_.strip_rows);
      Source x = source_of(place(x_, strip.row, strip.column), strip.rows, strip.columns);
      if (tiling_.takes_column_maxima && !hadamard_) take_column_maxima(x, scratch);
      const bool is_last = first + tiling_.strip_rows >= tile.rows;
      const Rectangle ahead =
          is_last ? next : tile.strip(first + tiling_.strip_rows, tiling_.strip_rows);
      const Target strip_codes = below(codes, first / per_byte_);
      if (scaling_.rule == Rule::kDelayed) raise_to(amax_, amax_of(x, scratch));
      for (int i = first_encoded; i < directions_; ++i) {
        const Output& output = outputs_[i];
        const Extent block = output.storage->block;
        if (hadamard_ && &output == &last) x = transformed(x, scratch);
        const Rectangle blocks = cells_of(strip, block);
        const int64_t done = (blocks.row - cells_of(tile, block).row) * blocks.columns;
        const float* const multipliers =
            output.given ? output.given + blocks.row + blocks.column
                         : scale_strip(x, output, blocks, scratch, scales[i] + done * scale_bytes_);
        const Factors factors =
            scratch.factors.prepare(prepare_, scaling_.element, block, multipliers, blocks.size());
        encode({x.data, x.pitch, x.rows, x.count, prefetch_for(ahead, i - first_encoded)}, strip,
               output, factors, output.storage->transposed ? strip_codes : place_of(output, strip));
      }
      if (transposed) pack_strip(strip_codes, strip);
    }

    if (shares_codes_) scales[0] = scales[1];
    if (transposed) write_transposed(codes, tile, last.data);
    for (int i = 0; i < directions_; ++i) {
      if (!scales[i]) continue;
      outputs_[i].grid.write_blocks(cells_of(tile, outputs_[i].storage->block), scales[i]);
    }
  }

  float* zeroed_column_maxima(int64_t count, EncodeScratch& scratch) const {
    float* const columns = scratch.column_maxima.take(count);
    std::fill_n(columns, count, 0.0f);
    return columns;
  }

  void take_column_maxima(const Source& x, EncodeScratch& scratch) const {
    float* const columns = zeroed_column_maxima(x.count, scratch);
    for (int64_t row = 0; row < x.rows; row += kRowsAtOnce) {
      typed_.column_maxima(part_of(x, row, std::min(kRowsAtOnce, x.rows - row), x.count), columns);
    }
  }

  // A strip's Hadamard transform. The maxima of its columns are left in the scratch too.
  Source transformed(const Source& x, EncodeScratch& scratch) const {
    float* const columns = zeroed_column_maxima(x.count, scratch);
    const Target to =
        take_rectangle(scratch.transformed, x.rows, align(x.count, kSlack) * x_.item_bytes);
    for (int64_t row = 0; row < x.rows; row += kHadamardRows) {
      typed_.hadamard(part_of(x, row, kHadamardRows, x.count), columns, below(to, row));
    }
    return source_of(to, x.rows, x.count);
  }

  // A direction that shares the codes of the last one needs no encoding of its own.
  int encodings() const { return shares_codes_ ? 1 : directions_; }

  // Two encodings prefetch half of each row each, so that memory is never idle.
  Prefetch prefetch_for(const Rectangle& strip, int encoding) const {
    const int64_t first = strip.row * x_.columns + strip.column + encoding * strip.columns / 2;
    return {reinterpret_cast<uintptr_t>(x_.data) + first * x_.item_bytes,
            x_.columns * x_.item_bytes, encodings() - 1};
  }

  Target place_of(const Output& output, const Rectangle& area) const {
    return place(output.data, area.row, area.column / per_byte_);
  }

  float amax_of(const Source& x, EncodeScratch& scratch) const {
    if (!tiling_.takes_column_maxima) return typed_.amax(x.data, x.count);
    return call_.typed(FloatType::kFloat32).amax(scratch.column_maxima.take(x.count), x.count);
  }

  // Stores the scales of a strip's blocks, and returns their multipliers.
  const float* scale_strip(const Source& x, const Output& output, const Rectangle& blocks,
                           EncodeScratch& scratch, char* stored) const {
    const Extent block = output.storage->block;
    const int64_t count = blocks.size();
    const float* const maxima = maxima_of(x, block, count, scratch);
    float* const multipliers = scratch.multipliers.take(count);
    uint32_t* const scales = scratch.scales.take(count);
    loops_.choose_scales(output.scaling, maxima, count, scales, multipliers);
    if (scaling_.rule == Rule::kSearch) search(x, output, maxima, scales, multipliers);
    if (scale_bytes_ == 1) {
      loops_.narrow_scales(scales, count, stored);
    } else {
      std::memcpy(stored, scales, count * sizeof(float));
    }
    return multipliers;
  }

  // Calls `body(line, length, first_block)` for each row, or once if the rows are one run of
  // blocks.
  template <typename Body>
  void for_each_line(const Source& x, int64_t width, const Body& body) const {
    const int64_t across = cells_along(x.count, width);
    if (x.count * x_.item_bytes == x.pitch && across * width == x.count) {
      return body(x.data, x.rows * x.count, 0);
    }
    for (int64_t row = 0; row < x.rows; ++row) body(x.data + row * x.pitch, x.count, row * across);
  }

  const float* maxima_of(const Source& x, Extent block, int64_t count,
                         EncodeScratch& scratch) const {
    float* const maxima = scratch.maxima.take(count);
    if (block.rows != 1) {
      const float* const columns = scratch.column_maxima.take(x.count);
      if (block.columns == 1) return columns;
      call_.typed(FloatType::kFloat32).block_maxima(columns, x.count, block.columns, maxima);
      return maxima;
    }
    for_each_line(x, block.columns, [&](const char* line, int64_t length, int64_t at) {
      if (block.columns == kWhole) {
        maxima[at] = typed_.amax(line, length);
      } else {
        typed_.block_maxima(line, length, block.columns, maxima + at);
      }
    });
    return maxima;
  }

  void search(const Source& x, const Output& output, const float* maxima, uint32_t* scales,
              float* multipliers) const {
    const Extent block = output.storage->block;
    if (block.rows != 1) {
      return typed_.search_columns(output.scaling, x, block.columns != 1, maxima, scales,
                                   multipliers);
    }
    for_each_line(x, block.columns, [&](const char* line, int64_t length, int64_t at) {
      typed_.search_blocks(output.scaling, line, length, block.columns, maxima + at, scales + at,
                           multipliers + at);
    });
  }

  void encode(const Source& x, const Rectangle& strip, const Output& output, const Factors& all,
              Target codes) const {
    const bool in_place = !output.storage->transposed;
    const auto run = [&](int64_t first, int64_t rows, int64_t count, Factors factors) {
      const Noise noise = noise_at(noise_, (strip.row + first) * x_.columns + strip.column);
      typed_.encode(part_of(x, first, rows, count),
                    {scaling_.element, factors, in_place && per_byte_ == 2},
                    stochastic_ ? &noise : nullptr, below(codes, first));
    };
    for_each_run(strip, output.storage->block, all, in_place && x.count == x_.columns, run);
  }

  // Gives a strip's codes to the direction that shares them, and readies them for transposing.
  void pack_strip(Target codes, const Rectangle& strip) const {
    const Source source = source_of(codes, strip.rows, strip.columns);
    const auto put = per_byte_ == 2 ? loops_.pack_columns : loops_.copy;
    if (shares_codes_) put(source, place_of(outputs_[0], strip));
    if (per_byte_ == 2) loops_.pack_rows(source, codes);
  }

  void write_transposed(Target codes, const Rectangle& tile, const Array& data) const {
    loops_.transpose(source_of(codes, tile.rows / per_byte_, tile.columns),
                     place(data, tile.column, tile.row / per_byte_), is_streamed(data));
  }

  const Call& call_;
  const Primitives& loops_;
  const TypedLoops& typed_;
  const Scaling& scaling_;
  Array x_;
  const int64_t per_byte_, scale_bytes_;
  const int directions_;
  const bool stochastic_, hadamard_;
  const Prepare prepare_;
  Output outputs_[2];
  float multiplier_[kSlack] = {1}, amax_ = 0;
  Noise noise_{};
  Tiling tiling_;
  // Whether both directions have the same blocks, and so the same codes.
  bool shares_codes_;
};

void Quantize::operator()(const Call& call) const { Quantizer(*this, call).run(); }

FERRULE_CPU_OPERATION(quantize, Quantize);

}  // namespace
}  // namespace ferrule::cpu

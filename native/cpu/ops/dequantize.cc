// Dequantizes tile by tile. Transposed codes are decoded as they lie, into the thread's own buffer,
// and their values are transposed on the way out.

#include "../runtime/factors.h"
#include "../runtime/scale_grid.h"

namespace ferrule::cpu {
namespace {

constexpr int64_t kTileElements = 16 << 10;
// A transposed tile is this long each way, so that its values fit in the second-level cache.
constexpr int64_t kTransposeTile = 256;

struct DecodeScratch {
  Buffer<char> scales, values;
  Buffer<float> scale_values;
  FactorScratch factors;
};

// The storage with rows and columns as they are stored.
Storage as_stored(Storage storage) {
  if (!storage.transposed) return storage;
  std::swap(storage.block.rows, storage.block.columns);
  std::swap(storage.cell.rows, storage.cell.columns);
  storage.scale_transposed = !storage.scale_transposed;
  return storage;
}

// Whether the loops can find an element's scale by a shift, and tiles hold whole cells.
bool has_tuned_cells(const Storage& stored) {
  const auto fits = [](int64_t extent) { return extent == kWhole || kLargestBlock % extent == 0; };
  const auto [rows, columns] = stored.cell;
  return fits(rows) && fits(columns) && (columns <= 1 ? rows != columns || !rows : columns >= 16);
}

struct Dequantize {
  explicit Dequantize(const Options& options)
      : type(options.float_type("output")),
        scaling(options.format("format")),
        storage(as_stored(options.storage("storage"))) {
    if (!has_tensor_scale(scaling)) return;
    scaling.tensor_scale =
        options.choice<TensorScale>("tensor_scale", {{"amax", TensorScale::kAmax},
                                                     {"factor", TensorScale::kFactor},
                                                     {"divisor", TensorScale::kDivisor}});
  }

  void operator()(const Call& call) const;

  FloatType type;
  Scaling scaling;
  Storage storage;
};

class Dequantizer {
 public:
  Dequantizer(const Dequantize& operation, const Call& call)
      : type_(operation.type),
        loops_(call.loops),
        typed_(call.typed(type_)),
        storage_(operation.storage),
        scaling_(operation.scaling),
        data_(call.arrays[0]),
        y_(call.arrays[call.count - 1]),
        per_byte_(codes_per_byte(scaling_.element)) {
    if (!scaling_.has_blocks && !storage_.transposed) {
      data_ = flattened(data_);
      y_ = flattened(y_);
    }
    matrix_ = {data_.rows, data_.columns * per_byte_};
    if (scaling_.has_blocks) {
      grid_ = ScaleGrid(loops_, storage_, matrix_, call.arrays[1]);
    } else if (has_one_scale(scaling_)) {
      tensor_scale_[0] = *floats(call.arrays[1]);
    }
    if (has_tensor_scale(scaling_)) scaling_.tensor = *floats(call.arrays[2]);
  }

  void run() const {
    if (!has_tuned_cells(storage_)) {
      return for_each_tile(matrix_, {kLargestBlock, kTransposeTile},
                           [this](Rectangle tile, Rectangle) { do_tile_by_rows(tile); });
    }
    if (!storage_.transposed) {
      return for_each_tile(matrix_, tile_size(),
                           [this](Rectangle tile, Rectangle) { do_tile(tile); });
    }
    // Threads then have pages of y to themselves.
    const Extent size{kTransposeTile, even_width(y_.columns, kTransposeTile)};
    for_each_tile({y_.rows, y_.columns}, size,
                  [this](Rectangle tile, Rectangle) { do_tile(flipped(tile)); });
  }

 private:
  Extent tile_size() const {
    if (!scaling_.has_blocks) return {1, 4 * kTileElements};
    const int64_t width = even_width(matrix_.columns, kTileElements);
    if (storage_.cell.rows != 1)
      return {kLargestBlock, even_width(matrix_.columns, kTileElements / 4)};
    return {align(cdiv(kTileElements, align(width, 16)), storage_.scale_transposed ? 16 : 1),
            width};
  }

  void do_tile(const Rectangle& tile) const {
    thread_local DecodeScratch own;
    DecodeScratch& scratch = own;
    Source codes =
        source_of(place(data_, tile.row, tile.column / per_byte_), tile.rows, tile.columns);
    const bool whole_rows = tile.columns == matrix_.columns;
    Target y;
    if (storage_.transposed) {
      y = take_rectangle(scratch.values, tile.rows, tile.columns * y_.item_bytes);
      codes.prefetch = prefetch_ahead(codes, 16 * codes.pitch);
    } else {
      y = place(y_, tile.row, tile.column);
      codes.prefetch = prefetch_ahead(codes, whole_rows || tile.rows == 1 ? 2048 : codes.pitch);
    }
    const auto run = [&](int64_t first, int64_t rows, int64_t count, Factors factors) {
      typed_.decode(part_of(codes, first, rows, count), {scaling_.element, factors, per_byte_ == 2},
                    below(y, first));
    };
    for_each_run(tile, storage_.cell, factors_of(tile, scratch), whole_rows && !storage_.transposed,
                 run);
    if (storage_.transposed) {
      typed_.transpose(source_of(y, tile.rows, tile.columns), place(y_, tile.column, tile.row));
    }
  }

  // For float32 scales of any other block, which are repeated for each element of a row.
  void do_tile_by_rows(const Rectangle& tile) const {
    thread_local DecodeScratch scratch;
    const auto [height, width] = storage_.cell;
    const Target y = storage_.transposed
                         ? take_rectangle(scratch.values, tile.rows, tile.columns * y_.item_bytes)
                         : place(y_, tile.row, tile.column);
    const int64_t left = tile.column / width,
                  across = cdiv(tile.column + tile.columns, width) - left;
    float factors[kTransposeTile + kSlack] = {};
    for (int64_t i = 0; i < tile.rows; ++i) {
      if (i == 0 || (tile.row + i) % height == 0) {
        const Rectangle cells{(tile.row + i) / height, left, 1, across};
        char* const scales = grid_.take_scratch(scratch.scales, cells);
        grid_.read(cells, scales);
        float* const values = scratch.scale_values.take(across);
        loops_.scale_factors(scaling_, scales, across, values);
        loops_.repeat(values, width, tile.column - left * width, tile.columns, factors);
      }
      typed_.decode(source_of(place(data_, tile.row + i, tile.column), 1, tile.columns),
                    {scaling_.element, {factors, FastPath::kNone, {}, {}, kPerElement, 0}, false},
                    below(y, i));
    }
    if (storage_.transposed) {
      typed_.transpose(source_of(y, tile.rows, tile.columns), place(y_, tile.column, tile.row));
    }
  }

  Factors factors_of(const Rectangle& tile, DecodeScratch& scratch) const {
    const Rectangle cells = cells_of(tile, storage_.cell);

    const char* scales = reinterpret_cast<const char*>(tensor_scale_);
    if (scaling_.has_blocks) {
      char* const read = grid_.take_scratch(scratch.scales, cells);
      grid_.read(cells, read);
      scales = read;
    }
    float* const values = scratch.scale_values.take(cells.size());
    loops_.scale_factors(scaling_, scales, cells.size(), values);
    const Prepare fast_path = type_ == FloatType::kBFloat16 ? loops_.prepare_decoding : nullptr;
    return scratch.factors.prepare(fast_path, scaling_.element, storage_.cell, values,
                                   cells.size());
  }

  const FloatType type_;
  const Primitives& loops_;
  const TypedLoops& typed_;
  const Storage storage_;
  Scaling scaling_;
  Array data_, y_;
  const int64_t per_byte_;
  Extent matrix_;
  ScaleGrid grid_;
  float tensor_scale_[kSlack] = {1};
};

void Dequantize::operator()(const Call& call) const { Dequantizer(*this, call).run(); }

FERRULE_CPU_OPERATION(dequantize, Dequantize);

}  // namespace
}  // namespace ferrule::cpu

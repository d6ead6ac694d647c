// Dequantizes tile by tile. Transposed codes are decoded as they lie, into the thread's own buffer,
// and their values are turned round on the way out.

#include "factors.h"
#include "scale_grid.h"

namespace ferrule::cpu {
namespace {

constexpr int64_t kTileElements = 16 << 10;
// A transposed tile is this long each way, so that its values fit in the second-level cache.
constexpr int64_t kTurnedSide = 256;

struct DecodingRoom {
  Buffer<char> scales, values;
  Buffer<float> scale_values;
  FactorRoom factors;
};

// The side as if the matrix were what it stores.
Side as_stored(Side side) {
  if (!side.transposed) return side;
  std::swap(side.block.rows, side.block.columns);
  std::swap(side.cell.rows, side.cell.columns);
  side.scale_transposed = !side.scale_transposed;
  return side;
}

class Dequantizer {
 public:
  explicit Dequantizer(const Call& call)
      : call_(call),
        loops_(call.loops),
        side_(as_stored(call.spec.sides[0])),
        scaling_(call.spec.scaling),
        data_(call.arrays[0]),
        y_(call.arrays[call.count - 1]),
        per_byte_(codes_per_byte(scaling_.element)) {
    if (!has_blocks(scaling_.kind) && !side_.transposed) {
      data_ = flattened(data_);
      y_ = flattened(y_);
    }
    matrix_ = {data_.rows, data_.columns * per_byte_};
    if (has_blocks(scaling_.kind)) {
      grid_ = ScaleGrid(loops_, side_, matrix_, call.arrays[1]);
    } else if (scaling_.kind != Kind::kCast) {
      tensor_scale_[0] = *floats(call.arrays[1]);
    }
    if (scaling_.kind == Kind::kNvfp4) scaling_.tensor = *floats(call.arrays[2]);
  }

  void run() const {
    if (!side_.transposed) {
      return for_each_tile(matrix_, tile_size(),
                           [this](Rectangle tile, Rectangle) { do_tile(tile); });
    }
    // Threads then have pages of y to themselves.
    const Extent size{kTurnedSide, even_width(y_.columns, kTurnedSide)};
    for_each_tile({y_.rows, y_.columns}, size,
                  [this](Rectangle tile, Rectangle) { do_tile(flipped(tile)); });
  }

 private:
  Extent tile_size() const {
    if (!has_blocks(scaling_.kind)) return {1, 4 * kTileElements};
    const int64_t width = even_width(matrix_.columns, kTileElements);
    if (side_.cell.rows != 1)
      return {kLargestBlock, even_width(matrix_.columns, kTileElements / 4)};
    return {align(cdiv(kTileElements, align(width, 16)), side_.scale_transposed ? 16 : 1), width};
  }

  void do_tile(const Rectangle& tile) const {
    thread_local DecodingRoom own;
    DecodingRoom& room = own;
    Source codes =
        source_of(place(data_, tile.row, tile.column / per_byte_), tile.rows, tile.columns);
    const bool whole_rows = tile.columns == matrix_.columns;
    Target y;
    if (side_.transposed) {
      y = take_rectangle(room.values, tile.rows, tile.columns * y_.item_bytes);
      codes.later = later_by(codes, 16 * codes.pitch);
    } else {
      y = place(y_, tile.row, tile.column);
      codes.later = later_by(codes, whole_rows || tile.rows == 1 ? 2048 : codes.pitch);
    }
    const auto run = [&](int64_t first, int64_t rows, int64_t count, Factors factors) {
      call_.wide().decode(part_of(codes, first, rows, count),
                          {scaling_.element, factors, per_byte_ == 2}, below(y, first));
    };
    for_each_run(tile, side_.cell, factors_of(tile, room), whole_rows && !side_.transposed, run);
    if (side_.transposed) {
      call_.wide().transpose(source_of(y, tile.rows, tile.columns),
                             place(y_, tile.column, tile.row));
    }
  }

  Factors factors_of(const Rectangle& tile, DecodingRoom& room) const {
    const Rectangle cells = cells_of(tile, side_.cell);

    const char* scales = reinterpret_cast<const char*>(tensor_scale_);
    if (has_blocks(scaling_.kind)) {
      char* const read = grid_.take_room(room.scales, cells);
      grid_.read(cells, read);
      scales = read;
    }
    float* const values = room.scale_values.take(cells.size());
    loops_.scale_factors(scaling_, scales, cells.size(), values);
    const Prepare shortcut = call_.spec.wide == Wide::kBFloat16 ? loops_.prepare_decoding : nullptr;
    return room.factors.prepare(shortcut, scaling_.element, side_.cell, values, cells.size());
  }

  const Call& call_;
  const Primitives& loops_;
  const Side side_;
  Scaling scaling_;
  Array data_, y_;
  const int64_t per_byte_;
  Extent matrix_;
  ScaleGrid grid_;
  float tensor_scale_[kSlack] = {1};
};

}  // namespace

void dequantize(const Call& call) { Dequantizer(call).run(); }

}  // namespace ferrule::cpu

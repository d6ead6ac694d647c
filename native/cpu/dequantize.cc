// Dequantizes tile by tile. Transposed codes are first turned round in the thread's own buffer.
#include <utility>

#include "scale_grid.h"

namespace ferrule::cpu {
namespace {

constexpr int64_t kTileElements = 16 << 10;

struct DecodingRoom {
  Buffer<char> scales, stored, turned, unpacked;
  Buffer<float> factors;
};

class Dequantizer {
 public:
  explicit Dequantizer(const Call& call)
      : call_(call),
        loops_(call.loops),
        side_(call.spec.sides[0]),
        scaling_(call.spec.scaling),
        data_(call.arrays[0]),
        y_(call.arrays[call.count - 1]),
        per_byte_(codes_per_byte(scaling_.element)) {
    if (scaling_.kind == Kind::kNvfp4) scaling_.tensor = *floats(call.arrays[2]);
    if (has_blocks(scaling_.kind)) {
      grid_ = ScaleGrid(loops_, side_, {y_.rows, y_.columns}, call.arrays[1]);
      return;
    }
    const float scale[kSlack] = {scaling_.kind == Kind::kCast ? 1 : *floats(call.arrays[1])};
    loops_.scale_factors(scaling_, reinterpret_cast<const char*>(scale), 1, tensor_factor_);
    if (!side_.transposed) {
      data_ = flattened(data_);
      y_ = flattened(y_);
    }
  }

  void run() const {
    for_each_tile({y_.rows, y_.columns}, tile_size(),
                  [this](const Rectangle& tile, const Rectangle& next) { do_tile(tile, next); });
  }

 private:
  Extent tile_size() const {
    if (side_.transposed) return {2 * kLargestBlock * per_byte_, even_width(y_.columns, 256)};
    if (!has_blocks(scaling_.kind)) return {1, 4 * kTileElements};
    if (side_.cell.rows == 1) {
      const int64_t width = even_width(y_.columns, kTileElements);
      return {align(cdiv(kTileElements, align(width, 16)), 8), width};
    }
    return {kLargestBlock, even_width(y_.columns, 2048)};
  }

  void do_tile(const Rectangle& tile, const Rectangle& next) const {
    thread_local DecodingRoom own;
    DecodingRoom& room = own;
    const float* const values = has_blocks(scaling_.kind) ? factors(tile, room) : tensor_factor_;
    const Source codes = side_.transposed ? turned_codes(tile, next, room) : stored_codes(tile);
    const bool packed = per_byte_ == 2 && !side_.transposed;
    const Target y = place(y_, tile.row, tile.column);
    const auto run = [&](int64_t first, int64_t rows, int64_t count, Factors factors) {
      call_.wide().decode({codes.data + first * codes.pitch, codes.pitch, rows, count, codes.ahead},
                          {scaling_.element, factors, packed}, below(y, first));
    };
    for_each_run(tile, side_.cell, values, !side_.transposed && tile.columns == y_.columns, run);
  }

  const float* factors(const Rectangle& tile, DecodingRoom& room) const {
    const Rectangle cells = cells_of(tile, side_.cell);
    char* const scales = room.scales.take((cells.size() + kSlack) * call_.arrays[1].item_bytes);
    float* const values = room.factors.take(cells.size());
    grid_.read(cells, scales);
    loops_.scale_factors(scaling_, scales, cells.size(), values);
    return values;
  }

  Source stored_codes(const Rectangle& tile) const {
    Source codes =
        source_of(place(data_, tile.row, tile.column / per_byte_), tile.rows, tile.columns);
    codes.ahead = tile.columns == y_.columns || tile.rows == 1 ? 2048 : codes.pitch;
    return codes;
  }

  // One code to a byte, in the orientation of y.
  Source turned_codes(const Rectangle& tile, const Rectangle&, DecodingRoom& room) const {
    const int64_t bytes = tile.rows / per_byte_;
    Source stored = source_of(place(data_, tile.column, tile.row / per_byte_), tile.columns, bytes);
    stored.ahead = 8 * stored.pitch;
    const Target copied = take_rectangle(room.stored, tile.columns, bytes);
    Target turned = take_rectangle(room.turned, bytes, tile.columns);
    loops_.copy(stored, copied);
    loops_.transpose(source_of(copied, tile.columns, bytes), turned, false);
    if (per_byte_ == 2) {
      const Target packed =
          std::exchange(turned, take_rectangle(room.unpacked, tile.rows, tile.columns));
      loops_.unpack_rows(source_of(packed, bytes, tile.columns), turned);
    }
    return source_of(turned, tile.rows, tile.columns);
  }

  const Call& call_;
  const Primitives& loops_;
  const Side& side_;
  Scaling scaling_;
  Array data_, y_;
  const int64_t per_byte_;
  ScaleGrid grid_;
  float tensor_factor_[kSlack];
};

}  // namespace

void dequantize(const Call& call) { Dequantizer(call).run(); }

}  // namespace ferrule::cpu

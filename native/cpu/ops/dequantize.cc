// Dequantizes tile by tile. Transposed codes are decoded as they lie, into the thread's own buffer,
// and their values are transposed on the way out.

#include "../runtime/tile_decoder.h"

namespace ferrule::cpu {
namespace {

constexpr int64_t kTileElements = 16 << 10;
// A transposed tile is this long each way, so that its values fit in the second-level cache.
constexpr int64_t kTransposeTile = 256;

// The storage with rows and columns as they are stored.
Storage as_stored(Storage storage) {
  if (!storage.transposed) return storage;
  std::swap(storage.block.rows, storage.block.columns);
  std::swap(storage.cell.rows, storage.cell.columns);
  storage.scale_transposed = !storage.scale_transposed;
  return storage;
}

class Dequantize {
 public:
  explicit Dequantize(const Options& options)
      : type_(options.float_type("output")),
        scaling_(options.format_and_tensor_scale()),
        storage_(as_stored(options.storage("storage"))) {}

  void operator()(const Call& call) const {
    Array data = call.arrays[0], y = call.arrays[call.count - 1];
    if (!scaling_.has_blocks && !storage_.transposed) {
      data = flattened(data);
      y = flattened(y);
    }
    Scaling scaling = scaling_;
    if (has_tensor_scale(scaling)) scaling.tensor = *floats(call.arrays[2]);
    const TileDecoder decoder(call.loops, scaling, storage_, data, call.arrays[1]);
    if (storage_.transposed) return decode_transposed(call, decoder, data, y);
    const Extent matrix = decoder.matrix();
    for_each_tile(matrix, tile_size(decoder), [&](Rectangle tile, Rectangle) {
      const bool is_one_run = tile.columns == matrix.columns || tile.rows == 1;
      decoder.decode(tile, type_, place(y, tile.row, tile.column),
                     is_one_run ? 2048 : data.columns);
    });
  }

 private:
  Extent tile_size(const TileDecoder& decoder) const {
    const int64_t columns = decoder.matrix().columns;
    if (!decoder.has_tuned_cells()) return {kLargestBlock, kTransposeTile};
    if (!scaling_.has_blocks) return {1, 4 * kTileElements};
    if (storage_.cell.rows != 1) return {kLargestBlock, even_width(columns, kTileElements / 4)};
    const int64_t width = even_width(columns, kTileElements);
    return {align(cdiv(kTileElements, align(width, 16)), storage_.scale_transposed ? 16 : 1),
            width};
  }

  void decode_transposed(const Call& call, const TileDecoder& decoder, const Array& data,
                         const Array& y) const {
    // Tiles follow y's rows, so that threads have its pages to themselves.
    const Extent size{kTransposeTile, even_width(y.columns, kTransposeTile)};
    for_each_tile({y.rows, y.columns}, size, [&](Rectangle of_y, Rectangle) {
      thread_local Buffer<char> scratch;
      const Rectangle tile = flipped(of_y);
      const Target values = take_rectangle(scratch, tile.rows, tile.columns * y.item_bytes);
      decoder.decode(tile, type_, values, 16 * data.columns);
      call.typed(type_).transpose(source_of(values, tile.rows, tile.columns),
                                  place(y, of_y.row, of_y.column));
    });
  }

  FloatType type_;
  Scaling scaling_;
  Storage storage_;
};

FERRULE_CPU_OPERATION(dequantize, Dequantize);

}  // namespace
}  // namespace ferrule::cpu

// Turns rectangles of a quantized matrix into values.
#ifndef FERRULE_CPU_RUNTIME_TILE_DECODER_H_
#define FERRULE_CPU_RUNTIME_TILE_DECODER_H_

#include "factors.h"
#include "scale_grid.h"

namespace ferrule::cpu {

// Rows and columns are those of the data as it is stored. A tile starts at a multiple of
// kLargestBlock columns, or lies inside one cell. What a method returns lasts until the thread's
// next call.
class TileDecoder {
 public:
  // `scales` is ignored where the format has none.
  TileDecoder(const Primitives& loops, const Scaling& scaling, const Storage& storage,
              const Array& data, const Array& scales);

  Extent matrix() const { return matrix_; }
  Extent cell() const { return storage_.cell; }
  const Scaling& scaling() const { return scaling_; }
  // Whether the loops can find an element's scale by a shift, and tiles hold whole cells.
  bool has_tuned_cells() const;

  // It prefetches what lies `ahead` bytes later in the data.
  Source codes(const Rectangle& tile, int64_t ahead) const;
  // One for each cell that the tile touches, for cells of one row.
  Source scale_bytes(const Rectangle& tile) const;
  void decode(const Rectangle& tile, FloatType type, Target y, int64_t ahead) const;
  // The same with scales of 1.
  void decode_unscaled(const Rectangle& tile, FloatType type, Target y, int64_t ahead) const;

  // Calls `body(first, rows, count, factors)` as `for_each_run` does. The cells must be tuned.
  template <typename Body>
  void for_each_scaled_run(const Rectangle& tile, Prepare fast_path, bool contiguous,
                           const Body& body) const {
    // A tile that starts inside a cell is cut where that cell ends.
    const int64_t height = storage_.cell.rows, inside = height == kWhole ? 0 : tile.row % height;
    const int64_t head = inside ? std::min(height - inside, tile.rows) : 0;
    for (const Rectangle& part : {tile.strip(0, head), tile.strip(head, tile.rows)}) {
      if (part.rows == 0) continue;
      for_each_run(part, storage_.cell, factors_of(part, fast_path), contiguous,
                   [&](int64_t first, int64_t rows, int64_t count, const Factors& factors) {
                     body(part.row - tile.row + first, rows, count, factors);
                   });
    }
  }

 private:
  Factors factors_of(const Rectangle& tile, Prepare fast_path) const;
  void decode_by_rows(const Rectangle& tile, FloatType type, Target y) const;
  Prepare fast_path_for(FloatType type) const;
  Coding coding(const Factors& factors) const {
    return {scaling_.element, factors, per_byte_ == 2};
  }

  const Primitives& loops_;
  const Scaling scaling_;
  const Storage storage_;
  const Array data_, scales_;
  const int64_t per_byte_;
  const Extent matrix_;
  ScaleGrid grid_;
};

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_RUNTIME_TILE_DECODER_H_

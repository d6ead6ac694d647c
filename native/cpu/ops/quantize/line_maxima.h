// The first pass for blocks that are whole rows or columns, which no tile holds.
#ifndef FERRULE_CPU_OPS_QUANTIZE_LINE_MAXIMA_H_
#define FERRULE_CPU_OPS_QUANTIZE_LINE_MAXIMA_H_

#include "../../runtime/tiles.h"

namespace ferrule::cpu {

// The maxima of x's whole rows and of its whole columns, from one reading. Either may be null;
// `columns` has slack. Both must hold zeros.
inline void line_maxima(const TypedLoops& typed, const Array& x, float* rows, float* columns) {
  constexpr int64_t kStripRows = 4;
  // Tall, since each tile ends by raising maxima that all threads share.
  const Extent tile_size{kLargestBlock * (x.rows > 16 * kLargestBlock ? 4 : 1),
                         even_width(x.columns, 8192)};
  for_each_tile({x.rows, x.columns}, tile_size, [&](Rectangle tile, Rectangle) {
    thread_local Buffer<float> buffer;
    float* const own = buffer.take(tile.columns);
    std::fill_n(own, tile.columns, 0.0f);
    for (int64_t first = 0; first < tile.rows; first += kStripRows) {
      const Rectangle strip = tile.strip(first, kStripRows);
      Source source = source_of(place(x, strip.row, strip.column), strip.rows, strip.columns);
      source.prefetch = prefetch_ahead(source, kStripRows * source.pitch);
      if (columns) typed.column_maxima(source, own);
      for (int64_t i = 0; rows && i < strip.rows; ++i) {
        raise_to(rows[strip.row + i], typed.amax(source.data + i * source.pitch, strip.columns));
      }
    }
    for (int64_t i = 0; columns && i < tile.columns; ++i) {
      raise_to(columns[tile.column + i], own[i]);
    }
  });
}

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_OPS_QUANTIZE_LINE_MAXIMA_H_

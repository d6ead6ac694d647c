// Chooses the tiles that threads quantize, and the strips in which they read them.
#ifndef FERRULE_CPU_OPS_QUANTIZE_TILING_H_
#define FERRULE_CPU_OPS_QUANTIZE_TILING_H_

#include "../../runtime/tiles.h"

namespace ferrule::cpu {

struct Tiling {
  Extent tile;
  int64_t strip_rows;
  // Whether the input and its codes are taken as one long row.
  bool is_flat = false;
  // Whether the blocks are whole rows that fit a strip, and so need no pass of their own.
  bool holds_whole_rows = false;
  // Whether a strip begins by taking the maximum of each of its columns.
  bool takes_column_maxima = false;
};

// A tile that is at most `widest`, and narrower if the threads would not have several each.
inline Extent shared_tile(const Array& x, int64_t rows, int64_t widest) {
  constexpr int64_t kNarrowest = 256;
  const int64_t across = cdiv(4 * thread_count(), std::max<int64_t>(cdiv(x.rows, rows), 1));
  const int64_t width = std::clamp(x.columns / std::max<int64_t>(across, 1), kNarrowest, widest);
  return {rows, even_width(x.columns, width)};
}

// Of two directions, `last` is the colwise one.
inline Tiling choose_tiling(const Array& x, const Scaling& scaling, const Storage& last) {
  constexpr int64_t kStripBytes = 16 << 10;
  // A longer row is not one thread's work, so its maximum is taken beforehand.
  constexpr int64_t kLongestRow = 1 << 17;
  const int64_t strip = kStripBytes / x.item_bytes;
  Tiling tiling{};
  if (!last.transposed && !scaling.has_blocks) {
    tiling.is_flat = true;
    tiling.strip_rows = 1;
    tiling.tile = {1, strip};
  } else if (!last.transposed && last.block.rows == 1) {
    tiling.holds_whole_rows =
        last.block.columns == kWhole && x.columns > 0 && x.columns <= kLongestRow;
    const int64_t width = tiling.holds_whole_rows ? x.columns : even_width(x.columns, strip);
    tiling.strip_rows = cdiv(strip, 2 * align(width, 16));
    tiling.tile = {tiling.strip_rows * (width > 2 * strip ? 1 : 16), width};
  } else if (!last.transposed && last.block.columns != 1) {
    // Square blocks. Long runs of memory gain more than the nearest cache would.
    tiling.strip_rows = last.block.rows;
    tiling.tile = {kLargestBlock,
                   even_width(x.columns, x.rows > 8 * kLargestBlock ? strip : strip / 4)};
    tiling.takes_column_maxima = true;
  } else {
    tiling.strip_rows = last.block.rows == kWhole ? 32 : last.block.rows;
    // Strips that fill the second-level cache are read in long runs. Transposed codes must also
    // leave in long runs, so their tiles are tall, and narrower to make up for it.
    const int64_t tall = kMaxTransposeRows / 2 * codes_per_byte(scaling.element);
    tiling.tile =
        last.transposed ? shared_tile(x, tall, strip / 4) : shared_tile(x, kLargestBlock, strip);
    tiling.takes_column_maxima = scaling.rule == Rule::kDelayed || last.block.rows != kWhole;
  }
  return tiling;
}

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_OPS_QUANTIZE_TILING_H_

// What is computed over a whole tensor.
#include <cstring>
#include <vector>

#include "tiles.h"

namespace ferrule::cpu {

void amax(const Call& call) {
  const Array& x = call.arrays[0];
  float largest = 0;
  parallel_for(size_of(x), 2 * kGrain, [&](int64_t begin, int64_t end) {
    raise_to(largest, call.wide().amax(x.data + begin * x.item_bytes, end - begin));
  });
  *floats(call.arrays[1]) = largest;
}

void line_maxima(const Call& call, const Array& x, float* rows, float* columns) {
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
      source.later = later_by(source, kStripRows * source.pitch);
      if (columns) call.wide().column_maxima(source, own, {});
      for (int64_t i = 0; rows && i < strip.rows; ++i) {
        const float largest = call.wide().amax(source.data + i * source.pitch, strip.columns);
        raise_to(rows[strip.row + i], largest);
      }
    }
    for (int64_t i = 0; columns && i < tile.columns; ++i)
      raise_to(columns[tile.column + i], own[i]);
  });
}

void measure(const Call& call) {
  // The pieces are fixed and are added in order, so that the threads do not change the result.
  constexpr int64_t kPiece = kGrain, kRun = 1024;
  const Array &x = call.arrays[0], &y = call.arrays[1];
  const auto add = [](Sums& total, const Sums& part) {
    total = {total.signal + part.signal, total.noise + part.noise,
             std::max(total.worst, part.worst), total.skipped + part.skipped};
  };
  std::vector<Sums> pieces(cdiv(size_of(x), kPiece));
  for_each_tile({1, size_of(x)}, {1, kPiece}, [&](Rectangle piece, Rectangle) {
    alignas(kCacheLine) float first[kRun], second[kRun];
    Sums sums{};
    const int64_t end = piece.column + piece.columns;
    for (int64_t at = piece.column; at < end; at += kRun) {
      const int64_t count = std::min(kRun, end - at), padded = align(count, kSlack);
      call.wide().widen(x.data + at * x.item_bytes, count, first);
      call.wide(call.spec.other_wide).widen(y.data + at * y.item_bytes, count, second);
      for (int64_t i = count; i < padded; ++i) first[i] = second[i] = 0;
      add(sums, call.loops.measure(first, second, padded));
    }
    pieces[piece.column / kPiece] = sums;
  });
  Sums total{};
  for (const Sums& piece : pieces) add(total, piece);
  std::memcpy(call.arrays[2].data, &total, sizeof(total));
}

}  // namespace ferrule::cpu

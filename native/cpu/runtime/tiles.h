// Cuts a matrix into the pieces that threads take, and lends them scratch memory.
#ifndef FERRULE_CPU_RUNTIME_TILES_H_
#define FERRULE_CPU_RUNTIME_TILES_H_

#include <algorithm>
#include <memory>

#include "operation.h"
#include "pool.h"

namespace ferrule::cpu {

// The blocks of the tuned kernels divide this, unless they are whole axes.
constexpr int64_t kLargestBlock = 128;
constexpr int64_t kCacheLine = 64;

struct Rectangle {
  int64_t row, column, rows, columns;

  int64_t size() const { return rows * columns; }
  Rectangle strip(int64_t first, int64_t most) const {
    return {row + first, column, std::min(most, rows - first), columns};
  }
};

inline Rectangle flipped(const Rectangle& area) {
  return {area.column, area.row, area.columns, area.rows};
}

inline int64_t cells_along(int64_t count, int64_t cell) {
  return cell == kWhole ? 1 : (count + cell - 1) >> __builtin_ctzll(cell);
}

// The cells that `area` touches. It starts at the edge of one, or lies inside one.
inline Rectangle cells_of(const Rectangle& area, Extent cell) {
  const auto first = [](int64_t at, int64_t extent) {
    return extent == kWhole ? 0 : at >> __builtin_ctzll(extent);
  };
  return {first(area.row, cell.rows), first(area.column, cell.columns),
          cells_along(area.rows, cell.rows), cells_along(area.columns, cell.columns)};
}

// The width that cuts `columns` into equal tiles of whole blocks, none wider than `widest`.
inline int64_t even_width(int64_t columns, int64_t widest) {
  if (columns <= widest) return std::max<int64_t>(columns, 1);
  return align(cdiv(columns, cdiv(columns, widest)), kLargestBlock);
}

// Calls `body(tile, next)` on the pool. `next` is the tile that the thread will likely get next.
template <typename Body>
void for_each_tile(Extent matrix, Extent tile, const Body& body) {
  const int64_t across = cdiv(matrix.columns, tile.columns);
  const auto at = [&](int64_t index) {
    const int64_t row = index / across * tile.rows, column = index % across * tile.columns;
    return Rectangle{row, column, std::min(tile.rows, matrix.rows - row),
                     std::min(tile.columns, matrix.columns - column)};
  };
  const int64_t size = std::clamp<int64_t>(matrix.rows, 1, tile.rows) * tile.columns;
  parallel_for(cdiv(matrix.rows, tile.rows) * across, cdiv(kGrain, size),
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) body(at(i), at(i + 1));
               });
}

// Memory that grows to the largest request, with kSlack more entries, and starts at a cache line.
template <typename T>
class Buffer {
 public:
  T* take(int64_t count) {
    if (count > capacity_) {
      lines_ = std::make_unique<Line[]>(cdiv((count + kSlack) * sizeof(T), kCacheLine));
      capacity_ = count;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = -1;
};

// Scratch for a rectangle of bytes, with slack on both axes. An odd number of lines to a row
// spreads a column over all sets of the cache.
inline Target take_rectangle(Buffer<char>& buffer, int64_t rows, int64_t columns) {
  const int64_t pitch = (cdiv(columns, kCacheLine) | 1) * kCacheLine;
  return {buffer.take(align(rows, kSlack) * pitch), pitch};
}

inline Target below(Target target, int64_t rows) {
  return {target.data + rows * target.pitch, target.pitch};
}

inline Source source_of(Target written, int64_t rows, int64_t count) {
  return {written.data, written.pitch, rows, count, {}};
}

// `rows` rows from `first` on, each of `count` elements.
inline Source part_of(const Source& all, int64_t first, int64_t rows, int64_t count) {
  Prefetch prefetch = all.prefetch;
  prefetch.address += first * prefetch.pitch;
  return {all.data + first * all.pitch, all.pitch, rows, count, prefetch};
}

inline Prefetch prefetch_ahead(const Source& source, int64_t bytes) {
  return {reinterpret_cast<uintptr_t>(source.data) + bytes, source.pitch, 0};
}

// Where row `row` and stored item `item` of an array lie.
inline Target place(const Array& array, int64_t row, int64_t item) {
  return {array.data + (row * array.columns + item) * array.item_bytes,
          array.columns * array.item_bytes};
}

// The same bytes as one row.
inline Array flattened(const Array& array) {
  return {array.data, 1, size_of(array), array.item_bytes};
}

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_RUNTIME_TILES_H_

#include "scale_grid.h"

#include <cstring>

namespace ferrule::cpu {
namespace {

// Swizzled scales come in tiles of 128 rows by 4 columns.
constexpr int64_t kTileRows = 128, kTileColumns = 4, kTileBytes = kTileRows * kTileColumns;
constexpr int64_t kShortLine = 32;

thread_local Buffer<char> transposed_lines;

template <bool Write>
void move_bytes(char* stored, char* line, int64_t bytes) {
  std::memcpy(Write ? stored : line, Write ? line : stored, bytes);
}

// Short lines are many, and a call to memcpy would cost more than the copy.
template <bool Write>
__attribute__((always_inline)) inline void move_line(char* stored, char* line, int64_t bytes) {
  if (bytes > kShortLine) return move_bytes<Write>(stored, line, bytes);
  const auto both_ends = [&](int64_t piece) __attribute__((always_inline)) {
    move_bytes<Write>(stored, line, piece);
    move_bytes<Write>(stored + bytes - piece, line + bytes - piece, piece);
  };
  if (bytes >= 16) return both_ends(16);
  if (bytes >= 8) return both_ends(8);
  if (bytes >= 4) return both_ends(4);
  if (bytes >= 2) return both_ends(2);
  if (bytes == 1) move_bytes<Write>(stored, line, 1);
}

template <bool Write>
void move_swizzled(char* row, uint64_t column, uint64_t end, char* line) {
  const auto at = [&] { return row + column / kTileColumns * kTileBytes + column % kTileColumns; };
  for (; column < end && column % kTileColumns; ++column) move_bytes<Write>(at(), line++, 1);
  for (char* tile = at(); column + kTileColumns <= end; column += kTileColumns) {
    move_bytes<Write>(tile, line, kTileColumns);
    tile += kTileBytes;
    line += kTileColumns;
  }
  for (; column < end; ++column) move_bytes<Write>(at(), line++, 1);
}

int64_t count_cells(int64_t count, int64_t cell) { return cell == kWhole ? 1 : cdiv(count, cell); }

// Transposing it moves nothing.
bool is_line(const Rectangle& area) { return area.rows == 1 || area.columns == 1; }

}  // namespace

ScaleGrid::ScaleGrid(const Primitives& loops, const Storage& storage, Extent matrix,
                     const Array& scales)
    : loops_(&loops),
      data_(scales.data),
      item_bytes_(scales.item_bytes),
      repeats_(storage.cell.rows != storage.block.rows         ? storage.block.rows
               : storage.cell.columns != storage.block.columns ? storage.block.columns
                                                               : 1),
      used_{count_cells(matrix.rows, storage.cell.rows),
            count_cells(matrix.columns, storage.cell.columns)},
      transposed_(storage.scale_transposed),
      swizzled_(storage.swizzled) {
  if (transposed_) std::swap(used_.rows, used_.columns);
  padded_ = {align(used_.rows, storage.padding.rows),
             align(used_.columns, storage.padding.columns)};
}

template <bool Write>
void ScaleGrid::move_lines(const Rectangle& stored, Target lines, int64_t repeats) const {
  const int64_t pitch = padded_.columns * item_bytes_, bytes = stored.columns * item_bytes_;
  char* const data = data_;
  if (!swizzled_ && repeats == 1 && bytes == pitch && lines.pitch == pitch) {
    return move_line<Write>(data + stored.row * pitch, lines.data, stored.rows * bytes);
  }
  const bool swizzled = swizzled_;
  const int64_t first = stored.column * item_bytes_, count = stored.rows;
  uint64_t row = stored.row * repeats;
  for (int64_t line = 0; line < count; ++line, lines.data += lines.pitch) {
    for (const uint64_t end = row + repeats; row < end; ++row) {
      if (swizzled) {
        const uint64_t inside = row % 32 * 16 + row % kTileRows / 32 * kTileColumns;
        char* const start = data + row / kTileRows * kTileRows * pitch + inside;
        move_swizzled<Write>(start, first, first + bytes, lines.data);
      } else {
        __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data) +
                                                   (row + 16) * pitch + first));
        move_line<Write>(data + row * pitch + first, lines.data, bytes);
      }
    }
  }
}

void ScaleGrid::clear_padding() const {
  // Padding is less than a tile along each axis, so these zeros serve for any piece.
  char zeros[kTileRows * sizeof(float)] = {};
  if (padded_.columns > used_.columns) {
    const Rectangle right{0, used_.columns, used_.rows, padded_.columns - used_.columns};
    move_lines<true>(right, {zeros, 0}, 1);
  }
  for (int64_t at = 0; padded_.rows > used_.rows && at < padded_.columns; at += kTileRows) {
    const int64_t width = std::min(kTileRows, padded_.columns - at);
    move_lines<true>({used_.rows, at, padded_.rows - used_.rows, width}, {zeros, 0}, 1);
  }
}

char* ScaleGrid::take_scratch(Buffer<char>& buffer, const Rectangle& cells) const {
  // Transposing reads whole vectors of rows.
  const int64_t rows = transposed_ && !is_line(cells) ? align(cells.rows, kSlack) : cells.rows;
  return buffer.take((rows * cells.columns + kSlack) * item_bytes_);
}

void ScaleGrid::transpose(Target from, Extent extent, Target to) const {
  if (item_bytes_ == sizeof(float)) {
    const TypedLoops& floats = loops_->typed[static_cast<int>(FloatType::kFloat32)];
    return floats.transpose(source_of(from, extent.rows, extent.columns), to);
  }
  for (int64_t row = 0; row < extent.rows; row += kMaxTransposeRows) {
    const int64_t rows = std::min(kMaxTransposeRows, extent.rows - row);
    loops_->transpose(source_of(below(from, row), rows, extent.columns), {to.data + row, to.pitch},
                      false);
  }
}

void ScaleGrid::read(const Rectangle& cells, char* to) const {
  const Target dense{to, cells.columns * item_bytes_};
  if (!transposed_) return move_lines<false>(cells, dense, 1);
  if (is_line(cells)) return move_lines<false>(flipped(cells), {to, cells.rows * item_bytes_}, 1);
  const Target lines{take_scratch(transposed_lines, flipped(cells)), cells.rows * item_bytes_};
  move_lines<false>(flipped(cells), lines, 1);
  transpose(lines, {cells.columns, cells.rows}, dense);
}

void ScaleGrid::write(const Rectangle& area, const char* from, int64_t repeats) const {
  const Target dense{const_cast<char*>(from), area.columns * item_bytes_};
  if (!transposed_) return move_lines<true>(area, dense, repeats);
  if (is_line(area)) {
    return move_lines<true>(flipped(area), {dense.data, area.rows * item_bytes_}, repeats);
  }
  const Target lines{transposed_lines.take(area.size() * item_bytes_), area.rows * item_bytes_};
  transpose(dense, {area.rows, area.columns}, lines);
  move_lines<true>(flipped(area), lines, repeats);
}

}  // namespace ferrule::cpu

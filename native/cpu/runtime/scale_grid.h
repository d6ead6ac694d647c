// Reads and writes block scales in any layout.
#ifndef FERRULE_CPU_RUNTIME_SCALE_GRID_H_
#define FERRULE_CPU_RUNTIME_SCALE_GRID_H_

#include "tiles.h"

namespace ferrule::cpu {

// Callers see scales in the input's orientation, as dense rectangles in memory from `take_scratch`.
// A single row or column may lie anywhere.
class ScaleGrid {
 public:
  ScaleGrid() = default;
  ScaleGrid(const Primitives& loops, const Storage& storage, Extent matrix, const Array& scales);

  // The number of cells along each axis of the input.
  Extent cells() const { return transposed_ ? Extent{used_.columns, used_.rows} : used_; }

  char* take_scratch(Buffer<char>& buffer, const Rectangle& cells) const;
  void clear_padding() const;
  void read(const Rectangle& cells, char* to) const;
  void write(const Rectangle& cells, const char* from) const { write(cells, from, 1); }
  // Stores a scale in each cell of its block.
  void write_blocks(const Rectangle& blocks, const char* from) const {
    write(blocks, from, repeats_);
  }

 private:
  void write(const Rectangle& area, const char* from, int64_t repeats) const;
  // Copies between a rectangle of the stored grid and `lines`, each of which serves `repeats` rows.
  template <bool Write>
  void move_lines(const Rectangle& stored, Target lines, int64_t repeats) const;
  void transpose(Target from, Extent extent, Target to) const;

  const Primitives* loops_;
  char* data_;
  int64_t item_bytes_, repeats_;
  Extent used_, padded_;  // As stored.
  bool transposed_, swizzled_;
};

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_RUNTIME_SCALE_GRID_H_

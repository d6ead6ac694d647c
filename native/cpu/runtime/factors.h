// Hands the factors of a grid of cells to the loops.
#ifndef FERRULE_CPU_RUNTIME_FACTORS_H_
#define FERRULE_CPU_RUNTIME_FACTORS_H_

#include "tiles.h"

namespace ferrule::cpu {

class FactorScratch {
 public:
  // `fast_path` is null where none applies. The result lasts until the next call.
  Factors prepare(Prepare fast_path, const Element& element, Extent cell, const float* values,
                  int64_t count) {
    const int shift = cell.columns == kWhole ? kPerRow : __builtin_ctzll(cell.columns);
    uint16_t* const offsets = offsets_.take(2 * count);
    uint64_t* const tables = tables_.take(count);
    const FastPath found =
        fast_path ? fast_path(element, values, count, shift == kPerElement, offsets, tables)
                  : FastPath::kNone;
    return {values, found, offsets, tables, shift, 0};
  }

 private:
  Buffer<uint16_t> offsets_;
  Buffer<uint64_t> tables_;
};

// Calls `body(first, rows, count, factors)` for runs of the area's rows that one `Factors` can
// serve. `factors` has an entry for each cell that the area touches. With `contiguous`, rows that
// follow each other in memory are joined into one.
template <typename Body>
void for_each_run(const Rectangle& area, Extent cell, Factors factors, bool contiguous,
                  const Body& body) {
  const int64_t across = cells_along(area.columns, cell.columns);
  if (cell.rows == 1) {
    factors.pitch = across;
    if (contiguous && across * cell.columns == area.columns)
      return body(0, 1, area.size(), factors);
    return body(0, area.rows, area.columns, factors);
  }
  const int64_t height = cell.rows == kWhole ? area.rows : cell.rows;
  for (int64_t first = 0; first < area.rows; first += height) {
    body(first, std::min(height, area.rows - first), area.columns, factors);
    factors.values += across;
    factors.offsets += factors.shift == kPerElement ? across : 2 * across;
    factors.tables += across;
  }
}

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_RUNTIME_FACTORS_H_

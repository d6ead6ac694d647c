// The largest magnitude of a matrix, and that of its Hadamard transform, from one reading.
#include "../runtime/tiles.h"

namespace ferrule::cpu {
namespace {

// Of each row. The next tile is prefetched, and both stay in the second-level cache.
constexpr int64_t kRunBytes = 8 << 10;

struct HadamardAmax {
  explicit HadamardAmax(const Options& options) : type(options.float_type("T")) {}

  void operator()(const Call& call) const {
    const Array& x = call.arrays[0];
    float original = 0, transformed = 0;
    const Extent size{kHadamardRows, even_width(x.columns, kRunBytes / x.item_bytes)};
    for_each_tile({x.rows, x.columns}, size, [&](Rectangle tile, Rectangle next) {
      Source source = source_of(place(x, tile.row, tile.column), tile.rows, tile.columns);
      const int64_t ahead = (next.row - tile.row) * x.columns + next.column - tile.column;
      source.prefetch = prefetch_ahead(source, ahead * x.item_bytes);
      const Maxima found = call.typed(type).hadamard_amax(source);
      raise_to(original, found.original);
      raise_to(transformed, found.transformed);
    });
    *floats(call.arrays[1]) = original;
    *floats(call.arrays[2]) = transformed;
  }

  FloatType type;
};

FERRULE_CPU_OPERATION(hadamard_amax, HadamardAmax);

}  // namespace
}  // namespace ferrule::cpu

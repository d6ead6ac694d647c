// The same block scales in another layout.
#include "../runtime/scale_grid.h"

namespace ferrule::cpu {
namespace {

struct Relayout {
  explicit Relayout(const Options& options)
      : element(options.element("source.format.element")),
        from(options.storage("source")),
        to(options.storage("target")) {}

  void operator()(const Call& call) const {
    const Array& data = call.arrays[0];
    Extent matrix{data.rows, data.columns * codes_per_byte(element)};
    if (from.transposed) std::swap(matrix.rows, matrix.columns);
    const ScaleGrid source(call.loops, from, matrix, call.arrays[1]);
    const ScaleGrid target(call.loops, to, matrix, call.arrays[2]);
    target.clear_padding();
    for_each_tile(source.cells(), {kLargestBlock, kLargestBlock}, [&](Rectangle cells, Rectangle) {
      thread_local Buffer<char> buffer;
      char* const scales = target.take_scratch(buffer, cells);
      source.read(cells, scales);
      target.write(cells, scales);
    });
  }

  Element element;
  Storage from, to;
};

FERRULE_CPU_OPERATION(relayout, Relayout);

}  // namespace
}  // namespace ferrule::cpu

// How far an approximation lies from its original.
#include <cstring>
#include <vector>

#include "../runtime/tiles.h"

namespace ferrule::cpu {
namespace {

void add_to(Sums& total, const Sums& part) {
  total = {total.signal + part.signal, total.noise + part.noise, std::max(total.worst, part.worst),
           total.skipped + part.skipped};
}

struct Measure {
  explicit Measure(const Options& options)
      : x_type(options.float_type("T")), y_type(options.float_type("U")) {}

  void operator()(const Call& call) const {
    // The pieces are fixed and are added in order, so that the threads do not change the result.
    constexpr int64_t kPiece = kGrain, kRun = 1024;
    const Array &x = call.arrays[0], &y = call.arrays[1];
    std::vector<Sums> pieces(cdiv(size_of(x), kPiece));
    for_each_tile({1, size_of(x)}, {1, kPiece}, [&](Rectangle piece, Rectangle) {
      alignas(kCacheLine) float first[kRun], second[kRun];
      Sums sums{};
      const int64_t end = piece.column + piece.columns;
      for (int64_t at = piece.column; at < end; at += kRun) {
        const int64_t count = std::min(kRun, end - at), padded = align(count, kSlack);
        call.typed(x_type).widen(x.data + at * x.item_bytes, count, first);
        call.typed(y_type).widen(y.data + at * y.item_bytes, count, second);
        for (int64_t i = count; i < padded; ++i) first[i] = second[i] = 0;
        add_to(sums, call.loops.measure(first, second, padded));
      }
      pieces[piece.column / kPiece] = sums;
    });
    Sums total{};
    for (const Sums& piece : pieces) add_to(total, piece);
    std::memcpy(call.arrays[2].data, &total, sizeof(total));
  }

  FloatType x_type, y_type;
};

FERRULE_CPU_OPERATION(measure, Measure);

}  // namespace
}  // namespace ferrule::cpu

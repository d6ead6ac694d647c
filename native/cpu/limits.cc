// What the benchmark compares with: the same bytes moved by the same threads, and nothing computed.
#include "tiles.h"

namespace ferrule::cpu {
namespace {

// Calls `body(first, bytes)` for ranges of a wide array, which keep every store aligned.
template <typename Body>
void for_each_range(const Array& wide, const Body& body) {
  constexpr int64_t kUnit = 4096;
  const int64_t bytes = size_of(wide) * wide.item_bytes;
  parallel_for(cdiv(bytes, kUnit), kGrain * wide.item_bytes / kUnit,
               [&](int64_t begin, int64_t end) {
                 body(begin * kUnit, std::min(end * kUnit, bytes) - begin * kUnit);
               });
}

int ratio_of(const Call& call) { return 2 * codes_per_byte(call.spec.scaling.element); }

}  // namespace

void narrowing_limit(const Call& call) {
  const Array& x = call.arrays[0];
  const Kind kind = call.spec.scaling.kind;
  if (kind == Kind::kCurrent || kind == Kind::kNvfp4) {
    for_each_range(
        x, [&](int64_t first, int64_t bytes) { call.loops.limit_read(x.data + first, bytes); });
  }
  const int ratio = ratio_of(call);
  for_each_range(x, [&](int64_t first, int64_t bytes) {
    char* const second = call.count > 2 ? call.arrays[2].data + first / ratio : nullptr;
    call.loops.limit_narrow(x.data + first, bytes, ratio, call.arrays[1].data + first / ratio,
                            second);
  });
}

void widening_limit(const Call& call) {
  const Array &codes = call.arrays[0], &y = call.arrays[1];
  const int ratio = ratio_of(call);
  for_each_range(y, [&](int64_t first, int64_t bytes) {
    call.loops.limit_widen(codes.data + first / ratio, bytes, ratio, y.data + first);
  });
}

}  // namespace ferrule::cpu

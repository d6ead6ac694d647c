// The two passes over the values that checkpoint/search.py makes. Its callers are threads already.
#include <ferrule/kernel.h>

#include <algorithm>
#include <numeric>

namespace {

using ferrule::Array;
using ferrule::View;

constexpr int kBins = 128;

template <typename Body>
void for_each_row(const Array& x, const Body& body) {
  ferrule::dispatch<float, ferrule::bfloat16, ferrule::float16>(x.dtype(), [&](auto zero) {
    const auto values = x.view<const decltype(zero)>();
    for (int64_t row = 0; row < x.rows(); ++row) body(row, values.row(row), x.cols());
  });
}

// Divides `units` among a row's bfloat16 significands by their sums of squares, in whole numbers.
// A row whose sum is zero or not finite gets NaN.
void energy_shares(Array x, double units, View<float> shares) {
  for_each_row(x, [&](int64_t row, const auto* values, int64_t count) {
    double energy[kBins] = {};
    for (int64_t i = 0; i < count; ++i) {
      const float value = values[i];
      energy[ferrule::detail::bit_cast<uint32_t>(value) >> 16 & (kBins - 1)] += value * value;
    }
    const double factor = units / std::accumulate(energy, energy + kBins, 0.0);
    // Adding this leaves no bits below the units.
    constexpr double kRounder = 0x1p52;
    std::transform(energy, energy + kBins, shares.row(row), [=](double sum) {
      return static_cast<float>(sum * factor + kRounder - kRounder);
    });
  });
}

void divide_rows(Array x, View<const float> scales, View<float> y) {
  for_each_row(x, [&](int64_t row, const auto* values, int64_t count) {
    std::transform(values, values + count, y.row(row),
                   [scale = scales[row]](float value) { return value / scale; });
  });
}

}  // namespace

FERRULE_EXPORT(energy_shares, energy_shares);
FERRULE_EXPORT(divide_rows, divide_rows);

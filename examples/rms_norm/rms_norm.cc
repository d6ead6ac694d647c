#include <cmath>

using ferrule::View;

void rms_norm(View<const float> x, View<const float> w, float eps, View<float> y) {
  for (int64_t r = 0; r < x.rows(); ++r) {
    float squares = 0;
    for (int64_t i = 0; i < x.cols(); ++i) squares += x.row(r)[i] * x.row(r)[i];
    const float scale = 1 / std::sqrt(squares / x.cols() + eps);
    for (int64_t i = 0; i < x.cols(); ++i) y.row(r)[i] = x.row(r)[i] * scale * w[i];
  }
}

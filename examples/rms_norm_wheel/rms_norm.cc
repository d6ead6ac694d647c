#include <ferrule/kernel.h>

#include <cmath>

using ferrule::Array;

template <typename T>
float inverse_rms(const T* x, int64_t n, float eps) {
  float squares = 0;
  for (int64_t i = 0; i < n; ++i) squares += x[i] * x[i];
  return 1 / std::sqrt(squares / n + eps);
}

void rms_norm(Array x, Array w, float eps, Array y) {
  ferrule::dispatch<float, ferrule::bfloat16>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const auto in = x.view<const T>(), weight = w.view<const T>();
    const auto out = y.view<T>();
    const int64_t n = x.cols();
    ferrule::parallel_for(x.rows(), 64, [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) {
        const float scale = inverse_rms(in.row(r), n, eps);
        for (int64_t i = 0; i < n; ++i) out.row(r)[i] = in.row(r)[i] * scale * weight[i];
      }
    });
  });
}

FERRULE_KERNEL(rms_norm, rms_norm, "cpu",
               "rms_norm_kernels::rms_norm(x: T[..., n], w: T[n], eps: float = 1e-6)"
               " -> (y: T[..., n]) where T in {float32, bfloat16}");

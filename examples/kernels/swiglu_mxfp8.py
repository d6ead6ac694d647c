"""SwiGLU whose result goes straight to MXFP8, with the bits of the two steps apart."""

import numpy as np

import ferrule

SOURCE = """
#include <ferrule/codecs.h>
#include <ferrule/kernel.h>

#include <cmath>
using namespace ferrule;

// A row has its gates, and then as many values.
float swiglu_at(View<const float> x, int64_t row, int64_t i) {
  const float gate = x.row(row)[i];
  return gate / (1 + std::exp(-gate)) * x.row(row)[x.cols() / 2 + i];
}

void plain(View<const float> x, View<float> y) {
  for (int64_t r = 0; r < y.rows(); ++r)
    for (int64_t i = 0; i < y.cols(); ++i) y.row(r)[i] = swiglu_at(x, r, i);
}
FERRULE_EXPORT(plain, plain);

void fused(View<const float> x, View<uint8_t> codes, View<uint8_t> scales) {
  for (int64_t r = 0; r < scales.rows(); ++r) {
    for (int64_t b = 0; b < scales.cols(); ++b) {
      float block[32], amax = 0;
      for (int i = 0; i < 32; ++i) amax = update_amax(amax, block[i] = swiglu_at(x, r, 32 * b + i));
      const auto [stored, multiplier] = mx_scale<E4M3>(amax);
      scales.row(r)[b] = stored;
      for (int i = 0; i < 32; ++i) codes.row(r)[32 * b + i] = E4M3::encode(block[i] * multiplier);
    }
  }
}
FERRULE_EXPORT(fused, fused);
"""
swiglu = ferrule.kernel("example::swiglu(x: float32[m, 2 * n]) -> (y: float32[m, n])")
swiglu.implement(ferrule.cpp(SOURCE, "plain"))

fused = ferrule.kernel(
    "example::swiglu_mxfp8(x: float32[m, 2 * n])"
    " -> (codes: float8_e4m3fn[m, n], scales: float8_e8m0fnu[m, n / 32])"
)
fused.implement(ferrule.cpp(SOURCE, "fused"))


def swiglu_mxfp8(x):
    return ferrule.Quantized.from_parts(*fused(x), "mxfp8")


def in_two_steps(x):
    q = ferrule.quantize(swiglu(x), "mxfp8")
    return q.data, q.scale


if __name__ == "__main__":
    print(ferrule.testing.check(fused, in_two_steps, widen=False, rtol=0, atol=0))
    x = np.random.default_rng(0).standard_normal((4, 128), np.float32)
    assert (swiglu_mxfp8(x).dequantize() == ferrule.fake_quantize(swiglu(x), "mxfp8")).all()

"""AdamW over all of a model's tensors in one call."""

import numpy as np

import ferrule

SOURCE = """
#include <cmath>
using Written = std::vector<ferrule::View<float>>;

void adam(Written ps, std::vector<ferrule::View<const float>> gs, Written ms, Written vs,
          int64_t step, double rate, double beta1, double beta2, double eps, double decay) {
  const float b1 = beta1, b2 = beta2, rest1 = 1 - beta1, rest2 = 1 - beta2, kept = 1 - rate * decay;
  const float size = rate / (1 - std::pow(beta1, step)), bias = 1 - std::pow(beta2, step);
  ferrule::parallel_for(ps.size(), 8, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      float *p = ps[t].data(), *m = ms[t].data(), *v = vs[t].data();
      const float* g = gs[t].data();
      for (int64_t i = 0; i < ps[t].size(); ++i) {
        m[i] = b1 * m[i] + rest1 * g[i];
        v[i] = b2 * v[i] + rest2 * g[i] * g[i];
        p[i] = kept * p[i] - size * m[i] / (std::sqrt(v[i] / bias) + float(eps));
      }
    }
  });
}
"""
LIST = "list[float32[*s]]"
adam = ferrule.kernel(
    f"example::adam(mut ps: {LIST}, gs: {LIST}, mut ms: {LIST}, mut vs: {LIST}, step: int,"
    " rate: float = 1e-3, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8,"
    " decay: float = 0) -> () where step >= 1",
    doc="One step. Use what it returns, the new `ps`, `ms` and `vs`, as JAX writes no array.",
)
adam.implement(ferrule.cpp(SOURCE, "adam"))


def reference(ps, gs, ms, vs, step, rate, beta1, beta2, eps, decay):
    for p, g, m, v in zip(ps, gs, ms, vs, strict=True):
        m[...] = beta1 * m + (1 - beta1) * g
        v[...] = beta2 * v + (1 - beta2) * g * g
        p -= rate * (decay * p + m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + eps))


if __name__ == "__main__":
    values = {"vs": lambda rng, shape, sizes: rng.random(shape)}
    print(ferrule.testing.check(adam, reference, values=values))

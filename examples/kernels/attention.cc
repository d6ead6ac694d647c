// Causal grouped-query attention over sequences that lie one after another.
#include <ferrule/kernel.h>

#include <algorithm>
#include <cmath>

using In = ferrule::View<const float>;
using Out = ferrule::View<float>;
using Cuts = ferrule::View<const int32_t>;

float dot(const float* a, const float* b, int64_t d) {
  float sum = 0;
  for (int64_t i = 0; i < d; ++i) sum += a[i] * b[i];
  return sum;
}

void add(float* to, float factor, const float* from, int64_t d) {
  for (int64_t i = 0; i < d; ++i) to[i] += factor * from[i];
}

// Calls `body(token, head, key head, first key)` for each query. A thread has whole sequences.
template <typename Body>
ferrule::Status each_query(In q, In k, Cuts cuts, std::optional<int64_t> window, Body body) {
  const int32_t *first = cuts.data(), *last = first + cuts.size() - 1;
  if (*first != 0 || *last != q.dim(0) || !std::is_sorted(first, last + 1)) {
    return FERRULE_ERROR(kInvalidArgument, "cuts must rise from 0 to ", q.dim(0));
  }
  ferrule::parallel_for(cuts.size() - 1, 1, [&](int64_t begin, int64_t end) {
    for (int64_t s = begin; s < end; ++s)
      for (int64_t t = cuts[s]; t < cuts[s + 1]; ++t)
        for (int64_t h = 0; h < q.dim(1); ++h)
          body(t, h, h / (q.dim(1) / k.dim(1)), std::max<int64_t>(cuts[s], t - window.value_or(t)));
  });
  return {};
}

ferrule::Status forward(In q, In k, In v, Cuts cuts, std::optional<float> given_scale,
                        std::optional<int64_t> window, Out o, Out lse) {
  const int64_t d = q.dim(2);
  const float scale = given_scale.value_or(1 / std::sqrt(d));
  std::fill_n(o.data(), o.size(), 0);
  return each_query(q, k, cuts, window, [&](int64_t t, int64_t h, int64_t g, int64_t first) {
    const auto score = [&](int64_t j) { return scale * dot(&q(t, h, 0), &k(j, g, 0), d); };
    float top = -INFINITY, sum = 0;
    for (int64_t j = first; j <= t; ++j) top = std::max(top, score(j));
    for (int64_t j = first; j <= t; ++j) sum += std::exp(score(j) - top);
    lse(h, t) = top + std::log(sum);
    for (int64_t j = first; j <= t; ++j)
      add(&o(t, h, 0), std::exp(score(j) - lse(h, t)), &v(j, g, 0), d);
  });
}
FERRULE_EXPORT(forward, forward);

ferrule::Status backward(In q, In k, In v, Cuts cuts, std::optional<float> given_scale,
                         std::optional<int64_t> window, In o, In lse, In d_o, Out dq, Out dk,
                         Out dv) {
  const int64_t d = q.dim(2);
  const float scale = given_scale.value_or(1 / std::sqrt(d));
  for (Out gradient : {dq, dk, dv}) std::fill_n(gradient.data(), gradient.size(), 0);
  return each_query(q, k, cuts, window, [&](int64_t t, int64_t h, int64_t g, int64_t first) {
    const float mean = dot(&d_o(t, h, 0), &o(t, h, 0), d);
    for (int64_t j = first; j <= t; ++j) {
      const float p = std::exp(scale * dot(&q(t, h, 0), &k(j, g, 0), d) - lse(h, t));
      const float ds = scale * p * (dot(&d_o(t, h, 0), &v(j, g, 0), d) - mean);
      add(&dv(j, g, 0), p, &d_o(t, h, 0), d);
      add(&dq(t, h, 0), ds, &k(j, g, 0), d);
      add(&dk(j, g, 0), ds, &q(t, h, 0), d);
    }
  });
}
FERRULE_EXPORT(backward, backward);

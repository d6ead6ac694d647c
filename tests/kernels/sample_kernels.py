"""Small kernels, native and in Python, that the tests of every framework call."""

import itertools

import numpy as np

import ferrule

SOURCE = r"""
#include <ferrule/kernel.h>
using ferrule::View;

void affine(View<const float> x, View<const float> w, double shift, View<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * w[i % w.size()] + float(shift);
}
FERRULE_EXPORT(affine, affine);

void scale(View<float> x, double factor) {
  for (int64_t i = 0; i < x.size(); ++i) x[i] *= float(factor);
}
FERRULE_EXPORT(scale, scale);

ferrule::Status positive(View<const float> x, View<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) {
    if (x[i] < 0) return FERRULE_ERROR(kOutOfRange, "x is negative");
    y[i] = x[i];
  }
  return {};
}
FERRULE_EXPORT(positive, positive);
"""
AFFINE = "(x: float32[..., n], w: float32[n], shift: float = 0.5) -> (y: float32[..., n])"
_numbers = itertools.count()


def declare(signature, function):
    """A kernel that no framework has seen. `signature` has no name."""
    kernel = ferrule.kernel(f"fresh{next(_numbers)}::kernel{signature}")
    kernel.implement(function)
    return kernel


def python_affine(x, w, shift, y):
    y[...] = x * w + np.float32(shift)


def affine_vjp(inputs, outputs, cotangents):
    (x, w, _), (dy,) = inputs, cotangents
    return dy * w, (dy * x).reshape((-1, w.shape[0])).sum(0)


affine = ferrule.kernel("sample::affine" + AFFINE)
affine.implement(ferrule.cpp(SOURCE, "affine"))
affine.vjp(affine_vjp)

scale_ = ferrule.kernel("sample::scale_(mut x: float32[..., n], factor: float) -> ()")
scale_.implement(ferrule.cpp(SOURCE, "scale"))

positive = ferrule.kernel("sample::positive(x: float32[*s]) -> (y: float32[*s])")
positive.implement(ferrule.cpp(SOURCE, "positive"))

copy = ferrule.kernel("sample::copy(x: T[*s]) -> (y: T[*s])")
copy.implement(lambda x, y: np.copyto(y, x))

accumulate_ = ferrule.kernel(
    "sample::accumulate_(mut total: float32[n], x: float32[n], bias: float32[n]?)"
    " -> (scratch work: float32[2 * n], before: float32[n], largest: int32[])"
)


@accumulate_.implement
def _(total, x, bias, work, before, largest):
    work[: len(x)] = x if bias is None else x + bias
    before[...] = total
    total += work[: len(x)]
    largest[...] = total.argmax()


def random(*shape, seed=0):
    """Small multiples of a quarter, on which float32 sums and products are exact."""
    return np.random.default_rng([seed, *shape]).integers(-16, 17, shape).astype(np.float32) / 4

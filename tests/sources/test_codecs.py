"""<ferrule/codecs.h> against the NumPy reference."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from ferrule import recipes
from tests.kernels.sample_kernels import declare
from tests.quant import reference

ELEMENTS = ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")
SOURCE = r"""
#include <ferrule/codecs.h>
#include <ferrule/kernel.h>
using namespace ferrule;

template <typename E, typename Rule>
void blocks(View<const float> x, View<uint8_t> codes, View<float> values, View<float> scales,
            Rule rule) {
  for (int64_t r = 0; r < x.rows(); ++r) {
    float amax = 0;
    for (int64_t i = 0; i < x.cols(); ++i) amax = update_amax(amax, x(r, i));
    const auto scale = rule(amax);
    scales[r] = scale.stored;
    for (int64_t i = 0; i < x.cols(); ++i) {
      values(r, i) = E::decode(codes(r, i) = E::encode(x(r, i) * scale.multiplier));
    }
  }
}

template <typename E>
void with(std::string_view rule, View<const float> x, View<uint8_t> codes, View<float> values,
          View<float> scales) {
  float all = 0;
  for (int64_t i = 0; i < x.size(); ++i) all = update_amax(all, x[i]);
  const auto run = [&](auto choose) { blocks<E>(x, codes, values, scales, choose); };
  if (rule == "cast") run([](float) { return Scale<float>{1, 1}; });
  if (rule == "up") run(mx_scale<E>);
  if (rule == "floor") run(mx_scale<E, MxRule::kFloor>);
  if constexpr (E::kMantissa != 2) {
    if (rule == "threshold") run(mx_scale<E, MxRule::kThreshold>);
  }
  if (rule == "float") run([](float a) { return float_scale<E>(a); });
  if (rule == "pow2") run([](float a) { return float_scale<E>(a, true); });
  if (rule == "nvfp4") run([&](float a) { return nvfp4_scale(a, all); });
}

void quantize(View<const float> x, int element, std::string_view rule, View<uint8_t> codes,
              View<float> values, View<float> scales) {
  const std::array each = {with<E4M3>, with<E5M2>, with<E2M3>, with<E3M2>, with<E2M1>};
  each.at(element)(rule, x, codes, values, scales);
  if (pack_fp4(1, 2) != 0x21 || E8M0::decode(0) != 0x1p-127f) throw std::logic_error("wrong");
}
FERRULE_EXPORT(quantize, quantize);
"""


@functools.cache
def kernel():
    """Built as an author might, so that the compiler fuses what it can."""
    return declare(
        "(x: float32[m, n], element: int, rule: str)"
        " -> (codes: uint8[m, n], values: float32[m, n], scales: float32[m])",
        ferrule.cpp(SOURCE, "quantize", flags=["-march=native", "-ffp-contract=fast"]),
    )


@pytest.mark.parametrize("element", ELEMENTS)
def test_every_tie_and_its_neighbours_get_the_references_code(element):
    bits = (np.arange(2**16, dtype=np.uint32) << 16)[:, None] + np.uint32([0, 1, 0xFFFF])
    x = bits.view(np.float32)

    codes, values, _ = kernel()(x, ELEMENTS.index(element), "cast")

    with np.errstate(invalid="ignore"):
        assert_array_equal(codes, reference.cast(x, element))
    assert_array_equal(values, reference.decode(codes, element))


RECIPES = [
    *((rule, recipes.MX(element, rule)) for rule in ("up", "floor") for element in ELEMENTS),
    *(("threshold", recipes.MX(element, "threshold")) for element in ("e4m3", "e2m3", "e2m1")),
    *(("float", recipes.Blockwise(e, (1, 32), pow2=False)) for e in ELEMENTS[:2]),
    ("pow2", recipes.Blockwise("e4m3", (1, 32))),
    ("nvfp4", recipes.NVFP4()),
]


@pytest.mark.parametrize(("rule", "recipe"), RECIPES, ids=str)
@pytest.mark.parametrize("exponents", [(-4, 4), (-149, -120), (-149, 126)], ids=str)
def test_a_fused_kernel_gets_the_bits_of_quantize(rule, recipe, exponents):
    rng = np.random.default_rng(0)
    shape = (4096, 16 if rule == "nvfp4" else 32)
    x = np.ldexp(rng.uniform(-2, 2, shape), rng.integers(*exponents, (shape[0], 1))).astype("f4")
    x[0], x[1, 0], x[2] = 0, np.nan, -0.0
    x[3, 0] = np.inf if exponents[1] > 100 else x[3, 0]
    element = next(i for i, name in enumerate(ELEMENTS) if name in recipe.element.name)

    codes, _, scales = kernel()(x, element, rule)

    q = ferrule.quantize(x, recipe)
    stored = q.scale if q.scale.itemsize == 4 else q.scale.view(np.uint8)
    assert_array_equal(scales, stored.ravel())
    assert_array_equal(codes, np.asarray(q.codes()).view(np.uint8))

"""Seeded comparisons with the reference and with ml_dtypes, and cases that others got wrong."""

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule.quant.ops.measure import ErrorStats, measure
from ferrule.recipes import MX, NVFP4, Cast, Current, Delayed
from tests.quant import reference
from tests.quant.cases import (
    RECIPES,
    WIDE,
    assert_same_values,
    awkward,
    expected,
    expected_storage,
    normal,
    scale_layouts,
)
from tests.quant.vectors import SIDES, assert_same_bits, host


def random_shape(rng, recipe):
    step = {MX: 32, NVFP4: 16, Cast: 2}.get(type(recipe), 1)
    return tuple(rng.integers(1, 160 // step + 1, 2) * step)


@pytest.mark.parametrize("recipe", RECIPES, ids=repr)
def test_equals_the_reference(recipe):
    rng = np.random.default_rng(RECIPES.index(recipe))
    takes_any = getattr(recipe, "rule", "") not in ("floor", "threshold")
    for trial in range(6):
        finite = trial % 2 == 0 or not takes_any
        x = awkward(rng, random_shape(rng, recipe), WIDE[trial % 3], finite)
        seed = int(rng.integers(2 ** (16 * trial - 32) - 1, dtype=np.uint64)) if trial > 3 else None
        scale_layout = str(rng.choice(scale_layouts(recipe)))
        pair = ferrule.quantize(x, recipe, "both", scale_layout, seed=seed)
        for side, of_pair in zip(SIDES, pair, strict=True):
            wanted = expected(x, recipe, side, seed=seed)
            data, scale = expected_storage(wanted, recipe, side, scale_layout)
            for q in (of_pair, ferrule.quantize(x, recipe, side, scale_layout, seed=seed)):
                assert_same_bits(q.block_scales(), wanted.scales)
                assert_same_bits(q.codes(), wanted.codes)
                assert_same_bits(host(q.data), data)
                if q.scale is not None:
                    assert_same_bits(host(q.scale), scale)
            assert q.dequantize().dtype == x.dtype
            for dtype in WIDE:
                assert_same_values(ferrule.dequantize(q, dtype), wanted.values)


@pytest.mark.parametrize("element", reference.FORMATS)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_every_16_bit_value_casts_like_ml_dtypes(element, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    recipe, wide = Cast(element), x.astype(np.float32)
    x, wide = x[~np.isnan(wide)], wide[~np.isnan(wide)]
    wanted = wide.clip(-recipe.element.max, recipe.element.max).astype(recipe.element.to("numpy"))
    q = ferrule.quantize(x, recipe)
    assert_same_bits(q.codes(), wanted.view(np.uint8))
    assert_same_bits(q.dequantize("float32"), wanted.astype(np.float32))


@pytest.mark.parametrize(("rule", "scale", "code"), [("up", 129, 0x77), ("floor", 128, 0x7E)])
def test_a_block_maximum_above_the_formats_significand(rule, scale, code):
    q = ferrule.quantize(np.float32([[957] + [0] * 31]), MX("e4m3", rule))
    assert (q.block_scales().item(), q.codes()[0, 0]) == (scale, code)


def test_fp4_ties_go_to_even_and_the_low_nibble_comes_first():
    q = ferrule.quantize(np.float32([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]), Cast("e2m1"))
    assert q.data.tobytes().hex() == "07224466"


def test_e4m3_saturates():
    q = ferrule.quantize(np.float32([448, 464, 465, 1000, -1000]), Cast("e4m3"))
    assert q.data.tobytes().hex() == "7e7e7e7efe"


def test_an_nvfp4_block_of_zeros_has_a_zero_scale():
    x = np.float32([[6] * 16 + [0] * 16])
    q = ferrule.quantize(x, "nvfp4")
    assert q.block_scales().tolist() == [[0x7E, 0]]
    assert_same_bits(q.dequantize(), x)


def test_swizzled_padding_is_zeroed_in_dirty_memory():
    x = np.ones((3, 48), np.float32)
    out = ferrule.quantize(x, "nvfp4", scale_layout="swizzled")
    scale = out.scale.view(np.uint8)
    scale[:] = 0xAB
    ferrule.quantize(x, "nvfp4", scale_layout="swizzled", out=out)
    assert (scale.size, np.sum(scale == 0x7E), np.sum(scale == 0)) == (512, 9, 503)


SEARCHES = [
    *((MX(element), MX(element, "search")) for element in reference.FORMATS),
    *((NVFP4(block), NVFP4(block, "search")) for block in ((1, 16), (16, 16))),
]


@pytest.mark.parametrize(("default", "search"), SEARCHES, ids=repr)
def test_search_is_no_worse_in_any_block(default, search):
    def errors(x, recipe, side):
        values = ferrule.quantize(x, recipe, side).dequantize("float32")
        squares = np.square(values.astype(np.float64) - x.astype(np.float64))
        rows, columns = recipe.block[:: 1 if side == "rowwise" else -1]
        return squares.reshape(len(x) // rows, rows, -1, columns).sum((1, 3))

    rng, improved = np.random.default_rng(1), 0
    for x in (normal((256, 256)), *(awkward(rng, (128, 256), dtype) for dtype in WIDE * 4)):
        for side in SIDES:
            before, after = errors(x, default, side), errors(x, search, side)
            # NVFP4 decodes to Inf and NaN once a block's scale times the maximum overflows.
            assert ((after <= before) | np.isnan(before)).all()
            improved += (after < before).sum()
    assert improved or default.element.bits == 8


@pytest.mark.parametrize(
    ("recipe", "bound"), [(NVFP4(rule="search"), 6.7e-3), (MX("e2m1", "search"), 12.6e-3)], ids=repr
)
def test_search_reaches_its_error_on_normal_values(recipe, bound):
    x = normal((1024, 1024))
    assert np.mean(np.square(ferrule.fake_quantize(x, recipe) - x), dtype=np.float64) < bound


@pytest.mark.parametrize("element", reference.FORMATS)
def test_stochastic_rounding_is_unbiased(element):
    x = np.tile(np.float32([0.01, -0.3, 1.1, -2.7, 5.2, 6]), (40_000, 1))
    values = ferrule.fake_quantize(x, Cast(element), seed=7).astype(np.float64)
    assert [len(np.unique(column)) for column in values.T] == [2, 2, 2, 2, 2, 1]
    assert (np.abs(values.mean(0) - x[0]) <= 4 * values.std(0) / np.sqrt(len(x))).all()


def test_a_seed_means_the_same_in_every_type():
    x = normal((32, 64))

    def codes(seed):
        return ferrule.quantize(x, "mxfp4", seed=seed).codes().tobytes()

    large = 2**32 - 5
    seeds = (large, np.uint32(large), np.int32(-5), np.array([large]), np.array(-5, np.int32))
    assert len({codes(seed) for seed in seeds}) == 1
    assert len({codes(seed) for seed in (None, 0, 1, large, 2**32, 2**64 - 5)}) == 6


@pytest.mark.parametrize("recipe", [Current("e4m3"), NVFP4()], ids=repr)
def test_parts_that_share_a_maximum_equal_the_whole(recipe):
    x = normal((64, 32))
    whole, largest = ferrule.quantize(x, recipe), ferrule.amax(x)
    assert_same_bits(largest, np.abs(x).max().reshape(1))
    for given in (largest, largest[0], float(largest[0]), largest.reshape(1, 1)):
        halves = [ferrule.quantize(half, recipe, amax=given) for half in np.split(x, 2)]
        assert_same_bits(np.concatenate([q.dequantize() for q in halves]), whole.dequantize())
        assert_same_bits(halves[0].amax, largest)


@pytest.mark.parametrize(
    "options",
    [{}, {"margin": -1, "algo": "most_recent"}, {"margin": 2, "hold_on_zero": True}],
    ids=str,
)
def test_a_batch_of_delayed_states_follows_the_reference(options):
    recipe, rng = Delayed("e5m2", history_len=3, **options), np.random.default_rng(2)
    states = recipe.init(4)
    wanted = [(np.ones(1, np.float32), np.zeros(3, np.float32))] * 4
    for _ in range(12):
        maxima = []
        for index, (m, history) in enumerate(wanted):
            x = awkward(rng, (5, 9), np.float32, rng.random() < 0.8)
            x = x if rng.random() < 0.8 else np.zeros_like(x)
            q = ferrule.quantize(x, recipe, state=states[index])
            result = reference.quantize(x, "delayed", "e5m2", multiplier=m)
            assert_same_bits(q.codes(), result.codes)
            assert_same_values(q.dequantize(), result.values)
            maxima.append(q.amax)
            largest = reference.amax(x)
            wanted[index] = reference.delayed_update(m, history, largest, "e5m2", **options)
        before = states.history.copy(), states
        states = recipe.update(states, np.concatenate(maxima))
        assert_same_bits(before[1].history, before[0])
        assert_same_bits(states.multiplier, np.stack([m for m, _ in wanted]))
        assert_same_bits(states.history, np.stack([history for _, history in wanted]))


def test_measure_equals_float64_sums():
    x = normal((70, 96), ml_dtypes.bfloat16)
    y = ferrule.quantize(x, "mxfp4").dequantize("float32")
    x[0, 0], y[0, 1] = np.inf, np.nan
    wide = x.astype(np.float64).ravel()[2:]
    difference = wide - y.ravel()[2:]
    found = measure(x[:30], y[:30]).plus(measure(x[30:], y[30:]))
    assert found.signal == pytest.approx(wide @ wide, rel=1e-6)
    assert found.noise == pytest.approx(difference @ difference, rel=1e-6)
    assert (found.max_error, found.nonfinite) == (np.abs(difference).max(), 2)
    assert found.snr_db == pytest.approx(10 * np.log10(wide @ wide / (difference @ difference)))
    assert ErrorStats(signal=1.0).snr_db == np.inf

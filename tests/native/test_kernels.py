"""Every build of the CPU kernels against the vectors and the NumPy reference."""

import contextlib
import ctypes
import functools
import itertools

import numpy as np
import pytest

from ferrule.core import cpu
from tests.native import cases
from tests.native.backends import ON_X86, emulated, guarded, running_on
from tests.quant import feedback, products
from tests.quant.vectors import assert_same_bits

NATIVE = cpu.available_isas()
EMULATED = [isa for isa in ("neon", "avx512") if isa not in NATIVE and ON_X86 and "avx2" in NATIVE]


@pytest.fixture(
    scope="module", params=[*NATIVE, *(pytest.param(i, id=f"cross-{i}") for i in EMULATED)]
)
def implementation(request, tmp_path_factory):
    if request.param in NATIVE:
        yield guarded(request.param)
    else:
        with emulated(request.param, tmp_path_factory.mktemp(request.param)) as found:
            yield found


@pytest.fixture
def build(implementation):
    with running_on(implementation):
        yield


def test_the_vectors_match(build):
    cases.check_vectors()


def test_every_recipe_matches_the_reference(build):
    cases.check_cases()


def test_blocks_of_any_size_match_the_reference(build):
    cases.check_odd_blocks()


def test_rounding_with_feedback_matches_the_reference(build):
    feedback.check()


def test_large_transposed_outputs_match_the_reference(build):
    cases.check_repeated("cast-e4m3", (4, 16), "colwise")


def test_every_code_decodes_under_every_scale(build):
    cases.check_decoding()


@pytest.mark.parametrize("check", products.CHECKS, ids=lambda check: check.__name__[6:])
def test_products_match_float64(build, check):
    check()


def test_measure_matches_numpy(build):
    cases.check_measure()


@pytest.fixture(scope="module")
def portable_results():
    with running_on(guarded("portable")):
        return cases.results_of_any_bits()


def test_any_input_gives_the_bits_of_the_portable_build(portable_results, build):
    for what, arrays in cases.results_of_any_bits().items():
        for position, pair in enumerate(zip(arrays, portable_results[what], strict=True)):
            assert_same_bits(*pair, f"{what}: array {position}")


def test_empty_matrices_keep_their_shapes_and_fill_their_scales(build):
    for (kind, element, options), shape in itertools.product(
        cases.RECIPES.values(), [(0, 32), (32, 0)]
    ):
        layout = cases.scale_layouts(kind)[-1]
        case = cases.Case(kind, element, options, np.zeros(shape, np.float16), layout)
        for q in case.quantize("both"):
            assert q.data.size == 0
            assert q.dequantize().shape == shape
            assert q.amax is None or q.amax == 0
            if options.get("block") == (1, None):
                lines = shape[q.layout == "colwise"]
                assert q.scale.ravel().tolist() == [1] * lines


@contextlib.contextmanager
def float_mode(rounding, flush):
    """Changes the control register through the C library's image of it."""
    libm, image = ctypes.CDLL("libm.so.6"), ctypes.c_uint32 * 8
    before, after = image(), image()
    libm.fegetenv(before)
    changed = image(*before)
    word, flush_bits, shift = (7, 0x8040, 13) if ON_X86 else (0, 1 << 24, 22)
    changed[word] |= rounding << shift | flush * flush_bits
    libm.fesetenv(changed)
    try:
        yield
        libm.fegetenv(after)
    finally:
        libm.fesetenv(before)
    assert after[word] >> 6 == changed[word] >> 6, "the kernel did not restore the caller's mode"


def test_the_test_really_changes_the_mode():
    tiny, one = np.float32([1e-40, 1])
    with float_mode(3, flush=True), np.errstate(under="ignore"):
        results = [tiny * one, one - np.float32(1e-30)]
    assert results == [0, np.nextafter(one, 0, dtype=np.float32)]


@pytest.mark.parametrize(("rounding", "flush"), [(0, True), (1, False), (2, False), (3, True)])
@pytest.mark.parametrize("isa", NATIVE)
def test_the_callers_floating_point_mode_changes_nothing(isa, rounding, flush):
    with running_on(guarded(isa, functools.partial(float_mode, rounding, flush))):
        for case in cases.cases()[rounding * 2 : 6 * len(cases.RECIPES) : 10]:
            case.check()
        cases.check_repeated("nvfp4", (2, 2), "both")
        cases.check_decoding()

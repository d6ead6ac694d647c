"""What <ferrule/kernel.h> gives to authors, through the kernels of header_kernels.cc."""

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule import Code
from tests.sources.support import HERE
from tests.support import need, run_python

NARROW_TYPES = [np.float16, ml_dtypes.bfloat16]


def assert_same_floats(actual, expected):
    """Bit for bit, but for the payload of a NaN."""
    nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float32)), nan)
    assert actual[~nan].tobytes() == expected[~nan].tobytes()


@pytest.mark.parametrize("narrow", NARROW_TYPES)
def test_every_16_bit_float_widens_exactly(lib, narrow):
    x = np.arange(2**16, dtype=np.uint16).view(narrow)
    assert_same_floats(lib.convert(x, "float32"), x.astype(np.float32))


@pytest.mark.parametrize("narrow", NARROW_TYPES)
def test_narrowing_rounds_like_numpy_at_and_beside_every_tie(lib, narrow):
    # Every tie of both types has its lowest twelve bits clear.
    bits = (np.arange(2**20, dtype=np.uint32) << 12)[:, None] + np.uint32([0, 1, 0xFFF])
    x = bits.view(np.float32)
    with np.errstate(all="ignore"):
        assert_same_floats(lib.convert(x, narrow), x.astype(narrow))


def test_dispatch_names_a_type_that_it_has_no_case_for(lib):
    with pytest.raises(ferrule.Error, match="no case for dtype int32") as caught:
        lib.convert(np.ones(1, np.int32), "float32")
    assert caught.value.code is Code.UNIMPLEMENTED


def test_three_ways_of_indexing_follow_the_strides(lib):
    ferrule.testing.check(lib.gather, lambda x: (x, x, x), frameworks=[])


def test_a_view_of_the_wrong_type_is_refused(lib):
    with pytest.raises(ferrule.Error, match=r"the C\+\+ code expects uint8, but got float32"):
        lib.codes(np.ones(2, np.float32))


def test_a_byte_view_reads_the_codes_of_small_floats(lib):
    types = ["float8_e4m3fn", "float8_e8m0fnu", "float6_e2m3fn", "float4_e2m1fn", "int4", "uint8"]
    ferrule.testing.check(lib.codes, lambda x: x, values={"T": types}, frameworks=[])


@pytest.mark.parametrize(("x", "first"), [(None, -1), (np.float32([7]), 7)])
def test_scalars_and_optional_arrays_arrive(lib, x, first):
    seen = lib.scalars(x, -128, 0.1, True, "a rather long string")
    assert seen.tolist() == [first, -128, 0.1, 1, 20]


def test_an_integer_is_never_cut_to_fit_its_parameter(lib):
    with pytest.raises(ferrule.Error, match=r"argument 1 .* must fit its parameter's type"):
        lib.scalars(None, 128, 0.0, False, "")


def test_a_function_that_forgets_its_outputs_says_so(lib):
    with pytest.raises(ferrule.Error, match=r"takes 1 arguments, but got 2.*then the outputs"):
        lib.too_few(np.ones(1, np.float32))


@pytest.mark.parametrize("code", list(Code)[1:])
def test_an_error_carries_its_code_note_file_and_line(lib, code):
    with pytest.raises(ferrule.Error, match=r"the cause; in step 1 of 2\.5") as caught:
        lib.propagate(int(code))
    source = HERE / "header_kernels.cc"
    assert (caught.value.code, caught.value.file) == (code, str(source))
    assert "// The origin." in source.read_text().splitlines()[caught.value.line - 1]


def test_a_note_is_not_evaluated_on_success(lib):
    assert lib.propagate(0).tolist() == [0]


def test_an_ignored_error_still_makes_its_call(lib):
    assert lib.ignore().tolist() == [1]


@pytest.mark.parametrize(
    ("what", "code"),
    [
        ("bad_alloc", Code.RESOURCE_EXHAUSTED),
        ("invalid_argument", Code.INVALID_ARGUMENT),
        ("out_of_range", Code.OUT_OF_RANGE),
        ("runtime_error", Code.INTERNAL),
        ("status", Code.DATA_LOSS),
        ("int", Code.UNKNOWN),
    ],
)
def test_no_exception_crosses_the_boundary(lib, what, code):
    with pytest.raises(ferrule.Error) as caught:
        lib.throws(what)
    assert caught.value.code is code
    assert lib.throws("nothing") is None


@pytest.mark.parametrize("count", [0, 1, 5, 1001])
def test_nested_parallel_loops_visit_each_item_once(lib, count):
    assert lib.visit(count, False)[0].tolist() == [1] * count


def test_parallel_for_uses_several_threads(header_library):
    source = f"import ferrule; print(ferrule.load({str(header_library)!r}).visit(1000, True)[1][0])"
    assert run_python(source, env={"FERRULE_NUM_THREADS": "2"}).strip() == "2"


def test_a_bad_number_of_threads_is_refused(header_library):
    source = f"""
        import ferrule
        try:
            ferrule.load({str(header_library)!r})
        except ferrule.Error as error:
            print(error)
    """
    assert "is 'many', but must be" in run_python(source, env={"FERRULE_NUM_THREADS": "many"})


@pytest.mark.parametrize("by_throwing", [False, True])
def test_a_failure_inside_parallel_for_reaches_the_caller(lib, by_throwing):
    with pytest.raises(ferrule.Error, match="item 900") as caught:
        lib.fail_in_loop(by_throwing)
    assert caught.value.code is Code.OUT_OF_RANGE


def test_plain_tvm_ffi_calls_an_export_and_its_stream_arrives(header_library):
    tvm_ffi = need("tvm_ffi")
    module, seen = tvm_ffi.load_module(str(header_library)), np.zeros(1, np.int64)
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cpu", 0), 0x1234):
        module.stream_of(np.ones(1, np.float32), seen)
    assert seen.tolist() == [0x1234]

"""The native checks, from NumPy: what reaches a kernel, and what never does."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import ferrule
from ferrule.frameworks.numpy.adapter import DISPATCH
from tests.kernels.sample_kernels import affine, copy, declare, random, scale_
from tests.support import need

X, W = random(3, 4), random(4)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (
            lambda: affine(X, W.astype("f8")),
            ferrule.DTypeError,
            "affine: dtype of w is expected to be float32, but got float64",
        ),
        (
            lambda: affine(X, random(5)),
            ferrule.ShapeError,
            "affine: shape of w is expected to be [n], but got (5,): n = 4, fixed by x",
        ),
        (
            lambda: affine(X, X),
            ferrule.ShapeError,
            "shape of w is expected to be [n], but got (3, 4)",
        ),
        (lambda: affine(X), ferrule.SignatureError, "missing argument 'w'"),
        (lambda: affine(X, W, 1, 2), ferrule.SignatureError, "takes 3 arguments, but got 4"),
        (lambda: affine(X, W, x=X), ferrule.SignatureError, "got x twice"),
        (lambda: affine(X, W, eps=1.0), ferrule.SignatureError, "has no argument eps"),
        (lambda: affine(X, [1, 2, 3, 4]), ferrule.SignatureError, "w is expected to be a NumPy"),
        (lambda: affine(X, None), ferrule.SignatureError, "but got NoneType"),
        (lambda: affine(X, W, "1"), ferrule.DTypeError, "shift is expected to be float"),
        (lambda: affine(X, W, True), ferrule.DTypeError, "shift is expected to be float"),
        (lambda: copy(np.array(["a"])), ferrule.DTypeError, "cannot take x"),
        (lambda: copy(np.ma.array(W, mask=True)), ferrule.DTypeError, "masked"),
        (lambda: copy(np.zeros([1] * 9)), ferrule.ShapeError, "at most 8"),
        (lambda: affine(X, W, out=(X, X)), ferrule.SignatureError, "out= holds 2"),
        (lambda: scale_(np.broadcast_to(W, (4,)), 2.0), ferrule.ShapeError, "read-only"),
        (lambda: scale_(W.astype(">f4"), 2.0), ferrule.ShapeError, "native byte order"),
    ],
)
def test_a_bad_call_names_its_cause(call, kind, message):
    with pytest.raises(kind) as caught:
        call()

    assert message in str(caught.value)


def test_inputs_that_need_a_copy_give_the_right_values(tmp_path):
    X.tofile(tmp_path / "x")
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(3, 4)
    mapped = np.memmap(tmp_path / "x", np.float32, "r", shape=(3, 4))

    for x in np.asfortranarray(X), X[::-1].copy()[::-1], X.astype(">f4"), unaligned, mapped:
        assert_array_equal(affine(x, W, 0), X * W)


def test_an_output_may_be_one_of_the_inputs():
    reverse = declare(
        "(x: float32[n]) -> (y: float32[n])",
        lambda x, y: [y.put(i, v) for i, v in enumerate(x[::-1])],
    )
    x = np.arange(4, dtype=np.float32)

    assert_array_equal(reverse(x, out=x), [3, 2, 1, 0])


def test_two_written_arrays_may_not_overlap():
    swap = declare("(mut a: float32[n], mut b: float32[n]) -> ()", lambda a, b: None)
    x = random(6)

    with pytest.raises(
        ferrule.ShapeError, match="a is written, so it is expected to be apart from b"
    ):
        swap(x[:4], x[2:])


def test_a_strided_array_is_read_and_written_where_it_lies():
    double = declare("(mut strided x: float32[m, n]) -> ()", lambda x: np.multiply(x, 2, out=x))
    x = np.ones((2, 4), np.float32)

    double(x[:, ::-2].T)

    assert_array_equal(x, [[1, 2, 1, 2]] * 2)


def test_unpacked_fp4_is_packed_and_packed_outputs_are_bytes():
    values = np.array([6, 0, 1, 1, 2, 2, 4, 4], ml_dtypes.float4_e2m1fn)

    assert copy(values).tobytes().hex() == "07224466"
    assert values.astype("f4").tolist() == [6, 0, 1, 1, 2, 2, 4, 4]
    with pytest.raises(ferrule.ShapeError, match="multiple of 2"):
        copy(values[:3])


def test_outputs_are_aligned_for_every_framework():
    assert {copy(np.zeros(size, "u1")).ctypes.data % 64 for size in (1, 7, 999, 5 << 20)} == {0}


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        (9 * 2**59, "overflows 64 bits"),
        (2**70, "overflows 64 bits"),
        (-9, "negative"),
        (3, "multiple"),
    ],
)
def test_impossible_sizes_are_refused(size, cause):
    kernel = declare("(k: int) -> (y: float32[k * 3, k / 9])", lambda k, y: None)

    with pytest.raises(ferrule.ShapeError, match=cause):
        kernel(size)


def test_a_tvm_ffi_function_runs_with_its_own_argument_order():
    tvm_ffi = need("tvm_ffi")

    def outputs_first(y, n, x):
        np.from_dlpack(y)[...] = np.from_dlpack(x) + n

    kernel = ferrule.kernel("checked::shifted(x: float32[n]) -> (y: float32[n])")
    kernel.implement(tvm_ffi.convert(outputs_first), order=("y", "n", "x"))

    assert_array_equal(kernel(W), W + 4)
    with pytest.raises(ferrule.SignatureError, match="leaves out y"):
        kernel.implement(outputs_first, order=("x",))


# Each signature, with a rule for its output's shape that shares no code with Ferrule's.
RULES = {
    "(a: T[..., n], b: T[n], k: int) -> (y: T[..., n + k]) where T in {float32, int16}": (
        lambda a, b, k: a and b == a[-1:] and a[-1] + k >= 0 and (*a[:-1], a[-1] + k)
    ),
    "(a: T[m, *s], strided b: T[*s, k], k: int) -> (y: T[cdiv(m, k), *s])"
    " where T in {float32, int16}": (
        lambda a, b, k: a and k > 0 and b == (*a[1:], k) and (-(-a[0] // k), *a[1:])
    ),
    "(strided a: T[m, n], b: T[n / 2], k: int) -> (y: T[align(m, 4), n * k])"
    " where T in {float32, int16}": (
        lambda a, b, k: (
            len(a) == 2 and b == (a[1] / 2,) and a[1] * k >= 0 and (a[0] + -a[0] % 4, a[1] * k)
        )
    ),
}
RECEIVED = []
KERNELS = {
    text: declare(text, lambda a, b, k, y: RECEIVED.append((a.copy(), b.copy()))) for text in RULES
}


@st.composite
def arrays(draw, shape):
    """Any order of axes in memory, with gaps, reversed, repeated or byte-swapped."""
    element = draw(st.sampled_from(["<f4"] * 6 + [">f4", "<i2", "<f8"]))
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    sizes = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    base = np.arange(np.prod(sizes, dtype=int)).astype(element).reshape(sizes)
    array = base[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    return (
        np.broadcast_to(array[..., :1], shape) if shape and draw(st.integers(0, 5)) == 5 else array
    )


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(RULES)), st.data())
def test_a_random_call_is_right_or_raises(text, data):
    shapes = st.lists(st.integers(0, 4), max_size=3).map(tuple)
    first, k = data.draw(shapes), data.draw(st.integers(-2, 4))
    likely = [first[-1:], (*first[1:], abs(k)), tuple(n // 2 for n in first[1:])]
    second = data.draw(st.just(likely[list(RULES).index(text)]) | shapes)
    a, b = data.draw(arrays(first)), data.draw(arrays(second))
    types_fit = a.dtype.name == b.dtype.name != "float64"
    expected = types_fit and RULES[text](first, second, k)
    kernel = KERNELS[text]
    RECEIVED.clear()
    event("fits" if expected else "refused")

    if expected:
        y = kernel(a, b, k)
        assert (y.shape, y.dtype.name) == (expected, a.dtype.name)
        for received, sent in zip(RECEIVED[0], (a, b), strict=True):
            assert_array_equal(received, sent)
        # Tracers check with the Python rules alone.
        assert DISPATCH.bind(kernel, [a, b, k]).outputs[0].shape == expected
    else:
        with pytest.raises((ferrule.ShapeError, ferrule.DTypeError)):
            kernel(a, b, k)
        assert not RECEIVED


def test_a_wrong_dtype_argument_is_named():
    cast = ferrule.kernel("checked::cast_to(x: float32[n], U: dtype) -> (y: U[n])")

    with pytest.raises(ferrule.DTypeError, match="cast_to: U is expected to be a dtype, but 'f33'"):
        cast(W, "f33")

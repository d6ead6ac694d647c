"""Kernels that are wrong on purpose, and what ferrule.testing.check says of them."""

import numpy as np
import pytest

import ferrule
from ferrule.testing import CheckError, check
from tests.sources.support import declare, declare_rms_norm, implemented, rms_norm_reference
from tests.support import need

ROWS = "(x: float32[..., n]) -> (y: float32[..., n])"


def computing(rest, function):
    """A kernel whose one output is `function` of its arguments."""
    return implemented(
        rest, lambda *values: np.copyto(values[-1], function(*values[:-1]), "unsafe")
    )


def fails(kernel, reference, words, **options):
    with pytest.raises(CheckError, match=words) as caught:
        check(kernel, reference, **{"frameworks": [], **options})
    return str(caught.value)


def double(x, *_):
    return 2 * x


def test_the_faulty_kernel_passes_with_no_fault(lib):
    assert check(lib.faulty, double, values={"fault": "none"}, frameworks=[]).passed["guarded cpu"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("writes after", "writes outside y: bytes 120 to 123 .* it has 120 bytes"),
        ("writes before", "writes outside y: bytes -4 to -1"),
        ("writes when empty", "writes outside y: bytes 0 to 3 .* it has 0 bytes"),
        ("writes after scratch", "writes outside work"),
        ("writes after the input", "writes outside x"),
        ("writes the input", "writes to its input x, which is not declared mut"),
        ("restores the input", "writes to its input x, though it restores"),
        ("skips the tail", "leaves 9 of the 8777 stored elements of y unwritten"),
        ("accumulates", "reads an output before writing it"),
        ("reads after", "reads outside its inputs"),
        ("ignores strides", r"(?s)case: .*\(transposed\)"),
    ],
)
def test_a_native_kernel_that_strays_is_caught(lib, fault, words):
    fails(lib.faulty, double, words, values={"fault": fault})


def test_a_python_kernel_that_writes_to_an_input_is_caught():
    fails(computing(ROWS, lambda x: np.multiply(x, 2, out=x)), double, "read-only")


@pytest.mark.parametrize(
    "mixing",
    [
        lambda x: x - x.sum(),
        lambda x: x + np.arange(x.size).reshape(x.shape),
        lambda x: x * x.ndim,
    ],
    ids=["reads other items", "knows its place", "knows the rank"],
)
def test_a_broken_batch_promise_is_caught_even_if_the_reference_agrees(mixing):
    fails(computing(ROWS, mixing), mixing, r"breaks the promise of `\.\.\.`")
    check(computing(ROWS.replace("...", "*s"), mixing), mixing, frameworks=[])


def test_a_sum_over_the_batch_breaks_its_promise():
    fails(computing("(x: float32[...]) -> (y: float32[])", np.sum), np.sum, "breaks the promise")


def test_a_wrong_value_is_shown_with_its_place_and_case():
    def wrong(x):
        return 2 * x + (np.arange(x.shape[-1]) == 3)

    message = fails(computing(ROWS, wrong), double, "y differs from the reference in 6 of 30")
    assert "at [0, 0, 3] it is" in message
    assert message.endswith("in: guarded cpu\n  case: x: float32[2, 3, 5]")


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x, w, eps: rms_norm_reference(x, w, 1e-6),
        lambda x, w, eps: rms_norm_reference(x.astype(np.float16), w, eps),
        lambda x, w, eps: rms_norm_reference(x, w, eps) * (1 if x.itemsize == 4 else 1.05),
        lambda x, w, eps: rms_norm_reference(x, w, eps) * np.where(x > 1, np.nan, 1),
    ],
    ids=["ignores eps", "half precision", "bfloat16 only", "NaN"],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_small_mistakes_in_values_are_caught(wrong):
    kernel = declare_rms_norm()
    kernel.implement(lambda x, w, eps, y: np.copyto(y, wrong(x, w, eps), "unsafe"))
    fails(kernel, rms_norm_reference, "y differs from the reference")


def test_integers_and_8_bit_floats_are_held_to_the_last_bit():
    big = computing("(x: int64[n]) -> (y: int64[n])", lambda x: x + 2**60 + 1)
    fails(big, lambda x: x + 2**60, "y differs")
    narrow = computing("(x: float32[n]) -> (y: float8_e4m3fn[n])", lambda x: x * 1.01)
    fails(narrow, lambda x: x, "y differs")


def test_a_tolerance_can_be_given():
    kernel = computing(ROWS, lambda x: 2.002 * x)
    fails(kernel, double, "y differs")
    check(kernel, double, rtol=2e-3, frameworks=[])
    fails(kernel, double, "y differs", rtol=0, atol=1e-4)


def test_a_failure_on_empty_arrays_is_caught_unless_the_sizes_are_given():
    kernel = computing(ROWS, lambda x: 2 * x.reshape(-1, x.shape[-1]).reshape(x.shape))
    fails(kernel, double, r"(?s)raised ValueError.*\[2, 3, 0\]")
    check(kernel, double, values={"n": [1, 9]}, frameworks=[])


def test_a_forgotten_optional_argument_is_caught():
    kernel = computing("(x: float32[n], b: float32[n]?) -> (y: float32[n])", np.add)
    fails(kernel, lambda x, b: x if b is None else x + b, "b=None")


def test_a_wrong_mut_array_is_caught():
    kernel = implemented("(mut x: float32[n]) -> ()", lambda x: np.multiply(x, 3, out=x))
    fails(kernel, double, "x differs")


def test_a_wrong_fallback_is_caught_behind_a_right_backend():
    kernel = computing(ROWS, lambda x: 3 * x)
    kernel.implement(lambda x, y: np.multiply(x, 2, out=y), backend="onednn")
    fails(kernel, double, "in: guarded cpu")


def product(vjp):
    kernel = computing("(a: float32[n], b: float32[n]) -> (y: float32[n])", np.multiply)
    kernel.vjp(lambda inputs, outputs, cotangents: vjp(*inputs, *cotangents))
    return kernel


@pytest.mark.parametrize(
    "vjp",
    [
        lambda a, b, dy: (dy * b, dy * a * 1.02),
        lambda a, b, dy: (dy * b, a),
        lambda a, b, dy: (dy * b, None),
        lambda a, b, dy: (dy * b, a * np.nan),
    ],
    ids=["2% off", "no cotangent", "None", "NaN"],
)
def test_a_wrong_gradient_is_caught_unless_it_is_left_out(vjp):
    fails(product(vjp), np.multiply, "the gradient of b differs")
    check(product(vjp), np.multiply, gradients=["a"], frameworks=[])


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle"])
def test_a_gradient_that_is_wrong_in_one_framework_is_caught_there(framework):
    need(framework)
    kernel = product(lambda a, b, dy: (dy * b, dy * (a if isinstance(a, np.ndarray) else b)))
    check(kernel, np.multiply, frameworks=[])
    fails(kernel, np.multiply, f"in: {framework} gradient", frameworks=[framework], compiled=False)


def test_a_kernel_that_is_wrong_only_under_vmap_is_caught():
    need("torch")
    kernel = computing(ROWS, lambda x: x * (2 if x.ndim <= 3 else 0))
    fails(kernel, double, "in: torch vmap", frameworks=["torch"], compiled=False)


def test_a_check_error_fails_a_test_and_is_ferrules():
    assert issubclass(CheckError, AssertionError)
    assert issubclass(CheckError, ferrule.Error)


def test_a_kernel_with_nothing_to_run_does_not_pass():
    with pytest.raises(ferrule.Error, match="no implementation for cpu"):
        check(declare(ROWS), double)
    kernel = implemented("(x: T[n]) -> (y: T[n])", double, dtypes="int8")
    with pytest.raises(ferrule.DTypeError, match="no implementation for cpu, T = float32"):
        check(kernel, double, values={"T": "float32"})

"""A kernel looks like a Python function."""

import inspect
import pydoc
import warnings

import numpy as np
import pytest

import ferrule
from tests.kernels.sample_kernels import affine, declare, random


def test_inspect_and_help_show_the_arguments_and_the_docstring():
    kernel = ferrule.kernel(
        "looks::norm(x: T[n], w: T[n]?, pad: int[2] = (0, 1), k: int) -> (y: T[n], aux r: T[])",
        doc="Divides by the length.",
    )

    assert str(inspect.signature(kernel)) == (
        "(x: T[n], w: T[n]? = None, pad: int[2] = (0, 1), k: int, *, out=None) -> (T[n], T[])"
    )
    assert kernel.__name__ == kernel.using("cpu").__name__ == "norm"
    page = pydoc.render_doc(kernel, renderer=pydoc.plaintext)
    assert "Divides by the length." in page and "x: T[n]" in page
    assert "signature" in inspect.signature(ferrule.Kernel).parameters
    assert affine.__doc__ == str(affine.signature)
    assert str(inspect.signature(declare("(lambda: float) -> ()", print))).startswith("(lambda")


def test_implement_is_a_decorator_with_options():
    kernel = ferrule.kernel("looks::fill(x: T[n]) -> (y: T[n])")

    @kernel.implement(backend="onednn", dtypes="float32", order=("y",))
    def fill(y):
        """All sevens."""
        y.fill(7)

    assert kernel(random(2)).tolist() == [7, 7] and kernel.backends == ("onednn",)
    assert kernel.__doc__ == fill.__doc__ == "All sevens."


def test_an_implementation_that_returns_its_result_is_warned_once():
    kernel = declare("(x: T[n]) -> (y: T[n])", lambda x, y: x + np.float32(0.123))

    with pytest.warns(UserWarning, match="returned a new array.*write into y") as caught:
        for x in (random(0), random(5), random(5), random(5).astype("f8")):
            kernel(x)

    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.mark.parametrize(
    "function",
    [lambda x, y: np.negative(x, out=y), lambda x, y: (np.copyto(y, x), x.copy()), lambda x, y: 0],
)
def test_one_that_writes_its_result_is_not(function):
    with warnings.catch_warnings(action="error"):
        declare("(x: T[n]) -> (y: T[n])", function)(random(5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: affine.vjp(print, saves=("x", "z")), "takes x, w, shift, y, but got 'z'"),
        (lambda: affine.jvp(None), "the jvp must be callable"),
        (lambda: affine.autocast("half"), "takes 'lower' or 'float32'"),
    ],
)
def test_a_wrong_rule_is_refused(call, message):
    with pytest.raises(ferrule.SignatureError, match=message):
        call()


@pytest.mark.parametrize("compute", [lambda x: x * np.nan, lambda x: x.astype("f8") / 7])
def test_returning_what_was_also_written_is_not_warned(compute):
    def function(x, y):
        y[...] = result = compute(x)
        return result

    with warnings.catch_warnings(action="error"):
        declare("(x: T[n]) -> (y: T[n])", function)(random(5))


def test_a_first_call_on_zeros_does_not_hide_the_warning():
    kernel, zeros = declare("(x: T[n]) -> (y: T[n])", lambda x, y: 2 * x), np.zeros(5, "f4")

    kernel(zeros, out=zeros.copy())

    with pytest.warns(UserWarning, match="returned a new array"):
        kernel(random(5), out=zeros)

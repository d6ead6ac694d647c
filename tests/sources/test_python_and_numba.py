"""Python callables and Numba functions, as they are."""

import numpy as np
import pytest

import ferrule
from tests.sources.support import (
    check_everywhere,
    declare_rms_norm,
    implemented,
    rms_norm_reference,
)
from tests.support import need


def test_python_rms_norm_passes_the_check():
    kernel = declare_rms_norm()

    @kernel.implement
    def rms_norm(x, w, eps, y):
        squares = np.einsum("...i,...i", *[x.astype(np.float32)] * 2)[..., None]
        y[...] = x / np.sqrt(squares / max(len(w), 1) + np.float32(eps)) * w

    check_everywhere(kernel)


def test_numba_rms_norm_passes_the_check():
    kernel = declare_rms_norm("float32")

    @kernel.implement
    @need("numba").njit
    def rms_norm(x, w, eps, y):
        n, x_flat, y_flat = len(w), x.reshape(x.size), y.reshape(y.size)
        for start in range(0, x.size, max(n, 1)):
            squares = 0.0
            for i in range(n):
                squares += x_flat[start + i] ** 2
            for i in range(n):
                y_flat[start + i] = x_flat[start + i] / np.sqrt(squares / n + eps) * w[i]

    check_everywhere(kernel)


def test_a_function_with_declared_types_takes_read_only_inputs():
    @need("numba").njit("void(float32[:], float64, float32[::1])")
    def scale(x, factor, y):
        for i in range(len(x)):
            y[i] = x[i] * factor

    kernel = implemented("(strided x: float32[n], factor: float) -> (y: float32[n])", scale)
    ferrule.testing.check(kernel, lambda x, factor: x * factor, frameworks=[])


def test_a_generalized_ufunc_serves_batch_axes():
    @need("numba").guvectorize(
        "void(float32[:], float32[:], float64, float32[:])", "(n),(n),()->(n)"
    )
    def rms_norm(x, w, eps, y):
        squares = 0.0
        for value in x:
            squares += value * value
        for i in range(len(x)):
            y[i] = x[i] / np.sqrt(squares / len(x) + eps) * w[i]

    kernel = declare_rms_norm("float32")
    kernel.implement(rms_norm)
    ferrule.testing.check(kernel, rms_norm_reference, frameworks=[])


def test_numba_refuses_to_compile_a_write_to_an_input():
    @need("numba").njit
    def spoil(x):
        x[0] = 0

    x = np.ones(1, np.float32)
    with pytest.raises(Exception, match="readonly"):
        implemented("(x: float32[1]) -> ()", spoil)(x)
    assert x[0] == 1

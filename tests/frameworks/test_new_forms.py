"""Lists, optional values, `aux` and `saves` in each framework, eagerly and compiled."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from tests.frameworks.drivers import MODES, driver_for
from tests.kernels.sample_kernels import random
from tests.kernels.training_kernels import (
    add_norm_reference,
    make_add_norm,
    scale_each,
    scale_each_reference,
    step_,
)

ADD_NORM = make_add_norm()
X, R, W = random(3, 4), random(3, 4, seed=1), random(4)
WITH_GRADIENTS = [mode for mode in MODES if mode != "numpy"]


def test_lists_and_optional_values_pass_the_check():
    report = ferrule.testing.check(scale_each, scale_each_reference, values={"picks": [(), (1, 2)]})

    assert {"torch.compile gradient", "jax vmap", "torch vmap", "paddle gradient"} <= {
        *report.passed
    }


def test_aux_saves_forward_mode_and_autocast_pass_the_check():
    kernel = make_add_norm(jvp=True).autocast("lower")

    report = ferrule.testing.check(kernel, add_norm_reference, values={"T": "float32"})

    assert {"torch forward mode", "jax forward mode", "torch autocast"} <= {*report.passed}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("has_top", [False, True])
def test_lists_and_optional_arrays_are_written(mode, has_top):
    driver = driver_for(mode)

    def update(a, b, da, db, top):
        (a, b), top, largest = step_([a, b], (da, db), top if has_top else None, None, (0, 1))
        assert (top is None) == (largest is None) == (not has_top)
        (a, b), *_ = step_([a, b], [da, db])
        return (a, b, top, largest) if has_top else (a, b)

    found = driver.run(update)(*map(driver.array, (X, W, R, W, random(2))))

    top = np.full(2, max((X - R).max(), 1))
    for actual, expected in zip(found, (X - 1.5 * R, -0.5 * W, top, top), strict=False):
        assert driver.owns(actual)
        assert_array_equal(driver.numpy(actual), expected)


@pytest.mark.parametrize("mode", WITH_GRADIENTS)
def test_a_gradient_through_aux_is_an_error_and_one_beside_it_is_not(mode):
    driver = driver_for(mode)
    call = driver.run(lambda x, r, w: ADD_NORM(x, r, w))

    def gradient(loss):
        return driver.gradients(lambda *arrays: loss(*call(*arrays)), *map(driver.array, (X, R, W)))

    assert_allclose(driver.numpy(gradient(lambda y, h, rstd: h.sum())[1]), 1)
    # Paddle wraps what a backward pass raises, and a static graph names only the operator.
    message = "kernel" if mode == "paddle-compiled" else "kernel: .* through rstd, which is aux"
    for loss in (lambda y, h, rstd: rstd.sum(), lambda y, h, rstd: y.sum() + rstd.mean()):
        with pytest.raises((ferrule.Error, OSError, SystemError), match=message):
            gradient(loss)

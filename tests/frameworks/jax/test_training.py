"""`saves`, forward mode, and what JAX programs pass beside their arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from tests.kernels.sample_kernels import affine, copy, random
from tests.kernels.training_kernels import add_norm_reference, make_add_norm, scale_each, step_
from tests.support import need

jax = need("jax")
jnp = jax.numpy

ADD_NORM, SMOOTH = make_add_norm(jvp=True), make_add_norm(saves=("w", "h"), jvp=True)
X, R, W = map(jnp.asarray, (random(3, 4), random(3, 4, seed=1), random(4)))
RUNS = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])


@RUNS
@pytest.mark.parametrize("jvp", [False, True])
def test_only_what_is_named_is_saved(run, jvp):
    kernel = make_add_norm(jvp=jvp)

    _, backward = jax.vjp(run(lambda *arrays: kernel(*arrays)[0]), X, R, W)

    saved = sorted(jax.tree.leaves(backward), key=np.size)
    _, h, rstd = kernel(X, R, W)
    assert len(saved) == 3 and all(map(np.array_equal, saved, (rstd, W, h)))


def loss_of(function):
    return lambda x: (function(x, R, W * x[0])[0] ** 3).sum()


SECOND = {
    "hessian": jax.hessian,
    "forward twice": lambda f: jax.jacfwd(jax.jacfwd(f)),
    "reverse twice": lambda f: jax.jacrev(jax.jacrev(f)),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "of remat": lambda f: jax.hessian(jax.checkpoint(f)),
    "of scan": lambda f: jax.jacrev(jax.grad(lambda x: jax.lax.map(f, x[None]).sum())),
    "forward scan": lambda f: jax.jacfwd(jax.jacfwd(lambda x: jax.lax.map(f, x[None]).sum())),
    "of vmap": lambda f: jax.hessian(lambda x: jax.vmap(f)(x[None]).sum()),
}


@pytest.mark.parametrize("second", SECOND.values(), ids=SECOND)
def test_second_derivatives_follow_the_rules(second):
    expected = jax.jit(jax.hessian(loss_of(add_norm_reference)))(X)

    assert_allclose(jax.jit(second(loss_of(SMOOTH)))(X), expected, atol=1e-2, rtol=1e-4)


@RUNS
@pytest.mark.parametrize("second", [SECOND["hessian"], SECOND["reverse twice"]])
def test_a_second_derivative_through_a_saved_aux_value_is_an_error(run, second):
    with pytest.raises(ferrule.Error, match=r"kernel: .* through rstd"):
        run(second(loss_of(ADD_NORM)))(X)


@RUNS
def test_the_tangent_of_aux_is_an_error_only_where_it_is_used(run):
    def tangent(select):
        return np.asarray(
            run(lambda x: jax.jvp(lambda x: select(*ADD_NORM(x, R, W)), [x], [R])[1])(X)
        )

    assert_array_equal(tangent(lambda y, h, rstd: h + jax.lax.stop_gradient(rstd)[0]), R)
    for select in (lambda y, h, rstd: rstd, lambda y, h, rstd: y.sum() + rstd.sum()):
        with pytest.raises(ferrule.Error, match="through rstd"):
            tangent(select)
    with pytest.raises(ferrule.Error, match="through rstd"):
        run(jax.jacfwd(lambda x: ADD_NORM(x, R, W)[2]))(X)


@RUNS
def test_a_hessian_without_a_jvp_names_the_kernel(run):
    with pytest.raises(ferrule.Error, match="affine: forward-mode"):
        run(jax.hessian(lambda w: (affine(X, w) ** 2).sum()))(W)


def test_numbers_that_keep_changing_reach_a_kernel_with_lists():
    ps = [X, W]
    for rate in (*np.arange(12) / 4, None):
        ps, *_ = step_(ps, [R, W], rate=rate)

    assert_array_equal(ps[0], X - 17.5 * R)


@RUNS
def test_numpy_constants_stand_beside_jax_arrays(run):
    x, w = np.asarray(X), np.asarray(W)

    found = run(
        lambda array: (affine(array, w), affine(x, array[0]), affine(array, w.astype("f8")))
    )(X)

    assert all(isinstance(y, jax.Array) for y in found)
    assert_array_equal(found, [x * w + 0.5, x * x[0] + 0.5, x * w + 0.5])


def test_a_numpy_integer_that_jax_would_wrap_is_refused():
    with pytest.raises(ferrule.DTypeError, match="does not fit int32"):
        affine(X, np.array([2**40 + 5] * 4))


def test_flax_parameters_are_arrays():
    nnx = need("flax.nnx")

    class Layer(nnx.Module):
        def __init__(self):
            self.x, self.w = nnx.Param(X), nnx.Param(W)

        def __call__(self):
            return affine(self.x, self.w).sum() + ferrule.fake_quantize(self.w, "fp8").sum()

    gradients = nnx.jit(nnx.grad(lambda layer: layer()))(Layer())

    assert_array_equal(gradients.w[...], X.sum(0) + 1)
    assert_array_equal(affine(X, w=nnx.Param(W)), X * W + 0.5)


@RUNS
def test_a_key_is_a_seed(run):
    x = jax.random.normal(jax.random.key(0), (8, 32))
    rounded = run(lambda seed: ferrule.fake_quantize(x, "mxfp4", seed=seed))

    first = rounded(jax.random.key(1))

    assert_array_equal(first, rounded(jax.random.PRNGKey(1)))
    assert (first != rounded(jax.random.key(2))).any()
    assert_array_equal(run(copy)(jax.random.key(7)), jax.random.PRNGKey(7))


def test_a_list_may_start_with_a_numpy_constant():
    ys, _ = scale_each([np.asarray(X), W])

    assert all(isinstance(y, jax.Array) for y in ys)
    assert_array_equal(ys[0], 2 * X)


def test_a_numpy_array_is_not_left_unwritten():
    with pytest.raises(ferrule.DeviceError, match="ps is written"):
        step_([np.array(W)], [W])
    with pytest.raises(ferrule.DeviceError, match="top is written"):
        step_([W], [W], top=np.array(W))


def test_forward_mode_beside_an_aux_output_makes_no_nan():
    with jax.debug_nans(True):
        _, tangent = jax.jvp(lambda x: SMOOTH(x, R, W)[1], (X,), (R,))

    assert_array_equal(tangent, R)

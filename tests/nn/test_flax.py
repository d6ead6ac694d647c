"""`dot_general` in Flax's layers."""

import pickle

import numpy as np
import pytest

import ferrule
from tests.quant.cases import normal, training_products
from tests.support import need

jax = need("jax")
nnx, linen = need("flax.nnx"), need("flax.linen")
X, DY = normal((2, 11, 64), seed=1), normal((2, 11, 32), seed=2)


def assert_references_products(y, dx, kernel, dkernel, preset):
    recipe = ferrule.recipes.resolve(preset)
    w, dw = (np.reshape(array, (64, 32)).T for array in (kernel, dkernel))
    wanted = training_products(X, w, DY, recipe.input, recipe.weight, recipe.grad, recipe.hadamard)
    for found, other in zip((y, dx, dw), wanted, strict=True):
        np.testing.assert_allclose(np.reshape(found, other.shape), other, atol=1e-4)


@pytest.mark.parametrize("preset", ["fp8-block-training", "nvfp4-training"])
def test_nnx_linear(preset):
    layer = nnx.Linear(64, 32, dot_general=ferrule.nn.dot_general(preset), rngs=nnx.Rngs(0))

    gradients = nnx.jit(nnx.grad(lambda layer, x: (layer(x) * DY).sum(), argnums=(0, 1)))
    state, dx = gradients(layer, X)

    assert_references_products(layer(X), dx, layer.kernel[...], state.kernel[...], preset)


def test_dense_general_with_several_axes_on_each_side():
    product = ferrule.nn.dot_general("mxfp8-training")
    layer, x = linen.DenseGeneral((2, 16), (-2, -1), dot_general=product), X.reshape(2, 11, 4, 16)
    variables = layer.init(jax.random.key(0), x)

    y, pull_back = jax.vjp(layer.apply, variables, x)
    gradients, dx = pull_back(DY.reshape(y.shape))

    kernels = (each["params"]["kernel"] for each in (variables, gradients))
    assert_references_products(y, dx, *kernels, "mxfp8-training")


def test_batch_axes_are_layers_of_their_own():
    lhs, rhs = normal((5, 3, 64)), normal((64, 3, 32), seed=1)

    y = ferrule.nn.dot_general("fp8-training")(lhs, rhs, (((2,), (0,)), ((1,), (1,))))

    each = [
        ferrule.linear(*map(jax.numpy.array, (lhs[:, i], rhs[:, i].T)), "fp8") for i in range(3)
    ]
    np.testing.assert_allclose(y, np.stack(each), atol=1e-5)


def test_one_seed_rounds_each_step_in_its_own_way():
    product = ferrule.nn.dot_general("nvfp4-training", seed=1)
    kernel = normal((64, 32))
    assert pickle.loads(pickle.dumps(product)) == product

    @jax.jit
    def dx(x):
        return jax.grad(lambda x: (product(x, kernel, (((2,), (0,)), ((), ()))) * DY).sum())(x)

    # The gradient depends on x through the rounding alone, which averages out.
    each = np.stack([dx(X + step) for step in range(64)])
    exact = DY @ ferrule.fake_quantize(kernel.T, ferrule.recipes.NVFP4((16, 16)))
    assert np.linalg.norm(each.mean(0) - exact) < 0.3 * np.linalg.norm(each[0] - exact)


def test_a_weight_that_cannot_train_is_refused_at_the_first_call():
    layer = nnx.Linear(64, 10, dot_general=ferrule.nn.dot_general("mxfp8"), rngs=nnx.Rngs(0))
    with pytest.raises(ferrule.ShapeError, match="10 features, and mxfp8 needs a multiple of 32"):
        layer(X)


def test_delayed_scaling_is_refused():
    with pytest.raises(ferrule.Error, match="Delayed needs a state"):
        ferrule.nn.dot_general("fp8-delayed-training")

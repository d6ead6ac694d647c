"""Quantization of Paddle's tensors, eagerly and in a static graph."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from tests.support import need, run_python

paddle = need("paddle")
VALUES = np.random.default_rng(0).standard_normal((2, 16, 128), np.float32)


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8", "nvfp4"])
def test_quantization_gives_numpys_bits_and_passes_gradients(run, recipe):
    def call(x):
        q, y = ferrule.quantize(x, recipe), ferrule.fake_quantize(x, recipe)
        return q.data, q.dequantize(), y, (y * x.detach()).sum()

    x, expected = paddle.to_tensor(VALUES, stop_gradient=False), ferrule.quantize(VALUES, recipe)
    data, restored, faked, loss = run(call)(x)
    loss.backward()

    assert ferrule.to(data, "numpy").tobytes() == expected.data.tobytes()
    assert_array_equal(restored.numpy(), expected.dequantize())
    assert_array_equal(faked.numpy(), expected.dequantize())
    assert_array_equal(x.grad.numpy(), VALUES)


@pytest.mark.parametrize("recipe", ["mxfp4", "mxfp8"])
def test_a_gradient_through_codes_is_an_error(run, recipe, capfd):
    def loss(x):
        return (ferrule.quantize(x, recipe).dequantize() + x).sum()

    value = run(loss)(paddle.to_tensor(VALUES, stop_gradient=False))

    with pytest.raises((OSError, SystemError)) as caught:
        value.backward()
    assert "has no vjp" in str(caught.value) + capfd.readouterr().err


def test_fake_quantize_runs_where_to_static_may_break_the_graph():
    def call(x):
        return ferrule.fake_quantize(x + 1, "mxfp6")

    y = paddle.jit.to_static(call, full_graph=False)(paddle.to_tensor(VALUES))

    assert_array_equal(y.numpy(), call(VALUES))


def test_delayed_scaling_runs_without_full_graph():
    recipe = ferrule.recipes.Delayed("e4m3", 4)

    def step(x, state):
        return recipe.update(state, ferrule.quantize(x, recipe, state=state).amax).multiplier

    x = paddle.to_tensor(VALUES)
    found = paddle.jit.to_static(step, full_graph=False, backend=None)(x, recipe.init(like=x))

    assert_array_equal(found.numpy(), step(VALUES, recipe.init()))


def test_the_first_use_of_ferrule_may_be_inside_to_static(tmp_path):
    # to_static reads the source, so the function must lie in a file.
    (tmp_path / "first_use.py").write_text(
        "import ferrule\n\ndef loss(x):\n    return ferrule.fake_quantize(x, 'mxfp8').sum()\n"
    )
    source = """
        import paddle, first_use
        x = paddle.full([2, 32], 1.01)
        x.stop_gradient = False
        loss = paddle.jit.to_static(first_use.loss, full_graph=True)(x)
        loss.backward()
        print(float(loss), float(x.grad.sum()))
    """
    assert run_python(source, cwd=tmp_path).split() == ["64.0", "64.0"]

"""A `Quantized` goes to other frameworks and devices."""

import numpy as np
import pytest

import ferrule
from ferrule.recipes import Delayed
from tests.quant.cases import FRAMEWORKS, assert_same_values, normal, put
from tests.quant.vectors import host
from tests.support import need

X = normal((64, 128))


@pytest.mark.parametrize("target", FRAMEWORKS)
@pytest.mark.parametrize("source", FRAMEWORKS)
@pytest.mark.parametrize(
    ("recipe", "layout", "scale_layout"),
    [
        ("nvfp4", "rowwise", "swizzled"),
        ("mxfp8", "colwise", "compact"),
        ("fp8", "rowwise", "compact"),
    ],
)
def test_another_framework_gets_the_same_values(source, target, recipe, layout, scale_layout):
    q = ferrule.quantize(put(X, source), recipe, layout, scale_layout)
    own = ferrule.quantize(put(X, target), recipe, layout, scale_layout)

    moved = ferrule.to(q, target)

    assert (type(moved.data), moved.data.dtype) == (type(own.data), own.data.dtype)
    assert (moved.recipe, moved.layout, moved.shape) == (q.recipe, layout, X.shape)
    assert moved.device == own.device
    assert_same_values(host(moved.dequantize()), host(q.dequantize()))


def test_the_codes_are_shared():
    need("torch")
    q = ferrule.quantize(X, "mxfp8")

    assert ferrule.to(q, "torch").data.data_ptr() == q.data.ctypes.data


def test_a_delayed_state_goes_too():
    torch, recipe = need("torch"), Delayed("e4m3")
    state = recipe.update(recipe.init(), np.float32([7]))

    assert ferrule.to(state, "torch").multiplier.equal(torch.tensor([64.0]))


def test_every_array_goes_to_the_device():
    torch = need("torch")
    q = ferrule.quantize(put(X, "torch"), "nvfp4")

    moved = q.to("meta")

    assert (q.device, moved.device) == (torch.device("cpu"), torch.device("meta"))
    assert all(array.is_meta for array in (moved.data, moved.scale, moved.amax))
    assert moved.dequantize().shape == X.shape


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_its_own_device_is_one_that_it_can_go_to(framework):
    q = ferrule.quantize(put(X, framework), "nvfp4")

    for device in (q.device, "cpu"):
        assert_same_values(host(q.to(device).dequantize()), host(q.dequantize()))


def test_numpy_has_no_other_device():
    with pytest.raises(ferrule.DeviceError, match="cuda"):
        ferrule.quantize(X, "nvfp4").to("cuda")

"""A program can be traced for a GPU on a machine that has none."""

import ferrule
from tests.support import need


def round_trip(x):
    return ferrule.quantize(x, "nvfp4", seed=3).dequantize()


def test_fake_cuda_tensors_keep_their_device():
    torch = need("torch")
    with need("torch._subclasses").FakeTensorMode():
        y = round_trip(torch.empty(32, 64, device="cuda:1"))
    assert (y.device, y.shape) == (torch.device("cuda:1"), (32, 64))


def test_jax_lowers_for_cuda_without_a_host_callback():
    jax = need("jax")
    traced = jax.jit(round_trip).trace(jax.ShapeDtypeStruct((32, 64), "float32"))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @ferrule_call") == 3 and "callback" not in text

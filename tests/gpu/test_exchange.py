"""`ferrule.to` on arrays that are on a GPU."""

import numpy as np
import pytest

import ferrule
from tests.quant.vectors import assert_same_bits

VALUES = np.random.default_rng(0).standard_normal((64, 128)).astype(np.float32)
DTYPES = ("float32", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "int8", "float4_e2m1fn")


def address(array):
    return array.data_ptr() if hasattr(array, "data_ptr") else array.unsafe_buffer_pointer()


def assert_holds(array, values):
    assert_same_bits(ferrule.to(array, "numpy"), values)


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_and_jax_keep_the_bits_and_the_device(torch, jax, device, on_gpu, dtype):
    values = np.abs(VALUES * 3).astype(ferrule.dtype(dtype).to("numpy"))
    x = on_gpu(values)
    for target in ("torch", "jax", "tvm"):
        for copy in (None, True):
            y = ferrule.to(x, target, copy=copy)
            assert ferrule.device(y).type == device
            assert_holds(ferrule.to(y, "torch"), values)
    assert_holds(x, values)


@pytest.mark.parametrize("target", ["torch", "jax"])
def test_memory_is_shared_unless_a_copy_is_asked_for(torch, jax, on_gpu, target):
    x = on_gpu(VALUES)
    shared, copied = (ferrule.to(x, target, copy=copy) for copy in (False, True))
    assert address(shared) == address(x) != address(copied)


def test_a_layout_that_jax_cannot_share_is_copied_on_the_device(torch, jax, device):
    x = torch.tensor(VALUES, device=device)
    for where in (np.s_[:, ::2], np.s_[:0], np.s_[3, 1:]):
        y = ferrule.to(x[where], "jax")
        assert ferrule.device(y).type == device
        assert_holds(y, VALUES[where])
    assert_holds(ferrule.to(x.T, "jax"), VALUES.T)
    with pytest.raises(ferrule.Error, match="jax needs it contiguous"):
        ferrule.to(x[:, ::2], "jax", copy=False)


def test_host_memory_reaches_jax(jax):
    assert_holds(ferrule.to(VALUES, "jax"), VALUES)


def test_numpy_cannot_share_a_gpus_memory(real_gpu, on_gpu):
    with pytest.raises(ferrule.DeviceError, match="it is on cuda:0"):
        ferrule.to(on_gpu(VALUES), "numpy", copy=False)


def test_jax_waits_for_torchs_stream(real_gpu, torch, jax):
    source = torch.tensor(VALUES, device="cuda")
    x, double = torch.zeros_like(source), jax.jit(lambda x: x * 2)
    double(ferrule.to(source, "jax")).block_until_ready()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2**31)
        x.copy_(source)
        y = double(ferrule.to(x, "jax", copy=False))
    assert_holds(y, VALUES * 2)


def test_a_tensor_on_another_device_than_the_current_one(real_gpu, torch, jax):
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    x = torch.tensor(VALUES, device="cuda:1")
    back = ferrule.to(ferrule.to(x, "jax", copy=False), "torch", copy=False)
    assert (back.device, back.data_ptr()) == (x.device, x.data_ptr())
    assert_holds(x, VALUES)
    assert torch.cuda.current_device() == 0

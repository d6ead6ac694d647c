"""These tests need a GPU, and are skipped without one. `scripts/gpu` runs them."""

import os
import sys

import pytest
from support import ROOT, missing, need

import ferrule
from ferrule.cuda import launching

sys.path += [str(ROOT / "tests" / folder) for folder in ("cuda", "quant")]
# PyTorch shares the device.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="module", autouse=True)
def gpu():
    try:
        launching.prepare()
    except ferrule.Error:
        pytest.skip("there is no GPU")
    need("triton")


@pytest.fixture
def torch():
    module = need("torch")
    return module if module.cuda.is_available() else missing("PyTorch built for CUDA")


@pytest.fixture
def jax():
    module = need("jax")
    return module if module.default_backend() == "gpu" else missing("JAX's plugin for CUDA")


@pytest.fixture(params=["torch", "jax"])
def on_gpu(request):
    """Copies a NumPy array to the GPU, in each framework."""
    framework = request.getfixturevalue(request.param)
    if request.param == "jax":
        return framework.numpy.array
    return lambda array: ferrule.to(array, "torch", copy=True).cuda()

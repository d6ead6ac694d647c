"""These tests need a GPU, and are skipped without one. `scripts/gpu` runs them.

With FERRULE_TEST_REHEARSE the CPU plays the GPU wherever it can, which tests the tests themselves.
"""

import functools
import os

import pytest

import ferrule
from ferrule.cuda import launching
from tests.support import missing, need

# PyTorch and other test processes share the device.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@functools.cache
def _has_gpu():
    try:
        launching.prepare()
    except ferrule.Error:
        return False
    return True


@pytest.fixture(scope="module", autouse=True)
def device():
    """The type of the device under test."""
    if os.environ.get("FERRULE_TEST_REHEARSE"):
        return "cpu"
    if not _has_gpu():
        pytest.skip("there is no GPU")
    need("triton")
    return "cuda"


@pytest.fixture(scope="module")
def real_gpu(device):
    if device == "cpu":
        pytest.skip("the CPU cannot rehearse this")


@pytest.fixture(scope="module")
def torch(device):
    module = need("torch")
    if device == "cuda" and not module.cuda.is_available():
        missing("PyTorch built for CUDA")
    return module


@pytest.fixture
def torch_compile(torch, device):
    """A rehearsal leaves Inductor out: its code for the CPU is slow to build, and tells nothing."""

    def run(function, **options):
        options = options if device == "cuda" else {"backend": "aot_eager"}
        return torch.compile(function, fullgraph=True, **options)

    return run


@pytest.fixture(scope="module")
def jax(device):
    module = need("jax")
    if device == "cuda" and module.default_backend() != "gpu":
        missing("JAX's plugin for CUDA")
    return module


@pytest.fixture(params=["torch", "jax"])
def on_gpu(request, device):
    """Copies a NumPy array to the GPU, in each framework."""
    framework = request.getfixturevalue(request.param)
    if request.param == "jax":
        return framework.numpy.array
    return lambda array: ferrule.to(array, "torch", copy=True).to(device)

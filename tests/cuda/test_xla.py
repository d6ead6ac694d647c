"""The XLA handler for CUDA, called by JAX's CPU client, on the stand-in driver."""

import ctypes

import numpy as np
import pytest

import ferrule
from ferrule.core.native import extension
from tests.cuda.stand_in import INTERPRETER, PRIMARY_CONTEXT, compile_library
from tests.support import need

jax = need("jax")
need("triton")
from ferrule.frameworks.jax import custom_call  # noqa: E402
from tests.cuda import triton_samples as samples  # noqa: E402

STREAM = 0xABC0
VALUES = np.linspace(-9, 9, 64 * 32, dtype=np.float32).reshape(64, 32)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    path = tmp_path_factory.mktemp("xla") / "libxla_as_cuda.so"
    shim = ctypes.CDLL(compile_library("xla_as_cuda.cc", path, f"-I{jax.ffi.include_dir()}", "-w"))
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    handler = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(
        extension.xla_handlers()["CUDA"], None
    )
    shim.pretend(ctypes.c_void_p(handler), ctypes.c_void_p(STREAM), INTERPRETER)
    jax.ffi.register_ffi_target("as_if_on_cuda", jax.ffi.pycapsule(shim.forward), platform="cpu")
    return "as_if_on_cuda"


@pytest.fixture(autouse=True)
def as_if_on_cuda(target, driver, monkeypatch):
    monkeypatch.setattr(custom_call, "TARGET", target)
    # As for any device but the first, the handler itself has to find the implementation.
    monkeypatch.setattr(custom_call, "_prepare", lambda *_: None)
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.clear_caches()


def test_a_jitted_call_launches_on_xlas_stream_and_device(driver):
    kernel = samples.scaling()
    twice = jax.jit(lambda x: kernel(kernel(x, 2.0) + 1, 3.0))
    np.testing.assert_array_equal(twice(VALUES), (VALUES * 2 + 1) * 3)
    wanted = ((4, 1, 1), STREAM, PRIMARY_CONTEXT + INTERPRETER)
    assert [(one.grid, one.stream, one.context) for one in driver.launches] == [wanted] * 2
    assert driver.names().count("cuModuleLoadData") == 1


def test_a_failed_launch_is_an_internal_error(driver):
    driver.failures["cuLaunchKernel"] = 701
    with pytest.raises(Exception, match=r"^INTERNAL: CUDA error: .*LAUNCH_OUT_OF_RESOURCES 701"):
        samples.scaling()(jax.numpy.asarray(VALUES), 2.0).block_until_ready()


def test_quantizing_stays_on_the_stream(driver):
    def round_trip(x):
        return [q.dequantize() for q in ferrule.quantize(x, "nvfp4", "both", "swizzled")]

    for found, wanted in zip(jax.jit(round_trip)(VALUES), round_trip(VALUES), strict=True):
        np.testing.assert_array_equal(found, wanted)
    assert {launch.stream for launch in driver.launches} == {STREAM}
    assert len(driver.launches) == 4

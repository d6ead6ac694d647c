import ctypes
from unittest import mock

import pytest

from ferrule.cuda import launching, libraries, locate, symbols
from ferrule.sources.triton import compiler as triton_compiler
from tests.support import need


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    need("triton")
    from tests.cuda import stand_in

    # Not named libcuda, or the real runtime and other tests would find it in this process.
    path = tmp_path_factory.mktemp("driver") / "libstand_in.so"
    return stand_in.StandIn(stand_in.compile_library("stand_in_driver.cc", path))


@pytest.fixture(scope="session")
def no_driver():
    """For tests of what the real runtime says on a machine without a GPU."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    pytest.skip("this machine has a CUDA driver")


def _forget_driver():
    libraries.driver.cache_clear()
    launching._attach_driver.cache_clear()


@pytest.fixture
def driver(stand_in_library):
    """The stand-in, in the place of the CUDA driver, with nothing recorded yet."""
    paths = {symbols.DRIVER.stem: stand_in_library.path}
    with (
        mock.patch.object(locate, "loaded_path", lambda spec: paths.get(spec.stem)),
        mock.patch.object(triton_compiler, "compile_kernel", stand_in_library.compile),
        mock.patch.dict("tests.cuda.device_arrays.streams"),
    ):
        _forget_driver()
        launching.prepare()
        stand_in_library.reset()
        yield stand_in_library
        _forget_driver()
    if stand_in_library.faults:
        raise stand_in_library.faults[0]

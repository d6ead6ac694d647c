"""The authors' header, linked to the real CUDA runtime and NCCL."""

import shutil

import numpy as np
import pytest

import ferrule
from ferrule import Code
from ferrule.cuda.errors import from_result
from tests.cuda.device_arrays import put
from tests.cuda.stand_in import HERE, SM_90, cuda_headers, package_path
from tests.support import missing

SOURCE = HERE / "status_macros.cc"


@pytest.fixture(scope="module")
def library():
    flags = ["-O0", f"-I{cuda_headers()}", f"-I{package_path('nvidia', 'nccl/include')}"]
    # nccl.h includes these and uses nothing of them, and they need the toolkit's other headers.
    flags += [f"-D__CUDA_{name}_H__" for name in ("FP16", "BF16", "FP8", "FP4")]
    for pattern in ("*/lib/libcudart.so.*", "nccl/lib/libnccl.so.2"):
        path = package_path("nvidia", pattern)
        flags += [str(path), f"-Wl,-rpath,{path.parent}"]
    return ferrule.load(ferrule.cpp(SOURCE, "nested", flags=flags).compile())


def numbers(*values):
    return np.array(values or [0], np.int64)


def test_an_nccl_error_gathers_notes_on_its_way_up(library):
    with pytest.raises(ferrule.NcclError) as caught:
        library.nested(numbers())
    error = caught.value
    assert (error.code, error.result, error.name) == (
        Code.FAILED_PRECONDITION,
        5,
        "ncclInvalidUsage",
    )
    assert "from ncclGroupEnd()" in str(error) and "not in a group" in str(error)
    assert "; closing group 7; in the step" in str(error)
    assert error.file == str(SOURCE)
    assert SOURCE.read_text().splitlines()[error.line - 1].endswith("// origin")


def test_a_runtime_error_names_its_call(library, no_driver):
    with pytest.raises(ferrule.CudaError, match=r"from cudaGetDeviceCount\(&count\)") as caught:
        library.count_devices(numbers())
    assert (caught.value.result, caught.value.name) == (35, "cudaErrorInsufficientDriver")


def test_ignoring_an_error_and_notes_that_cost_nothing_on_success(library):
    assert library.succeed(numbers()) == [0]


def test_native_code_and_python_share_one_table(library):
    for number in range(1000):
        results = ("CUresult", number), ("cudaError_t", number), ("ncclResult_t", number % 16)
        wanted = [from_result(*r, None, None, None, None).code if r[1] else 0 for r in results]
        assert library.classify(numbers(number, 0, 0)).tolist() == wanted


def test_the_export_macro_checks_only_after_work_on_a_device(library, driver, no_driver):
    # With no driver, the library's runtime holds error 35 for ever.
    library.succeed(numbers())
    with pytest.raises(ferrule.CudaError, match=r"^CUDA error: .*status::succeed") as caught:
        library.succeed(put(numbers(), SM_90))
    assert caught.value.result == 35
    assert driver.events == []


def test_a_failed_launch_in_cuda_source_is_the_calls_error(driver, no_driver):
    """nvcc links the runtime statically, so only code inside the library can see the error."""
    if not shutil.which("nvcc"):
        missing("nvcc")
    source = """
        __global__ void fill(ferrule::View<int64_t> x) { x[threadIdx.x] = 1; }
        void launch(ferrule::View<int64_t> x) {
          fill<<<1, 1, 0, static_cast<cudaStream_t>(x.stream())>>>(x);
        }"""
    fill = ferrule.kernel("status::fill(mut x: int64[n]) -> ()")
    fill.implement(ferrule.cpp(source, "launch"), backend="cuda")
    with pytest.raises(ferrule.CudaError, match="cudaErrorInsufficientDriver 35"):
        fill(put(numbers(), SM_90))

"""Streams, graphs, devices and failures, on a GPU."""

import shutil

import numpy as np
import pytest

import ferrule
from tests.quant.vectors import assert_same_bits, host
from tests.support import missing, run_python

VALUES = np.random.default_rng(0).standard_normal((256, 512)).astype(np.float32)
SOURCE = """
    __global__ void twice(ferrule::View<const float> x, ferrule::View<float> y) {
      for (int64_t i = threadIdx.x; i < x.size(); i += blockDim.x) y[i] = 2 * x[i];
    }
    void launch(ferrule::View<const float> x, int threads, ferrule::View<float> y) {
      twice<<<1, threads, 0, static_cast<cudaStream_t>(x.stream())>>>(x, y);
    }"""
TOO_MANY_THREADS = 4096


@pytest.fixture(scope="module")
def twice(real_gpu):
    if not shutil.which("nvcc"):
        missing("nvcc")
    kernel = ferrule.kernel("gpu::twice(x: float32[*s], threads: int = 256) -> (y: float32[*s])")
    kernel.implement(ferrule.cpp(SOURCE, "launch"), backend="cuda")
    return kernel


def round_trip(x):
    """An amax that is cleared and gathered, then two more launches."""
    return ferrule.quantize(x, "nvfp4", scale_layout="swizzled", seed=7).dequantize()


def test_cuda_source_and_triton_serve_both_frameworks(on_gpu, twice):
    from tests.cuda import triton_samples

    x = on_gpu(VALUES)
    assert_same_bits(host(twice(x)), VALUES * 2)
    assert_same_bits(host(triton_samples.scaling()(x, 3.0)), VALUES * 3)


def test_tilelang_serves_both_frameworks(real_gpu, on_gpu):
    T = pytest.importorskip("tilelang.language")

    @T.prim_func
    def negate(x: T.Tensor((256, 512), "float32"), y: T.Tensor((256, 512), "float32")):
        with T.Kernel(256, threads=128) as row:
            for column in T.Parallel(512):
                y[row, column] = -x[row, column]

    assert_same_bits(host(ferrule.tilelang(negate)(on_gpu(VALUES))), -VALUES)


def test_a_side_stream_orders_the_work_and_nothing_waits(torch, twice):
    source = torch.from_numpy(VALUES).cuda()
    x, side = torch.zeros_like(source), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        round_trip(twice(x))  # Compiles, loads, and fills the allocator's pool.
        torch.cuda._sleep(2**31)
        x.copy_(source)  # On any other stream, the kernels would read zeros.
        y = round_trip(twice(x))
    assert not side.query()
    side.synchronize()
    assert_same_bits(host(y), round_trip(VALUES * 2))


@pytest.mark.parametrize("warm", [False, True])
def test_a_captured_graph_replays_on_new_values(real_gpu, torch, warm):
    from tests.cuda import triton_samples

    scale, x = triton_samples.scaling(), torch.full(VALUES.shape, 1e3, device="cuda")
    if warm:
        round_trip(scale(x, 2.0))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = round_trip(scale(x, 2.0))
    for values in (VALUES * 100, VALUES):  # The second has the smaller amax.
        x.copy_(torch.from_numpy(values))
        graph.replay()
        assert_same_bits(host(y), round_trip(values * 2))


def test_torch_compile_with_graphs(torch, torch_compile, device):
    def step(x):
        return ferrule.quantize(x + 1, "mxfp8").dequantize()

    compiled = torch_compile(step, mode="reduce-overhead")
    for values in (VALUES, VALUES * 2, VALUES * 3, VALUES * 4):
        assert_same_bits(host(compiled(torch.from_numpy(values).to(device))), step(values))


def test_the_arrays_device_is_used_and_the_current_one_kept(torch, twice):
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    y = round_trip(twice(torch.from_numpy(VALUES).to("cuda:1")))
    assert (y.device.index, torch.cuda.current_device()) == (1, 0)
    assert_same_bits(host(y), round_trip(VALUES * 2))


def test_a_failing_launch_in_torch(torch, twice):
    x = torch.from_numpy(VALUES).cuda()
    with pytest.raises(ferrule.CudaError, match=r"^CUDA error: .*gpu::twice") as caught:
        twice(x, TOO_MANY_THREADS)
    assert (caught.value.code, caught.value.fatal) == (ferrule.Code.INVALID_ARGUMENT, False)
    assert_same_bits(host(twice(x)), VALUES * 2)


def test_a_failing_launch_in_jax(jax, twice):
    x = jax.numpy.asarray(VALUES)
    with pytest.raises(Exception, match="INTERNAL: CUDA error: "):
        twice(x, TOO_MANY_THREADS).block_until_ready()
    assert_same_bits(host(twice(x)), VALUES * 2)


def test_a_lost_context_is_fatal(real_gpu, torch):
    """In a process of its own. Rows far beyond the array are read."""
    printed = run_python(
        """
        import os, torch, ferrule
        from tests.cuda import triton_samples as samples
        wild = samples.declare(
            "(x: float32[m, n], negate: bool = false) -> (y: float32[m])", samples.row_sums,
            grid="m", values={"bias": None, "row_step": 2**40, "step": 1, "BLOCK": 4})
        wild(torch.zeros(4, 4, device="cuda"))
        error = ferrule.cuda.driver().status("cuStreamSynchronize", None)
        print(error.result, error.fatal, flush=True)
        os._exit(0)
        """,
    )
    assert printed.split() == ["700", "True"]

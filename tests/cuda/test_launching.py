"""The path of a call on a GPU, from a kernel to the driver, as the stand-in records it."""

import ctypes
import dataclasses
import gc
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule
from ferrule import Code
from ferrule.sources.triton import compiler as triton_compiler
from tests.cuda.device_arrays import put, streams
from tests.cuda.stand_in import INTERPRETER, PRIMARY_CONTEXT, SM_80, SM_90
from tests.support import need

need("triton")
from tests.cuda import triton_samples as samples  # noqa: E402

VALUES = np.arange(3 * 400, dtype=np.float32).reshape(3, 400)


def current_context():
    context = ctypes.c_void_p()
    ferrule.cuda.driver().call("cuCtxGetCurrent", ctypes.byref(context))
    return context.value


def test_a_launch_has_the_grid_arguments_stream_and_context(driver):
    streams.update({SM_80: 0x111, SM_90: 0x7F00_0000_0222})
    x = put(VALUES, SM_90)
    y = samples.scaling()(x, 2.5)
    (launch,) = driver.launches
    assert (launch.name, launch.grid, launch.threads) == ("scale", (3, 1, 1), 128)
    assert (launch.stream, launch.context) == (0x7F00_0000_0222, PRIMARY_CONTEXT + SM_90)
    factor = int(np.float32(2.5).view(np.uint32))
    assert launch.parameters == [x.address, factor, y.address, 1200, 0, 0]
    assert y.index == SM_90
    np.testing.assert_array_equal(y.numpy(), VALUES * 2.5)


def test_a_warm_call_only_launches_and_follows_the_stream(driver):
    kernel, x = samples.scaling(), put(VALUES, SM_90)
    kernel(x, 1.0)
    compiled = len(driver.compiled)
    driver.reset()
    for streams[SM_90] in (5, 0, 6):
        kernel(x, 3.0)
    # No allocation, loading or waiting: nothing that graph capture would refuse.
    assert driver.names() == ["cuLaunchKernel"] * 3
    assert [launch.stream for launch in driver.launches] == [5, 0, 6]
    assert len(driver.compiled) == compiled


def test_a_first_call_loads_in_the_mode_that_graph_capture_allows(driver):
    samples.scaling()(put(VALUES, SM_90), 1.0)
    assert [(event.name, event.relaxed_capture) for event in driver.events] == [
        ("cuModuleLoadData", True),
        ("cuModuleGetFunction", True),
        ("cuLaunchKernel", False),
    ]


@pytest.mark.parametrize(
    ("callers", "used"),
    [(PRIMARY_CONTEXT + SM_80, PRIMARY_CONTEXT + SM_90), (0x5000 + SM_90, 0x5000 + SM_90)],
    ids=["another device", "the caller's own context"],
)
def test_the_callers_context_is_kept(driver, callers, used):
    kernel, x = samples.scaling(), put(VALUES, SM_90)
    kernel(x, 1.0)
    assert current_context() is None
    driver.reset()
    ferrule.cuda.driver().call("cuCtxPushCurrent", callers)
    try:
        kernel(x, 1.0)
        assert current_context() == callers
    finally:
        ferrule.cuda.driver().call("cuCtxPopCurrent", ctypes.byref(ctypes.c_void_p()))
    assert driver.launches[0].context == used
    assert ("cuModuleLoadData" in driver.names()) == (used == callers)


def test_threads_on_several_devices_each_get_their_own_cubin(driver):
    kernel = samples.scaling()
    streams.update({SM_80: 80, SM_90: 90})
    inputs = [put(VALUES + i, (SM_80, SM_90)[i % 2]) for i in range(8)]
    driver.runs_kernels = False
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: kernel(x, 1.0), inputs))
    seen = {(launch.parameters[0], launch.stream, launch.context) for launch in driver.launches}
    assert seen == {(x.address, streams[x.index], PRIMARY_CONTEXT + x.index) for x in inputs}


def test_arrays_on_two_devices_are_refused(driver):
    with pytest.raises(ferrule.DeviceError, match=r"cuda:2.*cuda:1"):
        samples.scaling()(put(VALUES, SM_90), 1.0, out=put(VALUES, SM_80))
    assert driver.events == []


def test_unaligned_and_strided_inputs(driver):
    kernel, x = samples.scaling(), put(VALUES.ravel(), SM_90)
    for part in (slice(16, 48), slice(1, 33), slice(0, 64, 2)):
        np.testing.assert_array_equal(kernel(x[part], 2.0).numpy(), VALUES.ravel()[part] * 2)
    assert driver.launches[1].parameters[0] == x.address + 4


def test_an_empty_grid_launches_nothing(driver):
    assert samples.scaling()(put(VALUES[:0], SM_90), 1.0).shape == (0, 400)
    assert driver.launches == []


def test_strides_optional_arrays_and_constants_choose_variants(driver):
    kernel = samples.declare(
        "(strided x: float32[m, n], bias: float32[1]?, negate: bool = false) -> (y: float32[m])",
        samples.row_sums,
        grid="m",
        values={"row_step": "x.strides[0]", "step": "x.strides[-1]", "BLOCK": "next_power_of_2(n)"},
    )
    x, bias = put(VALUES, INTERPRETER), put(np.float32([0.5]), INTERPRETER)
    np.testing.assert_array_equal(kernel(x, None).numpy(), VALUES.sum(1))
    wanted = -(VALUES[:, ::7].sum(1) + 0.5)
    np.testing.assert_array_equal(kernel(x[:, ::7], bias, True).numpy(), wanted)
    assert [wanted.constants for wanted, _ in driver.compiled[-2:]] == [
        {"bias": None, "step": 1, "negate": False, "BLOCK": 512},
        {"negate": True, "BLOCK": 64},
    ]


def test_an_output_for_atomics_is_cleared_on_the_stream(driver):
    signature = "(x: int32[n]) -> (total: int32[1])"
    kernel = samples.declare(signature, samples.count, grid="n", zero="total")
    streams[INTERPRETER] = 9
    total = kernel(put(np.int32([1, 2, 3]), INTERPRETER))
    assert total.numpy() == [6]
    assert driver.events[0][::3] == ("cuMemsetD8Async", [total.address, 0, 4, 9])


def taking(grid=1, **values):
    signature = "(x: float32[m, n], a: int, b: float) -> ()"
    return samples.declare(signature, samples.takes, grid=grid, values={"c": 0, **values})


def test_a_launch_reads_solved_dims_tuples_and_optional_scalars(driver):
    kernel = samples.declare(
        "(x: float32[2 * k + 1, k + n], w: float32[j + 1]?, pad: int[2], b: float?) -> ()",
        samples.takes,
        grid=("k", "n / 7", "max(j, 1, -pad[0])"),
        values={"a": "pad[1]", "c": "j"},
    )
    x = put(VALUES, SM_90)

    kernel(x, x[0, :5], (-2, 9), 0.5)
    kernel(x, None, (-2, 8))

    first, second = driver.launches
    assert (first.grid, second.grid) == ((1, 57, 4), (1, 57, 2))
    assert (first.parameters[1], first.parameters[3], second.parameters[1:3]) == (9, 4, [8, 0])
    assert driver.compiled[-1][0].constants == {"b": None}
    with pytest.raises(ferrule.Error, match="leaves a remainder"):
        kernel(x[:, 1:], None, (0, 0))


def test_a_list_is_refused_by_name(driver):
    kernel = samples.declare("(x: list[int32[n]]) -> (total: int32[1])", samples.count, grid=1)

    with pytest.raises(ferrule.SignatureError, match="cannot take a list"):
        kernel([put(np.int32([1]), SM_90)])


def test_scalars_have_the_width_of_their_annotation(driver):
    x = put(VALUES, SM_90)
    taking(("m", 2, "n // 100"), c="align(n, 128) - a % 5 + min(x.rows, -a // 2)")(x, -7, 0.1)
    (launch,) = driver.launches
    tenth = struct.unpack("Q", struct.pack("d", 0.1))[0]
    assert launch.parameters == [x.address, 2**32 - 7, tenth, 512 - 3 + 3, 5, 0, 0]
    assert launch.grid == (3, 2, 4)


def test_a_launch_takes_the_integers_that_python_does(driver):
    taking(("0b1_1", "0o10 + True", "0x_f - False"))(put(VALUES, SM_90), 0, 0.0)
    assert driver.launches[0].grid == (3, 9, 15)


@pytest.mark.parametrize(
    ("launch", "a", "problem"),
    [
        ({}, 2**31, "does not fit its annotated type"),
        ({"grid": (1, "a")}, 65536, "axis 1 of the grid is 65536"),
        ({"grid": "a"}, -1, "axis 0 of the grid is -1"),
        ({"c": "n // a"}, 0, "divides by zero"),
        ({"c": "a * a * a"}, 2**30, "overflows 64 bits"),
        ({"c": "x.shape[2]"}, 0, "an axis that its array lacks"),
    ],
)
def test_a_launch_out_of_range_never_reaches_the_driver(driver, launch, a, problem):
    with pytest.raises(ferrule.Error, match=problem) as caught:
        taking(**launch)(put(VALUES, INTERPRETER), a, 0.0)
    assert caught.value.code == Code.OUT_OF_RANGE and driver.launches == []


@pytest.mark.parametrize(
    ("launch", "problem"),
    [
        ({"grid": lambda meta: 1}, "a grid is one to three"),
        ({"grid": "k"}, "k is not an argument, output, dim"),
        ({"grid": "x.bytes"}, "cannot compute 'x.bytes'"),
        ({"grid": "b"}, "b is no integer"),
        ({"e": 1}, "takes has no parameter e"),
        ({"a": "x"}, "x is an array, but a is no pointer"),
    ],
)
def test_mistakes_in_a_launch_are_named(driver, launch, problem):
    with pytest.raises(ferrule.SignatureError, match=problem):
        taking(**launch)(put(VALUES, INTERPRETER), 0, 0.0)


def test_what_triton_cannot_compile_or_launch_is_named(driver):
    signature, x = "(x: float32[m, n]) -> ()", put(VALUES, SM_90)
    with pytest.raises(ferrule.Error, match=r"(?s)cannot compile broken for sm_90.*power of 2"):
        samples.declare(signature, samples.broken, grid=1)(x)
    given = {"grid": 1, "values": dict.fromkeys("abc", 0)}
    with pytest.raises(ferrule.SignatureError, match="no option warps"):
        samples.declare(signature, samples.takes, **given, options={"warps": 2})(x)
    with pytest.raises(ferrule.Error, match="cooperative launch"):
        samples.declare(signature, samples.takes, **given, options={"launch_cooperative_grid": 1})(
            x
        )
    with pytest.raises(ferrule.SignatureError, match=r"takes a @triton\.jit function"):
        ferrule.triton(print, grid=1)


@pytest.mark.parametrize(
    ("call", "result", "code", "fatal"),
    [
        ("cuLaunchKernel", 701, Code.RESOURCE_EXHAUSTED, False),
        ("cuLaunchKernel", 700, Code.ABORTED, True),
        ("cuModuleLoadData", 209, Code.FAILED_PRECONDITION, False),
        ("cuModuleGetFunction", 2, Code.RESOURCE_EXHAUSTED, False),
    ],
)
def test_a_failure_of_the_driver_is_the_calls_error(driver, call, result, code, fatal):
    kernel, x = samples.scaling(), put(VALUES, SM_90)
    driver.failures[call] = result
    said = rf"^CUDA error: the stand-in's text \(\w+ {result}\) from {call}.*launching scale"
    with pytest.raises(ferrule.CudaError, match=said) as caught:
        kernel(x, 1.0)
    assert (caught.value.result, caught.value.code, caught.value.fatal) == (result, code, fatal)
    assert kernel.name in str(caught.value) and current_context() is None
    np.testing.assert_array_equal(kernel(x, 2.0).numpy(), VALUES * 2)
    assert not driver.events[-1].relaxed_capture


def test_a_device_that_does_not_exist(driver):
    with pytest.raises(ferrule.CudaError, match="CUDA_ERROR_INVALID_DEVICE"):
        samples.scaling()(put(VALUES, 17), 1.0)


def test_much_shared_memory_is_asked_for(driver, monkeypatch):
    def greedy(wanted):
        return dataclasses.replace(driver.compile(wanted), shared_bytes=60_000)

    monkeypatch.setattr(triton_compiler, "compile_kernel", greedy)
    samples.scaling()(put(VALUES, INTERPRETER), 1.0)
    assert driver.events[2].name == "cuFuncSetAttribute" and driver.events[2].values[1] == 60_000
    assert driver.launches[0].shared_bytes == 60_000


def test_a_replaced_triton_kernel_is_freed(driver):
    def source():
        values = {"size": "x.size", "BLOCK": 512}
        return ferrule.triton(samples.scale, grid="cdiv(size, BLOCK)", values=values)

    kernel = samples.scaling()
    old = weakref.ref(kernel.implement(source(), "cuda"))
    kernel(put(VALUES, SM_90), 2.0)
    kernel.implement(source(), "cuda")
    gc.collect()
    assert old() is None
    np.testing.assert_array_equal(kernel(put(VALUES, SM_90), 2.0).numpy(), VALUES * 2)

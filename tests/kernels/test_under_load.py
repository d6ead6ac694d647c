"""Threads, forks, signals, exhausted memory and exit."""

import concurrent.futures
import os
import resource
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from tests.frameworks.drivers import DRIVERS, driver_for
from tests.kernels.sample_kernels import AFFINE, affine, declare, positive, python_affine, random
from tests.support import SANITIZED, need, run_python

X, W = random(3, 4), random(4)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.skipif(SANITIZED, reason="sanitizers hold on to freed memory")
@pytest.mark.parametrize(
    ("name", "calls"), [("numpy", 10**6), ("torch", 10**6), ("paddle", 10**5), ("jax", 10**5)]
)
def test_many_calls_leave_memory_flat(name, calls):
    host = driver_for(name)
    x, w = host.array(X), host.array(W)
    for _ in range(10_000):
        affine(x, w)
    before = resident_bytes()

    for _ in range(calls):
        affine(x, w)

    # The smallest allocation takes 32 bytes.
    assert resident_bytes() - before < 16 * calls


@pytest.mark.skipif(SANITIZED, reason="sanitizers hold on to freed memory")
def test_copies_python_kernels_and_failures_leave_memory_flat():
    python, negative = declare(AFFINE, python_affine), -abs(W) - 1

    def run(count):
        for _ in range(count):
            python(X[::-1], W)
            try:
                positive(negative)
            except ferrule.Error:
                continue
        return resident_bytes()

    assert -run(5_000) + run(50_000) < 16 * 50_000


@pytest.mark.parametrize("name", DRIVERS)
def test_sixteen_threads_declare_implement_and_call_at_once(name):
    host, start = driver_for(name), threading.Barrier(16)
    big = random(256, 2048)
    expected = ferrule.quantize(big, "mxfp8").codes()

    def work(index):
        x, w = host.array(X + index), host.array(W)
        start.wait()
        for round_ in range(4):
            shared = ferrule.kernel(f"threads::{name}{round_}{AFFINE}")
            shared.implement(python_affine)
            shared.register(name)
            for kernel in [shared, affine] * 10:
                assert_array_equal(host.numpy(kernel(x, w, 0.0)), (X + index) * W)
            assert_array_equal(ferrule.quantize(host.array(big), "mxfp8").codes(), expected)

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert len(list(pool.map(work, range(16)))) == 16


def test_forked_data_loader_workers_get_the_parents_bytes():
    need("torch")
    printed = run_python("""
        import torch, ferrule

        batches = torch.randn(4, 512, 2048)
        codes = lambda x: ferrule.quantize(x, "mxfp8").data.view(torch.uint8)
        expected = [codes(x) for x in batches]
        loader = torch.utils.data.DataLoader(
            batches, None, collate_fn=codes, num_workers=2, multiprocessing_context="fork"
        )
        print([torch.equal(a, b) for a, b in zip(loader, expected)])
    """)

    assert printed.strip() == str([True] * 4)


def test_ctrl_c_stops_a_long_job_and_the_next_call_is_right():
    x = random(1024, 2048)
    expected = ferrule.quantize(x, "nvfp4").codes()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        timer.start()
        while True:
            ferrule.quantize(x, "nvfp4")
    signal.signal(signal.SIGINT, previous)

    assert_array_equal(ferrule.quantize(x, "nvfp4").codes(), expected)


@pytest.mark.parametrize("name", ["numpy", "torch", "paddle"])
def test_an_allocation_that_fails_is_an_error_and_the_next_call_works(name):
    host = driver_for(name)
    kernel = declare(
        "(x: float32[n], k: int) -> (small: float32[n], y: uint8[k])",
        lambda *args: args[-1].fill(1),
    )

    with pytest.raises(ferrule.Error, match=f"cannot allocate {2**60} bytes for y") as caught:
        kernel(host.array(W), 2**60)

    assert caught.value.code is ferrule.Code.RESOURCE_EXHAUSTED
    assert_array_equal(host.numpy(kernel(host.array(W), 2)[1]), np.ones(2))


@pytest.mark.parametrize("name", DRIVERS)
def test_exit_with_live_arrays_and_running_calls_is_clean(name):
    driver_for(name)
    printed = run_python(
        f"""
        import threading, ferrule
        from tests.frameworks.drivers import driver_for
        from tests.kernels.sample_kernels import AFFINE, affine, declare, python_affine, random

        host, python = driver_for({name!r}), declare(AFFINE, python_affine)
        x, w, big = host.array(random(3, 4)), host.array(random(4)), random(512, 2048)
        live = [affine(x, w), python(x, w), ferrule.quantize(big, "mxfp8")]
        running = threading.Event()

        def forever():
            while ferrule.quantize(big, "mxfp8"):
                running.set()

        threading.Thread(target=forever, daemon=True).start()
        running.wait()
        live += [python(x, w) for _ in range(100)]
        print("done")
        """,
    )

    assert printed.strip().endswith("done")

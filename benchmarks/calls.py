"""What a call costs: the overhead of a small one, and a large one from each framework."""

import argparse
import resource
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import paddle
import torch
import tvm_ffi
from timing import best_times, machine, print_table, verdict

import ferrule

SOURCE = r"""
#include <ferrule/kernel.h>

template <typename T>
void add(ferrule::View<const T> a, ferrule::View<const T> b, ferrule::View<T> y) {
  for (int64_t i = 0; i < a.size(); ++i) y[i] = T(float(a[i]) + float(b[i]));
}
FERRULE_EXPORT(add, add<float>);
FERRULE_EXPORT(add_bf16, add<ferrule::bfloat16>);
"""
add = ferrule.kernel("bench::add(a: T[..., n], b: T[..., n]) -> (y: T[..., n])")
add.implement(ferrule.cpp(SOURCE, "add"), dtypes="float32")
add.implement(ferrule.cpp(SOURCE, "add_bf16"), dtypes="bfloat16")
bare_add = tvm_ffi.load_module(str(ferrule.cpp(SOURCE, "add").compile())).add


@torch.library.custom_op("bench::custom_add", mutates_args=())
def custom_add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(a)
    bare_add(a, b, y)
    return y


def in_each_framework(values):
    """Each in memory that its framework allocated."""
    copies = {"numpy": np.copy, "torch": torch.clone, "jax": jax.numpy.copy, "paddle": paddle.clone}
    return {name: copy(ferrule.to(values, name)) for name, copy in copies.items()}


def overhead_rows(calls):
    n, t, j, p = in_each_framework(np.ones(16, np.float32)).values()
    b = n.astype(ml_dtypes.bfloat16)
    jitted, jitted_add = jax.jit(add), jax.jit(lambda a, b: a + b)
    pairs = [
        ("PyTorch", lambda: add(t, t), "`custom_op`", lambda: custom_add(t, t), 1 / 3),
        ("NumPy float32", lambda: add(n, n), "`np.add`", lambda: np.add(n, n), 2),
        ("NumPy bfloat16", lambda: add(b, b), "float32 `np.add`", lambda: np.add(n, n), 2),
        (
            "`jax.jit`",
            lambda: jitted(j, j).block_until_ready(),
            "a jitted add",
            lambda: jitted_add(j, j).block_until_ready(),
            1.2,
        ),
        (
            "JAX, eager",
            lambda: add(j, j).block_until_ready(),
            "`a + b`",
            lambda: (j + j).block_until_ready(),
            None,
        ),
        ("Paddle", lambda: add(p, p), "`a + b`", lambda: p + p, None),
    ]
    for name, ours, peer, theirs, most in pairs:
        times = best_times({"ours": ours, "theirs": theirs}, rounds=25, calls=calls)
        ratio = times["ours"] / times["theirs"]
        target = f"≤ {most:.2g}: {verdict(ratio <= most)}" if most else ""
        micros = [f"{seconds * 1e6:.2f}" for seconds in times.values()]
        yield name, micros[0], peer, micros[1], f"{ratio:.2f}", target


def large_rows(size):
    values = np.random.default_rng(0).standard_normal((size, size), np.float32)
    arrays = in_each_framework(values.astype(ml_dtypes.bfloat16))

    def quantize(x):
        return ferrule.quantize(x, "mxfp8")

    jitted, compiled = jax.jit(quantize), torch.compile(quantize, fullgraph=True)
    times = best_times(
        {
            "NumPy": lambda: quantize(arrays["numpy"]),
            "PyTorch": lambda: quantize(arrays["torch"]),
            "`torch.compile`": lambda: compiled(arrays["torch"]),
            "JAX, eager": lambda: jax.block_until_ready(quantize(arrays["jax"])),
            "`jax.jit`": lambda: jax.block_until_ready(jitted(arrays["jax"])),
            "Paddle": lambda: quantize(arrays["paddle"]),
        },
        rounds=25,
    )
    for name, seconds in times.items():
        ratio = seconds / times["NumPy"]
        target = "" if name == "NumPy" else f"≤ 1.2: {verdict(ratio <= 1.2)}"
        yield name, f"{seconds * 1e3:.1f}", f"{ratio:.2f}", target


def memory_rows(calls):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    for name, x in in_each_framework(np.ones(16, np.float32)).items():
        marks = []
        for count in calls // 100, calls:
            for _ in range(count):
                add(x, x)
            marks.append(resident())
        yield name, f"{calls:,}", (marks[1] - marks[0]) // 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it runs")
    quick = parser.parse_args().quick
    size = 256 if quick else 8192
    print(f"{machine()}\n\nTwo inputs of 16 elements and one new output:\n")
    print_table(
        ("From", "µs", "Beside", "µs", "Ratio", "Target"), overhead_rows(10 if quick else 2000)
    )
    print(f"bfloat16 {size} by {size} to MXFP8:\n")
    print_table(("From", "ms", "Ratio to NumPy", "Target"), large_rows(size))
    print_table(("From", "Calls", "Growth in KiB"), memory_rows(1000 if quick else 10**6))


if __name__ == "__main__":
    main()

"""Times `ferrule.linear` on packed weights beside PyTorch's dense types and llama.cpp's kernels.

All run on the same cores, with 4096 inputs. One row meets a weight far larger than the caches.
"""

import argparse
import functools
import runpy
import time
from pathlib import Path

import torch
from quantize import VECTOR_FLAGS, milliseconds
from timing import best_times, machine, print_table, verdict

import ferrule
from ferrule.core import cpu

INPUTS = 4096
RECIPES = ("nvfp4", "mxfp4", "fp8-channel", "fp8-block", "mxfp8")
#: For each number of rows: how many times as fast as dense (FP4, FP8) and as llama.cpp (NVFP4,
#: MXFP4) a product is to be.
TARGETS = {
    "avx512": {1: (3.5, 1.7, 2, 1.2), 256: (0.9, 0.9, 5, 1.2)},
    "avx2": {1: (2.5, 1.7, 1.3, 0.8), 256: (0.9, 0.9, 1.5, None)},
}


def rested(jobs, rounds):
    """OpenMP's threads spin for a while after their work, which would slow the next contestant."""
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, job in jobs.items():
            time.sleep(0.03)
            best[name] = min(best[name], best_times({name: job}, rounds=2)[name])
    return best


def weight_of(outputs):
    """In memory that Ferrule allocated, so that dense weights have huge pages too."""
    band = torch.randn(1024, INPUTS).repeat(outputs // 1024, 1)
    q = ferrule.quantize(band, "mxfp8")
    return {dtype: q.dequantize(dtype) for dtype in (torch.bfloat16, torch.float32)}


def dense_jobs(x, weights):
    linear = torch.nn.functional.linear
    return {dtype: functools.partial(linear, x.to(dtype), w) for dtype, w in weights.items()}


def plain_read(q):
    kernel = ferrule.kernel("limit::read_all(x: uint8[m, n]) -> ()")
    flags = VECTOR_FLAGS.get(cpu.isa(), "-DVECTOR_BYTES=16").split()
    kernel.implement(ferrule.cpp(Path(__file__).with_name("limits.cc"), "read_all", flags=flags))
    parts = [q.data.view(torch.uint8), q.scale.view(torch.uint8)]
    return lambda: [kernel(part) for part in parts]


def against(ratio, target):
    return f"{ratio:.2f}x" + (f" ({target}x {verdict(ratio >= target)})" if target else "")


def rival_rows(rows, outputs, arguments):
    x, weights = torch.randn(rows, INPUTS).to(arguments.dtype), weight_of(outputs)
    packed = {name: ferrule.quantize(weights[torch.bfloat16], name) for name in arguments.recipes}
    jobs = dense_jobs(x, weights)
    for name, q in packed.items():
        jobs[name] = functools.partial(ferrule.linear, x, q)
        if rows == 1:
            jobs[name, "read"] = plain_read(q)
        if arguments.ggml and name.endswith("fp4"):
            jobs[name, "ggml"] = arguments.ggml(name, rows, outputs, INPUTS)
    times = rested(jobs, arguments.rounds)
    dense = min(weights, key=times.get)
    fp4, fp8, nvfp4, mxfp4 = TARGETS.get(cpu.isa(), {}).get(rows, [None] * 4)
    for name in packed:
        ours, ggml, read = times[name], times.get((name, "ggml")), times.get((name, "read"))
        yield (
            *(rows, name, milliseconds(ours), f"{milliseconds(times[dense])} ({dense})"),
            against(times[dense] / ours, fp4 if name.endswith("fp4") else fp8),
            against(ggml / ours, nvfp4 if name == "nvfp4" else mxfp4) if ggml else "",
            f"{read / ours:.0%}" if read else "",
        )


def expand_and_multiply(x, q):
    return torch.nn.functional.linear(x, q.dequantize(x.dtype))


def sweep_rows(arguments):
    weights = weight_of(4096)
    packed = {name: ferrule.quantize(weights[torch.bfloat16], name) for name in arguments.recipes}
    for rows in arguments.rows:
        x, cells = torch.randn(rows, INPUTS).to(arguments.dtype), []
        # Without bfloat16 instructions, that type takes seconds for many rows.
        types = weights if rows <= 64 or cpu.isa() == "avx512" else [torch.float32]
        for q in packed.values():
            jobs = {t: functools.partial(expand_and_multiply, x.to(t), q) for t in types}
            jobs["ours"] = functools.partial(ferrule.linear, x, q)
            times = rested(jobs, max(arguments.rounds // 2, 1))
            ours = times.pop("ours")
            rate = 2 * rows * INPUTS * 4096 / ours / 1e9
            cells.append(f"{rate:.0f}, {against(min(times.values()) / ours, 1)}")
        yield rows, *cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=("rivals", "rows"), default=("rivals", "rows")
    )
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--rows", nargs="+", type=int, default=[2**power for power in range(11)])
    parser.add_argument("--dtype", type=functools.partial(getattr, torch), default=torch.bfloat16)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--ggml",
        metavar="FILE",
        type=lambda path: runpy.run_path(path)["product"],
        help="a Python file whose product(kind, rows, out, inner) returns a call of llama.cpp",
    )
    arguments = parser.parse_args()
    torch.set_num_threads(cpu.num_threads())
    print(f"{machine()}, {cpu.isa()}, x in {arguments.dtype}\n")
    if "rivals" in arguments.parts:
        header = ("Rows", "Recipe", "ms", "Dense, ms", "Against dense", "Against llama.cpp")
        found = (*rival_rows(1, 65536, arguments), *rival_rows(256, 4096, arguments))
        print_table((*header, "Share of a plain read"), found)
    if "rows" in arguments.parts:
        print("GFLOP/s, and the speed against dequantizing and multiplying:\n")
        print_table(("Rows", *arguments.recipes), sweep_rows(arguments))


if __name__ == "__main__":
    main()

"""Times the CPU quantization kernels beside their limits and beside compiled torchao.

A limit is a loop on the same threads that moves the same data bytes and computes nothing. It reads
the input twice where the recipe needs the tensor's maximum first. Every output is newly allocated.
"""

import argparse
import functools
import importlib.util
from pathlib import Path

import ml_dtypes
import numpy as np
from timing import best_times, machine, print_table, verdict

import ferrule
from ferrule import recipes
from ferrule.core import cpu

RECIPES = {
    "cast-e4m3": recipes.Cast("e4m3"),
    "cast-e2m1": recipes.Cast("e2m1"),
    "delayed": recipes.Delayed("e4m3"),
    "fp8-1x128": recipes.Blockwise("e4m3"),
    **recipes.PRESETS,
    "mxfp8-e5m2": recipes.MX("e5m2"),
    "mxfp6-e3m2": recipes.MX("e3m2"),
    "nvfp4-16x16": recipes.NVFP4((16, 16)),
}
SEARCHES = {"mxfp4": recipes.MX("e2m1", "search"), "nvfp4": recipes.NVFP4(rule="search")}
#: How many times as fast as compiled torchao a recipe is to be.
SPEEDUPS = {"mxfp8": 4, "mxfp4": 12, "nvfp4": 12}
LAYOUTS = ("rowwise", "colwise", "both")
#: The share of the limit to reach, without AVX-512 and with it.
TARGETS = {
    "rowwise": (0.5, 0.7),
    "colwise": (0.6, 0.7),
    "both": (0.55, 0.65),
    "dequantize colwise": (0.35, 0.5),
}
PARTS = ("limits", "training", "torchao", "sizes")
VECTOR_FLAGS = {
    "avx512": "-DVECTOR_BYTES=64 -mavx512f -mavx512bw",
    "avx2": "-DVECTOR_BYTES=32 -mavx2 -mtune=haswell",
}


@functools.cache
def limit_kernel(function, element):
    """A loop of limits.cc, built for the instruction set that the kernels use."""
    codes = f"uint8[m, n / {2 if element.bits == 4 else 1}]"
    rest = {
        "narrow": f"(x: bfloat16[m, n], reads_twice: bool) -> (codes: {codes})",
        "narrow_twice": f"(x: bfloat16[m, n], reads_twice: bool) -> (a: {codes}, b: {codes})",
        "widen": f"(codes: {element}[m, n]) -> (y: bfloat16[m, n])",
    }[function]
    kernel = ferrule.kernel(f"limit::{function}_{element}{rest}")
    flags = VECTOR_FLAGS.get(cpu.isa(), "-DVECTOR_BYTES=16").split()
    kernel.implement(ferrule.cpp(Path(__file__).with_name("limits.cc"), function, flags=flags))
    return kernel


def normal_matrix(rows, columns):
    """N(0, 1) in bfloat16. Its first 1024 rows repeat, which spares time and memory."""
    band = np.random.default_rng(0).standard_normal((min(rows, 1024), columns), np.float32)
    return np.tile(band.astype(ml_dtypes.bfloat16), (-(-rows // 1024), 1))[:rows]


def quantizer(x, recipe, layout="rowwise", **options):
    if isinstance(recipe, recipes.Delayed):
        options["state"] = recipe.update(recipe.init(), ferrule.amax(x))
    return functools.partial(ferrule.quantize, x, recipe, layout, **options)


def milliseconds(seconds):
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def quantizing_limit(x, recipe, layout):
    reads_twice = recipe._format.needs_amax and not recipe._rule.is_delayed
    narrow = limit_kernel("narrow_twice" if layout == "both" else "narrow", recipe.element)
    return functools.partial(narrow, x, reads_twice)


def beside_limit(job, limit, case, rounds):
    target = TARGETS[case][cpu.isa() == "avx512"]
    times = best_times({"ours": job, "limit": limit}, rounds)
    share = times["limit"] / times["ours"]
    shares = (f"{share:.0%}", f"{target:.0%}", verdict(share >= target))
    return *map(milliseconds, times.values()), *shares


def limit_rows(x, arguments):
    for name in arguments.recipes:
        recipe, format = RECIPES[name], RECIPES[name]._format
        for layout in arguments.layouts:
            options = {"scale_layout": arguments.scale_layout} if format.has_byte_scales else {}
            ours = quantizer(x, recipe, layout, **options)
            limit = quantizing_limit(x, recipe, layout)
            yield name, layout, "quantize", *beside_limit(ours, limit, layout, arguments.rounds)
            if layout != "both":
                q, case = ours(), "dequantize colwise" if layout == "colwise" else layout
                widen = functools.partial(limit_kernel("widen", format.element), q.data)
                found = beside_limit(q.dequantize, widen, case, arguments.rounds)
                yield name, layout, "dequantize", *found


def training_rows(x, arguments):
    """Each tensor as `ferrule.nn.Linear` quantizes it."""
    for name, preset in recipes.TRAINING_PRESETS.items():
        seed = 0 if preset.grad.element.bits == 4 else None
        tensors = {
            "input": (preset.input, {"hadamard": preset.hadamard}),
            "weight": (preset.weight, {}),
            "grad": (preset.grad, {"hadamard": preset.hadamard, "seed": seed}),
        }
        for tensor, (recipe, options) in tensors.items():
            for layout in (layout for layout in arguments.layouts if layout != "rowwise"):
                jobs = quantizer(x, recipe, layout, **options), quantizing_limit(x, recipe, layout)
                yield name, tensor, layout, *beside_limit(*jobs, layout, arguments.rounds)


def torchao_rows(x, arguments):
    import torch
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    torch.set_num_threads(cpu.num_threads())
    peers = {
        "mxfp8": lambda t: to_mx(t, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL),
        "mxfp4": lambda t: to_mx(t, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL),
        "nvfp4": lambda t: nvfp4_quantize(t, 16, per_tensor_amax_to_scale(t.abs().max())),
    }
    tensor = torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    for name in (name for name in peers if name in arguments.recipes):
        jobs = {name: quantizer(tensor, name)}
        if name in SEARCHES:
            jobs[f"{name} with search"] = quantizer(tensor, SEARCHES[name])
        jobs["torchao"] = functools.partial(torch.compile(peers[name], fullgraph=True), tensor)
        times = best_times(jobs, arguments.rounds)
        peer = times.pop("torchao")
        for label, seconds in times.items():
            target, speedup = SPEEDUPS.get(label, 1), peer / seconds
            yield (
                *(label, milliseconds(seconds), milliseconds(peer)),
                *(f"{speedup:.1f}x", f"{target}x", verdict(speedup >= target)),
            )


def resident(field):
    """A size in bytes from the kernel's account of this process."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def memory_of(job):
    """The bytes by which `job` raises the peak of resident memory, and those of its outputs."""
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = resident("VmRSS")
    q = job()
    return resident("VmHWM") - before, q.data.nbytes + getattr(q.scale, "nbytes", 0)


def size_rows(x, arguments):
    rows, columns = x.shape
    small, large = normal_matrix(256, 256), normal_matrix(10 * rows, columns)
    for name in arguments.recipes:
        recipe = RECIPES[name]
        (tiny,) = best_times({name: quantizer(small, recipe)}, arguments.rounds, 200).values()
        jobs = {"one": quantizer(x, recipe), "ten": quantizer(large, recipe)}
        one, ten = best_times(jobs, min(arguments.rounds, 5)).values()
        growth, outputs = memory_of(jobs["ten"])
        yield (
            *(name, f"{tiny * 1e6:.1f}", milliseconds(one), milliseconds(ten), f"{ten / one:.1f}"),
            *(verdict(ten / one <= 12), f"{outputs / 2**20:.0f}", f"{growth / 2**20:.0f}"),
            verdict(growth <= outputs + 2**23),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument(
        "--scale-layout", choices=("compact", "padded", "swizzled"), default="compact"
    )
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=[], help="tables to leave out")
    parser.add_argument("--size", type=int, default=8192, help="rows and columns")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.size, arguments.rounds, arguments.skip = 256, 1, [*arguments.skip, "torchao"]
    x = normal_matrix(arguments.size, arguments.size)
    print(f"bfloat16 {x.shape} on {machine()}: {cpu.isa()}, {cpu.num_threads()} threads\n")
    if "limits" not in arguments.skip:
        header = ("Recipe", "Layout", "Step", "ms", "Limit, ms", "Of the limit", "Target", "")
        print_table(header, limit_rows(x, arguments))
    if "training" not in arguments.skip:
        header = ("Preset", "Tensor", "Layout", "ms", "Limit, ms", "Of the limit", "Target", "")
        print_table(header, training_rows(x, arguments))
    if "sizes" not in arguments.skip:
        times = ("256x256, us", "1x, ms", "10x, ms", "Ratio", "At most 12")
        memory = ("10x outputs, MiB", "Peak growth, MiB", "Within 8 MiB")
        print_table(("Recipe", *times, *memory), size_rows(x, arguments))
    if "torchao" not in arguments.skip:
        if importlib.util.find_spec("torchao") is None:
            parser.exit(1, "torchao is not installed; install it, or pass --skip torchao\n")
        header = ("Recipe", "ms", "Compiled torchao, ms", "Speed-up", "Target", "")
        print_table(header, torchao_rows(x, arguments))


if __name__ == "__main__":
    main()

"""Quantization on a GPU, as a share of a device copy's bandwidth, beside compiled torchao."""

import argparse
import functools
import sys

import torch
from timing import best_times, print_table, verdict

import ferrule
from ferrule import recipes

#: The targets are for this shape alone.
SHAPE = (32768, 4096)
TARGETS = {"rowwise": 0.85, "both": 0.75}
#: Each recipe, its scale layout, and how often the input must be read: an amax takes a pass.
RECIPES = {
    "mxfp8": ("mxfp8", "swizzled", 1),
    "mxfp4": ("mxfp4", "swizzled", 1),
    "nvfp4": ("nvfp4", "swizzled", 2),
    "fp8 1x128": (recipes.Blockwise("e4m3"), "compact", 1),
    "fp8-block": ("fp8-block", "compact", 1),
    "fp8": ("fp8", "compact", 2),
}
#: The recipes that are also measured with the Hadamard transform, without a seed and with one.
HADAMARD = ("mxfp8", "nvfp4")


def rivals():
    """torchao's rowwise quantization for each recipe, with the same scale layout."""
    from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated
    from torchao.prototype.blockwise_fp8_training import kernels as blockwise
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor, utils

    e4m3, up = torch.float8_e4m3fn, mx_tensor.ScaleCalculationMode.RCEIL

    def nvfp4(x):
        tensor_scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
        scales, data = nvfp4_tensor.nvfp4_quantize(x, 16, tensor_scale)
        return utils.to_blocked(scales.view(len(x), -1)), data

    def fp8(x):
        scale = tensor_to_scale(x, e4m3)
        return scale, to_fp8_saturated(x.float() * scale, e4m3)

    return {
        "mxfp8": lambda x: mx_tensor.to_mx(x, e4m3, 32, up, True),
        "mxfp4": lambda x: mx_tensor.to_mx(x, torch.float4_e2m1fn_x2, 32, up, True),
        "nvfp4": nvfp4,
        "fp8 1x128": blockwise.torch_blockwise_scale_act_quant_lhs,
        "fp8-block": blockwise.torch_blockwise_scale_weight_quant,
        "fp8": fp8,
    }


def compiled_rival(name, layout, x):
    """A job, or None with the reason on standard error."""
    try:
        rowwise = rivals()[name]
        both = lambda x: (rowwise(x), rowwise(x.t().contiguous()))  # noqa: E731
        torch.compiler.reset()
        job = rowwise if layout == "rowwise" else both
        compiled = torch.compile(job, dynamic=False, backend="inductor" if x.is_cuda else "eager")
        compiled(x)
    except Exception as error:  # Some of its formats compile only for some GPUs.
        print(f"torchao, {name} {layout}: {str(error).splitlines()[0]}", file=sys.stderr)
        return None
    return functools.partial(compiled, x)


def times(jobs, calls, device):
    """Seconds per call. The calls queue up behind each other, so the device is what is timed."""

    def queued(job):
        for _ in range(calls):
            job()
        torch.get_device_module(device).synchronize()

    batches = {name: functools.partial(queued, job) for name, job in jobs.items() if job}
    return {name: seconds / calls for name, seconds in best_times(batches).items()}


def stored_bytes(result):
    results = result if isinstance(result, tuple) else (result,)
    return sum(q.data.nbytes + q.scale.nbytes for q in results)


def rows(x, calls, with_torchao):
    copy = functools.partial(torch.empty_like(x).copy_, x)

    def measure(job, rival, moved):
        seconds = times({"ferrule": job, "torchao": rival, "copy": copy}, calls, x.device)
        speed = moved / seconds["ferrule"]
        share = speed / (2 * x.nbytes / seconds["copy"])
        rival = f"{seconds['torchao'] * 1e6:.0f}" if rival else "-"
        return share, [
            f"{seconds['ferrule'] * 1e6:.0f}",
            rival,
            f"{speed / 1e12:.2f}",
            f"{share:.0%}",
        ]

    for name, (recipe, scale_layout, reads) in RECIPES.items():
        for layout, target in TARGETS.items():
            job = functools.partial(ferrule.quantize, x, recipe, layout, scale_layout)
            moved = reads * x.nbytes + stored_bytes(job())
            rival = compiled_rival(name, layout, x) if with_torchao else None
            share, cells = measure(job, rival, moved)
            judged = f"{target:.0%}: {verdict(share >= target)}"
            yield [name, layout, *cells, judged if x.is_cuda and x.shape == SHAPE else ""]
        if name in HADAMARD:
            both = functools.partial(ferrule.quantize, x, recipe, "both", scale_layout)
            seed = torch.tensor([1], device=x.device)
            for label, given in (("both, Hadamard", None), ("both, Hadamard, seed", seed)):
                job = functools.partial(both, seed=given, hadamard=True)
                moved = reads * x.nbytes + stored_bytes(job())
                yield [name, label, *measure(job, None, moved)[1], ""]
        q = ferrule.quantize(x, recipe, "rowwise", scale_layout)
        yield [name, "dequantize", *measure(q.dequantize, None, x.nbytes + stored_bytes(q))[1], ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small smoke run")
    parser.add_argument("--no-torchao", action="store_true", help="saves compiling torchao")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    arguments = parser.parse_args()
    quick, device = arguments.quick, arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU, so nothing was measured.")
    shape = (256, 256) if quick else SHAPE
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)
    name = torch.cuda.get_device_name() if x.is_cuda else "A rehearsal on the CPU"
    print(f"{name}, bfloat16 {shape[0]} x {shape[1]}.")
    print("Bytes read and written count. fp8 and nvfp4 read their input twice.\n")
    header = ("recipe", "job", "Ferrule, us", "torchao, us", "TB/s", "of a copy", "target")
    print_table(header, rows(x, 1 if quick else 50, not arguments.no_torchao))


if __name__ == "__main__":
    main()

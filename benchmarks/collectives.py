"""Quantized collectives against bfloat16 ones, over a rate-limited link. It needs root.

Two ranks run in two network namespaces, joined by a veth pair with a token bucket at each end.
Bytes are read from the kernel's counters. The namespaces are removed at the end.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import best_times, machine, print_table, verdict

import ferrule

RECIPES = ("mxfp8", "nvfp4")
BYTE_TARGETS = {"mxfp8": 0.52, "nvfp4": 0.29}
SPEED_TARGET = 1.7
LINK = "link0"


def command(text):
    subprocess.run(text.split(), check=True)


@contextlib.contextmanager
def linked_namespaces(megabits):
    names = [f"ferrule-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            command(f"ip netns add {name}")
            stack.callback(command, f"ip netns delete {name}")
        command(f"ip -n {names[0]} link add {LINK} type veth peer name {LINK} netns {names[1]}")
        for rank, name in enumerate(names):
            command(f"ip -n {name} address add 192.0.2.{rank + 1}/24 dev {LINK}")
            command(f"ip -n {name} link set {LINK} mtu 9000 up")
            command(f"ip -n {name} link set lo up")
            bucket = f"tbf rate {megabits}mbit burst 256kb latency 50ms"
            command(f"tc -n {name} qdisc add dev {LINK} root {bucket}")
        yield names


def launch(options):
    with linked_namespaces(options.megabits) as names, tempfile.TemporaryDirectory() as folder:
        cores = sorted(os.sched_getaffinity(0))
        threads = str(max(1, len(cores) // 2))
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": LINK}
        environment |= {"FERRULE_NUM_THREADS": threads, "OMP_NUM_THREADS": threads}
        script = [sys.executable, __file__, *sys.argv[1:], "--store", f"{folder}/store"]
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", name, *script, "--rank", str(rank)], env=environment
            )
            for rank, name in enumerate(names)
        ]
        try:
            return max(abs(process.wait()) for process in ranks)
        finally:
            for process in ranks:
                process.kill()


def bytes_sent(job):
    """What one call puts on the link from this rank, with the headers of its packets."""
    import torch.distributed as dist

    counter = Path(f"/sys/class/net/{LINK}/statistics/tx_bytes")
    dist.barrier()
    before = int(counter.read_text())
    job()
    dist.barrier()
    return int(counter.read_text()) - before


def collectives(x):
    """By collective and format. Each job starts from bfloat16, and allocates its result."""
    import torch.distributed as dist

    from ferrule import distributed

    def gather(recipe):
        shared = distributed.amax(x) if recipe == "nvfp4" else None
        return distributed.all_gather(ferrule.quantize(x, recipe, amax=shared))

    def gather_plainly():
        """Both ways at once, as Ferrule sends. gloo's own all_gather often takes turns."""
        whole, rank = x.new_empty(2, rows, columns), dist.get_rank()
        works = dist.irecv(whole[1 - rank], 1 - rank), dist.isend(x, 1 - rank)
        whole[rank] = x
        for work in works:
            work.wait()

    rows, columns = x.shape
    jobs = {
        ("all_gather", "bf16"): gather_plainly,
        ("all_gather", "bf16, gloo's own"): lambda: dist.all_gather_single(
            x.new_empty(2 * rows, columns), x
        ),
        ("all_reduce", "bf16"): lambda: dist.all_reduce(x.clone()),
    }
    for recipe in RECIPES:
        jobs["all_gather", recipe] = lambda recipe=recipe: gather(recipe)
        jobs["all_reduce", recipe] = lambda recipe=recipe: distributed.all_reduce(x, recipe)
    return dict(sorted(jobs.items()))


def run_rank(options):
    import torch
    import torch.distributed as dist

    store = f"file://{options.store}"
    dist.init_process_group("gloo", init_method=store, rank=options.rank, world_size=2)
    torch.manual_seed(options.rank)
    jobs = collectives(torch.randn(options.rows, 4096).bfloat16())
    seconds = best_times(jobs, rounds=options.rounds)
    sent = {key: bytes_sent(job) for key, job in jobs.items()}
    errors = measured_errors()
    dist.destroy_process_group()
    if options.rank == 0:
        print(f"{machine()}; {options.rows}x4096 bfloat16 on each of 2 ranks, ", end="")
        print(f"{options.megabits} Mbit/s each way\n")
        report(sent, seconds, options.megabits * 1e6 / 8)
        report_errors(errors, options.quick)


def report(sent, seconds, rate):
    rows, estimates = [], []
    for name, recipe in sent:
        key, plain = (name, recipe), (name, "bf16")
        share, speedup = sent[key] / sent[plain], seconds[plain] / seconds[key]
        targets = []
        if name == "all_gather" and recipe in RECIPES:
            limit = BYTE_TARGETS[recipe]
            targets.append(f"bytes at most {limit:.0%}: {verdict(share <= limit)}")
        if key == ("all_gather", "mxfp8"):
            targets.append(f"at least {SPEED_TARGET}x: {verdict(speedup >= SPEED_TARGET)}")
        timing = (f"{seconds[key] * 1e3:.1f}", f"{speedup:.2f}x")
        rows.append((name, recipe, f"{sent[key]:,}", f"{share:.2%}", *timing, "; ".join(targets)))
        if recipe in RECIPES:
            estimates.append((name, recipe, *estimate(name, recipe, sent, seconds, rate)))
    print_table(("Collective", "Format", "Bytes sent", "Of bf16", "ms", "Speed-up", "Target"), rows)
    print("Estimates, from time = bytes / link speed + work, where work is what the link leaves")
    print("unexplained above. At 1,024 ranks the tensor that is gathered or summed keeps its size,")
    print("and latency and congestion are left out.\n")
    links = [f"1,024 ranks at {speed} Gbit/s" for speed in (1, 10, 100)]
    print_table(("Collective", "Format", "Work, ms", "bf16's", "Pays up to", *links), estimates)


def estimate(name, recipe, sent, seconds, rate):
    keys = [(name, "bf16"), (name, recipe)]
    plain_work, work = (max(seconds[key] - sent[key] / rate, 0) for key in keys)
    saved = sent[keys[0]] - sent[keys[1]]
    limit = f"{saved * 8 / (work - plain_work) / 1e9:.1f} Gbit/s" if work > plain_work else "any"
    # Of k ranks each sends (k - 1) / k of the whole: twice what each of two does. Its work is
    # taken as unchanged, which is cautious for all_gather, whose shard to quantize shrinks.
    growth = (1023 / 1024) / (1 / 2)
    speedups = [
        (growth * sent[keys[0]] / speed + plain_work) / (growth * sent[keys[1]] / speed + work)
        for speed in (1e9 / 8, 10e9 / 8, 100e9 / 8)
    ]
    return f"{work * 1e3:.1f}", f"{plain_work * 1e3:.1f}", limit, *(f"{s:.2f}x" for s in speedups)


ERROR_RECIPES = ("fp8", "mxfp8", "mxfp6", "nvfp4", "mxfp4")


def relative_error(found, exact):
    return f"{np.linalg.norm(np.asarray(found, np.float64) - exact) / np.linalg.norm(exact):.1%}"


def gaussians(ranks, count):
    return np.random.default_rng(0).standard_normal((ranks, count), np.float32)


def measured_errors():
    import torch
    import torch.distributed as dist

    values = gaussians(2, 2**16)
    x, exact = torch.tensor(values[dist.get_rank()]), values.sum(0, np.float64)
    own = np.split(exact, 2)[dist.get_rank()]
    return {
        recipe: (
            relative_error(ferrule.distributed.reduce_scatter(x, recipe).numpy(), own),
            relative_error(ferrule.distributed.all_reduce(x, recipe).numpy(), exact),
        )
        for recipe in ERROR_RECIPES
    }


def report_errors(measured, quick):
    """The last two columns repeat the collectives' arithmetic in one process."""
    values = gaussians(1024, 2**8 if quick else 2**14)
    exact, rows = values.sum(0, np.float64), []
    for recipe in ERROR_RECIPES:
        total = ferrule.fake_quantize(values, recipe).sum(0)
        modelled = [relative_error(y, exact) for y in (total, ferrule.fake_quantize(total, recipe))]
        rows.append((recipe, *measured[recipe], *modelled))
    print("Root-mean-square error of a sum of Gaussian float32 values, as a share of the sum's.\n")
    names = ("reduce_scatter", "all_reduce")
    ranks = ("2 ranks", "1,024 ranks (simulated)")
    print_table(("Recipe", *(f"{name}, {count}" for count in ranks for name in names)), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run at a tiny size")
    parser.add_argument("--megabits", type=int, default=1000, help="the link's speed each way")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.rows, options.rounds = (512, 1) if options.quick else (8192, 5)
    if options.rank is not None:
        return run_rank(options)
    if os.geteuid() != 0:
        return "Making network namespaces needs root; run this with sudo."
    return launch(options)


if __name__ == "__main__":
    sys.exit(main())

"""The timer and the table that every benchmark uses."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path


def best_times(
    jobs: Mapping[str, Callable[[], object]], rounds: int = 9, calls: int = 1
) -> dict[str, float]:
    """Seconds per call for each job: the best of `rounds` runs of `calls` calls, after a warm-up.

    The jobs take turns, so that a noisy moment does not fall on one of them alone.
    """
    for job in jobs.values():
        job()
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            for _ in range(calls):
                job()
            best[name] = min(best[name], (time.perf_counter() - start) / calls)
    return best


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def machine() -> str:
    """The processor and the number of cores that this process may use."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints Markdown, each row as soon as it is ready."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()

"""How long a cached `ferrule.cpp` takes, in a new process, from its source to its first result.

python benchmarks/cpp_load.py [--quick]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import machine, print_table, verdict

SOURCE = Path(__file__).resolve().parent.parent / "examples" / "rms_norm" / "rms_norm.cc"
TARGET_MS = 50

# The clock covers the lazy import of ferrule.cpp, hashing, both dlopens and the first call.
PROGRAM = """
import sys, time
import numpy as np
import ferrule
kernel = ferrule.kernel("b::f(x: T[..., n], w: T[n], eps: float) -> (y: T[..., n])")
x, source = np.ones(8, np.float32), open(sys.argv[1]).read()
start = time.perf_counter()
kernel.implement(ferrule.cpp(source, "rms_norm"))
y = kernel(x, x, 0.0)
print((time.perf_counter() - start) * 1000)
assert (y == 1).all()
"""


def first_call_ms(cache: str) -> float:
    environment = {**os.environ, "FERRULE_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", PROGRAM, SOURCE], env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one run, to see that it works")
    runs = 1 if parser.parse_args().quick else 11
    with tempfile.TemporaryDirectory() as cache:
        compiled = first_call_ms(cache)
        cached = statistics.median(first_call_ms(cache) for _ in range(runs))
    print(f"{machine()}\n")
    target = f"under {TARGET_MS}", verdict(cached < TARGET_MS)
    print_table(
        ("`ferrule.cpp` to the first result", "ms", "Target", ""),
        [
            ("Compiling", f"{compiled:.0f}", "", ""),
            (f"Cached, median of {runs}", f"{cached:.1f}", *target),
        ],
    )


if __name__ == "__main__":
    main()

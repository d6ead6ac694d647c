"""The thread pool, and the two environment variables."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from ferrule.core import cpu
from tests.native import cases
from tests.native.backends import HERE, PLAIN_ENVIRONMENT, compile_program
from tests.support import ROOT, need, require_forking_beside_threads, run_python

PRELUDE = """
import os, numpy as np, ferrule
from pathlib import Path
from ferrule.core import cpu

def workers():
    tasks = Path("/proc/self/task").iterdir()
    return [int(task.name) for task in tasks if (task / "comm").read_text() == "ferrule\\n"]

large = np.linspace(-1, 1, 1 << 21, dtype=np.float32)
"""
UNSET = {"FERRULE_NUM_THREADS": "", "FERRULE_ISA": ""}


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_results_do_not_depend_on_the_thread_count(threads):
    source = f"""
import sys
sys.path.append({str(ROOT)!r})
from tests.native import cases
cases.check_vectors()
cases.check_threaded()
print(cpu.num_threads(), len(workers()) + 1)
"""
    printed = run_python(PRELUDE + source, env={"FERRULE_NUM_THREADS": str(threads)})
    assert printed.split() == [str(threads)] * 2


def test_concurrent_callers_get_their_own_results():
    recipes = ["mx-e4m3", "mx-e2m1", "delayed", "1x128", "channel", "nvfp4"]

    def check(recipe):
        for _ in range(2):
            cases.check_repeated(recipe, (2, 3), "both")

    with ThreadPoolExecutor(len(recipes)) as callers:
        assert len(list(callers.map(check, recipes))) == len(recipes)


def test_small_inputs_start_no_thread_and_a_forked_child_starts_its_own():
    require_forking_beside_threads()
    source = """
import threading, warnings
warnings.simplefilter("ignore", DeprecationWarning)
ferrule.amax(large[:256 * 256])
assert not workers()
assert ferrule.amax(large) == 1 and len(workers()) == 2

def keep_busy():
    while True:
        ferrule.amax(large)

# The pool is in use during each fork, and at exit.
threading.Thread(target=keep_busy, daemon=True).start()
for _ in range(8):
    child = os.fork()
    if child == 0:
        os._exit(0 if not workers() and ferrule.amax(large) == 1 and len(workers()) == 2 else 1)
    assert os.waitpid(child, 0)[1] == 0
"""
    run_python(PRELUDE + source, env={"FERRULE_NUM_THREADS": "3"})


def test_the_default_is_the_affinity_at_the_time_of_the_call():
    source = """
allowed = os.sched_getaffinity(0)
before = cpu.num_threads()
os.sched_setaffinity(0, {min(allowed)})
ferrule.amax(large)
assert cpu.num_threads() == 1 and not workers()
os.sched_setaffinity(0, allowed)
assert 1 <= before == cpu.num_threads() <= len(allowed)
ferrule.amax(large)
assert len(workers()) == min(before, 8) - 1
"""
    run_python(PRELUDE + source, env=UNSET)


def test_workers_follow_their_callers_affinity():
    source = """
ferrule.amax(large)
(worker,), only = workers(), {max(os.sched_getaffinity(0))}
os.sched_setaffinity(0, only)
while os.sched_getaffinity(worker) != only:  # Until the worker gets a turn to help.
    ferrule.amax(large)
"""
    run_python(PRELUDE + source, env={"FERRULE_NUM_THREADS": "2"}, timeout=120)


def test_the_pool_has_no_data_race(tmp_path):
    program = compile_program(
        "g++", tmp_path / "stress", "-O1", "-fsanitize=thread", HERE / "pool_stress.cc"
    )
    # The sanitizer cannot start where addresses are randomized too widely.
    fixed = ["setarch", os.uname().machine, "-R"]
    allowed = shutil.which("setarch") and subprocess.run([*fixed, "true"]).returncode == 0
    done = subprocess.run(
        [*(fixed if allowed else []), program],
        env={**PLAIN_ENVIRONMENT, "FERRULE_NUM_THREADS": "4"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")


REFUSED = """
for call in (cpu.{function}, lambda: ferrule.amax(large)):
    try:
        call()
    except ferrule.Error as error:
        print(error)
"""


@pytest.mark.parametrize("value", ["0", "two", "2x", "5000"])
def test_a_bad_thread_count_is_refused(value):
    source = PRELUDE + REFUSED.format(function="num_threads")
    message = f"FERRULE_NUM_THREADS is '{value}', but must be a whole number from 1 to 1024"
    assert run_python(source, env={"FERRULE_NUM_THREADS": value}).splitlines() == [message] * 2


@pytest.mark.parametrize("value", ["sse9", "avx2" if "neon" in cpu.available_isas() else "neon"])
def test_an_instruction_set_that_cannot_run_is_refused(value):
    source = PRELUDE + REFUSED.format(function="isa")
    message = f"FERRULE_ISA is '{value}', but this processor runs {', '.join(cpu.available_isas())}"
    assert run_python(source, env={"FERRULE_ISA": value}).splitlines() == [message] * 2


@pytest.mark.parametrize("value", ["", "Portable"])
def test_the_chosen_instruction_set_runs_and_nothing_heavy_is_imported(value):
    source = """
import sys
from ferrule.quant.ops.amax import Amax
assert ferrule.amax(large) == 1 and not {"tvm_ffi", "ml_dtypes"} & set(sys.modules)
print(Amax().specialize(None, {"T": ferrule.dtype("float32")}, ferrule.device("cpu")))
"""
    printed = run_python(PRELUDE + source, env={"FERRULE_ISA": value})
    assert printed == f"amax on {value.lower() or cpu.available_isas()[0]}\n"


WITH_TORCH = """
import warnings, torch
warnings.simplefilter("ignore", DeprecationWarning)
torch.set_num_threads(2)
w = ferrule.quantize(large[:256 * 256].reshape(256, 256), "mxfp4")
x = large.reshape(-1, 256)[::16].copy()

def product():
    return ferrule.linear(torch.from_numpy(x), ferrule.Quantized.from_parts(
        *(torch.from_numpy(a.view(np.uint8)) for a in (w.data, w.scale)), "mxfp4")).numpy()
"""


def test_products_share_torchs_threads_and_keep_their_bits():
    need("torch")
    source = """
shared = product()
assert not workers()
torch.set_num_threads(1)
assert (product() == shared).all() and len(workers()) == 1
"""
    run_python(PRELUDE + WITH_TORCH + source, env={"FERRULE_NUM_THREADS": "2"})


def test_products_start_no_threads_where_torch_has_one():
    need("torch")
    source = """
torch.set_num_threads(1)
assert product().any() and not workers()
"""
    run_python(PRELUDE + WITH_TORCH + source, env=UNSET)


@pytest.mark.parametrize("before", ["", "product()"], ids=["first-in-the-child", "in-both"])
def test_a_forked_child_does_not_wait_for_the_openmp_threads_of_torch(before):
    need("torch")
    source = f"""
torch.from_numpy(large).exp()
{before}
if (child := os.fork()) == 0:
    os._exit(0 if product().any() and len(workers()) == 1 else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    run_python(PRELUDE + WITH_TORCH + source, env={"FERRULE_NUM_THREADS": "2"}, timeout=120)

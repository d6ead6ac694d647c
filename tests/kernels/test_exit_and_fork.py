"""A process that exits or forks while another thread is inside a call."""

import pytest

from tests.support import need, require_forking_beside_threads, run_python

MAKERS = {
    "numpy": "from numpy import asarray as make",
    "torch": "from torch import tensor as make",
    "jax": "from jax.numpy import asarray as make",
    "paddle": "from paddle import to_tensor as make",
}

# Each call is still running when Python starts to exit, and wants the GIL back before it is gone.
EXITING = """
import sys, threading, time
import numpy as np, ferrule
{maker}

SOURCE = "#include <unistd.h>\\nvoid f(ferrule::View<const float>, ferrule::View<float>) "
SOURCE += "{{ usleep(50000); }}"
inside = threading.Event()

def pause(*_):
    inside.set()
    while True:
        time.sleep(0.01)

class Compiling:
    specialize = pause

def forever(kernel):
    while True:
        kernel(x[::2])
        inside.set()

x = make(np.ones(8, np.float32))
for index, function in enumerate({functions}):
    kernel = ferrule.kernel(f"exiting::k{{index}}(x: float32[n]) -> (y: float32[n])")
    kernel.implement(function)
    inside.clear()
    threading.Thread(target=forever, args=(kernel,), daemon=True).start()
    inside.wait()

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

sys.modules["slow"] = SlowExit()
print("done")
"""


@pytest.mark.parametrize("name", MAKERS)
def test_exit_while_daemon_threads_are_inside_calls_is_clean(name):
    need(name)
    # jaxlib aborts when a thread is ended in its own code, with or without Ferrule.
    functions = "[pause]" if name == "jax" else "[ferrule.cpp(SOURCE, 'f'), pause, Compiling()]"
    source = EXITING.format(maker=MAKERS[name], functions=functions)
    # The debug allocator aborts when an object is freed without the GIL.
    env = {"PYTHONMALLOC": "debug"}

    assert run_python(source, env=env, timeout=120).strip().endswith("done")


FORKING = """
import os, signal, sys, threading, time
import numpy as np, ferrule

reached, parent = threading.Event(), os.getpid()

def linger():
    if os.getpid() == parent and not reached.is_set():
        reached.set()
        time.sleep(0.3)

{setup}

results = []
thread = threading.Thread(target=lambda: results.append(first_call()))
thread.start()
assert reached.wait(100)
if not (child := os.fork()):
    signal.alarm(100)
    sys.exit(not first_call())
thread.join()
print(results, os.waitpid(child, 0)[1])
"""
QUANTIZE = """
def first_call():
    x = make(np.ones((32, 32), np.float32))
    return bool((ferrule.quantize(x, "mxfp8").dequantize() == 1).all())
"""


def fork_during(setup):
    require_forking_beside_threads()
    return run_python(FORKING.format(setup=setup)).splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("numpy", "ferrule.quant.quantized"),
        ("numpy", "ferrule.quant.ops.quantize"),
        ("numpy", "ferrule.core.cpu"),
        ("numpy", "ml_dtypes"),
        ("torch", "ferrule.frameworks.torch.tensors"),
    ],
)
def test_a_child_forked_during_the_imports_of_a_first_call_can_make_it_too(name, module):
    need(name)
    setup = f"""{MAKERS[name]}{QUANTIZE}
def on_import(event, args):
    if event == "exec" and "/{module.replace(".", "/")}" in args[0].co_filename:
        linger()
        import logging
        logging.getLogger("a module's own")

sys.addaudithook(on_import)
"""

    assert fork_during(setup) == "[True] 0"


def test_a_child_forked_while_a_kernel_is_registered_can_register_others():
    setup = """
class SlowTypes:
    def __iter__(self):
        linger()
        yield "float32"

def first_call():
    kernel = ferrule.kernel("forking::fill(x: T[n]) -> (y: T[n])")
    kernel.implement(lambda x, y: y.fill(3), dtypes=SlowTypes())
    return kernel(np.ones(1, np.float32)).tolist() == [3]
"""

    assert fork_during(setup) == "[True] 0"


def test_a_child_forked_during_a_compilation_gets_the_library(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    setup = """
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and linger())
kernel = ferrule.kernel("forking::fill(x: float32[1]) -> (y: float32[1])")
source = "void f(ferrule::View<const float>, ferrule::View<float> y) { y[0] = 3; }"
kernel.implement(ferrule.cpp(source, "f"))

def first_call():
    return kernel(np.ones(1, np.float32)).tolist() == [3]
"""

    assert fork_during(setup) == "[True] 0"

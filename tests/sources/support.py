"""The one rms_norm that every source implements, and small C libraries."""

import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np

import ferrule
from tests.support import ROOT, missing, need

HERE = Path(__file__).parent
TEMPLATE = ROOT / "examples" / "rms_norm_wheel"
_NUMBERS = itertools.count()

#: A TVM FFI function in C, which compiles in no time: it stores VALUE in its only array.
C_CONSTANT = """
#include <tvm/ffi/c_api.h>
int __tvm_ffi_constant(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  *(int32_t*)((DLTensor*)((char*)args[0].v_obj + sizeof(TVMFFIObject)))->data = VALUE;
  return 0;
}
"""


def declare(rest, name="k"):
    """A new kernel, in a namespace of its own."""
    return ferrule.kernel(f"sources{next(_NUMBERS)}::{name}{rest}")


def implemented(rest, function, **options):
    kernel = declare(rest)
    kernel.implement(function, **options)
    return kernel


def declare_rms_norm(types="float32, bfloat16"):
    rest = "(x: T[..., n], w: T[n], eps: float = 1e-6) -> (y: T[..., n])"
    return declare(f"{rest} where T in {{{types}}}", "rms_norm")


def rms_norm_reference(x, w, eps):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * w


def check_everywhere(kernel):
    """Runs the whole check, and makes sure that no framework or compiler was left out."""
    for framework in ("torch", "jax", "paddle"):
        need(framework)
    report = ferrule.testing.check(kernel, rms_norm_reference)
    assert set(report.passed) >= {
        *("guarded cpu", "numpy", "torch", "jax", "paddle", "torch vmap", "jax vmap"),
        *("torch.compile", "jax.jit", "paddle.jit.to_static"),
    }
    return report


def need_program(name):
    return shutil.which(name) or missing(name)


def compile_c(source, output, *flags):
    """Builds with none of Ferrule's code, flags or headers."""
    command = [need_program("cc"), "-shared", "-fPIC", *flags, source, "-o", output]
    subprocess.run(command, check=True)
    return output

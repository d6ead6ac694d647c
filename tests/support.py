"""What tests in every folder share."""

import importlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = Path(os.environ["FERRULE_TEST_DATA"]) if os.environ.get("FERRULE_TEST_DATA") else None
SANITIZED = "san.so" in os.environ.get("LD_PRELOAD", "")


def missing(what):
    """Skips for a user who lacks `what`; fails where FERRULE_TEST_STRICT promises everything."""
    if os.environ.get("FERRULE_TEST_STRICT"):
        pytest.fail(f"{what} is missing, and FERRULE_TEST_STRICT is set")
    pytest.skip(f"{what} is missing", allow_module_level=True)


def need(module):
    """Imports an optional package."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        return missing(module)


def require_forking_beside_threads():
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("a child can inherit the lock of AddressSanitizer's allocator, held for good")


def run_python(source, *, env=None, cwd=ROOT, timeout=300):
    """Runs `source` in a new interpreter, which must exit cleanly, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout

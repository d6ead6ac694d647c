"""`scripts/gpu`, as far as it goes without a GPU."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, need


@pytest.fixture
def gpu(tmp_path):
    need("xdist")

    def run(*arguments):
        places = {"FERRULE_GPU_PACK": str(tmp_path / "pack"), "FERRULE_GPU_LOGS": str(tmp_path)}
        return subprocess.run(
            [ROOT / "scripts" / "gpu", *arguments],
            env={**os.environ, "PYTHON": sys.executable, **places},
            capture_output=True,
            text=True,
        )

    return run


def test_without_a_gpu_the_command_says_so_and_fails(no_driver, gpu):
    done = gpu()
    assert done.returncode == 1
    assert "no usable GPU" in done.stderr and "passed" not in done.stdout + done.stderr


def test_a_pack_of_other_native_code_is_refused(gpu, tmp_path):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack" / "native.sha256").write_text(f"{'0' * 64}  CMakeLists.txt\n")
    done = gpu()
    assert done.returncode == 1
    assert "Run scripts/gpu-pack again" in done.stderr


def test_failing_tests_do_not_drop_the_benchmark(gpu, tmp_path):
    need("torch")
    done = gpu("--rehearse", "smoke", "benchmark", "--no-such-option")
    assert done.returncode == 1
    assert "smoke: FAILED" in done.stdout and "benchmark: finished" in done.stdout
    assert "| nvfp4 | both |" in (tmp_path / "benchmark.log").read_text()


def test_the_smoke_test_passes_its_rehearsal(gpu):
    need("torch")
    need("jax")
    done = gpu("--rehearse", "smoke", "--numprocesses", "0")
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout and "Nothing ran on a GPU" in done.stdout

"""The template project, built and installed as its README says, where there is no framework.

That environment gets the newest apache-tvm-ffi, so libraries also cross between it and this one's.
"""

import os
import shutil
import subprocess
import sys
import venv

import pytest

import ferrule
from tests.sources.support import TEMPLATE, check_everywhere, need_program
from tests.support import missing


class Environment:
    def __init__(self, folder):
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        self._variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        self._variables["PATH"] = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"

    def run(self, *command):
        options = {"capture_output": True, "text": True, "cwd": self.folder}
        done = subprocess.run(command, env=self._variables, check=False, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def pip(self, *arguments):
        self.run(sys.executable, "-m", "pip", "--python", self.python, *arguments)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    wheel = os.environ.get("FERRULE_TEST_WHEEL") or missing("FERRULE_TEST_WHEEL")
    need_program("c++")
    folder = tmp_path_factory.mktemp("clean")
    clean = Environment(folder)
    tools = [tool for tool in ("cmake", "ninja") if not shutil.which(tool)]
    clean.pip("install", "--no-compile", os.path.realpath(wheel), "scikit-build-core", *tools)
    shutil.copytree(TEMPLATE, folder / "project")
    clean.pip("wheel", "--no-build-isolation", "--no-deps", "./project", "-w", "dist")
    shutil.rmtree(folder / "project")
    clean.pip("install", *(folder / "dist").glob("rms_norm_kernels-*-py3-none-*.whl"))
    yield clean
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def library(clean):
    (path,) = clean.folder.glob("venv/lib/*/site-packages/rms_norm_kernels/librms_norm.so")
    return path


def test_it_passes_the_check_where_no_framework_is_installed(clean):
    program = """if True:
        import ferrule, numpy as np
        from rms_norm_kernels import rms_norm
        reference = lambda x, w, eps: x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w
        print(ferrule.testing.check(rms_norm, reference))
    """
    report = clean.run(clean.python, "-c", program)
    assert "passed: guarded cpu" in report
    assert all(f"{name} is not installed" in report for name in ("torch", "jax", "paddle"))


def test_the_same_file_passes_the_check_in_every_framework(library):
    check_everywhere(ferrule.load(library).rms_norm)


def test_a_library_built_here_loads_there(clean, header_library):
    program = f"import ferrule; print(ferrule.load({str(header_library)!r}).visit(3, False)[0])"
    assert clean.run(clean.python, "-c", program) == "[1 1 1]"


def test_it_links_no_framework_and_no_python_and_has_no_run_path(clean, library):
    lines = clean.run(need_program("readelf"), "--dynamic", library).splitlines()
    needed = {line.split("[")[1].split(".so")[0] for line in lines if "(NEEDED)" in line}
    system = {"libstdc++", "libm", "libgcc_s", "libc", "libdl", "libpthread"}
    assert {name for name in needed - system if not name.startswith("ld-")} == {"libtvm_ffi"}
    assert not [line for line in lines if "PATH)" in line]

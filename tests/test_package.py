"""What a newcomer installs and imports."""

import importlib
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import ROOT, missing, need, run_python

import ferrule

HEAVY = {"torch", "jax", "jaxlib", "paddle", "tvm_ffi", "ml_dtypes", "triton", "rich"}


def listed_names():
    """For each module in docs/public-names.md, the names that its table rows start with."""
    sections = re.split(r"^## ", (ROOT / "docs/public-names.md").read_text(), flags=re.MULTILINE)
    return {
        section.partition("\n")[0].strip("`"): {
            name
            for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
            for name in re.findall(r"`(\w+)", cell)
        }
        for section in sections[1:]
    }


@pytest.mark.parametrize(("owner", "names"), listed_names().items())
def test_the_public_names_are_those_in_the_manual(owner, names):
    if owner.rpartition(".")[2][0].isupper():
        found = getattr(ferrule, owner.rpartition(".")[2])
        public = {*dir(found), *getattr(found, "__annotations__", ())}
        assert {name for name in public if not name.startswith("_")} == names
    else:
        found = importlib.import_module(owner)
        assert set(found.__all__) == names
        assert all(getattr(found, name) is not None for name in names)


def test_importing_and_declaring_a_kernel_load_no_framework():
    printed = run_python("""
        import sys, numpy, ferrule

        ferrule.kernel("demo::copy(x: T[n]) -> (y: T[n])")
        print(*sys.modules)
    """)

    assert not HEAVY & set(printed.split())


@pytest.fixture(scope="module")
def wheel():
    return Path(os.environ.get("FERRULE_TEST_WHEEL") or missing("FERRULE_TEST_WHEEL"))


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_is_abi3_typed_and_portable(wheel, tmp_path):
    need("auditwheel")
    exclude = ("--exclude", "libtvm_ffi.so")

    run(sys.executable, "-m", "auditwheel", "repair", *exclude, "--wheel-dir", tmp_path, wheel)

    (repaired,) = tmp_path.glob("*-cp311-abi3-manylinux*.whl")
    names = zipfile.ZipFile(repaired).namelist()
    assert "ferrule/py.typed" in names
    assert not [name for name in names if ".libs/" in name], "a library was bundled"


def test_the_wheel_serves_another_python_with_no_compiler_and_no_extras(wheel, tmp_path):
    other = os.environ.get("FERRULE_TEST_PYTHON") or missing("FERRULE_TEST_PYTHON")
    run(other, "-m", "venv", tmp_path / "venv")
    tools = tmp_path / "venv/bin"
    bare = {"env": {**os.environ, "PATH": str(tools), "PYTHONPATH": ""}, "cwd": tmp_path}
    run(tools / "pip", "install", "--no-compile", "--only-binary", ":all:", wheel, **bare)
    probe = (
        "import sys, numpy, ferrule\n"
        "print(sys.version_info[:2])\n"
        "try: ferrule.to(numpy.ones(2), 'torch')\n"
        "except ferrule.Error as error: print(error)"
    )

    demo = run(tools / "ferrule", "demo", **bare)
    version, error = run(tools / "python", "-c", probe, **bare).splitlines()

    assert "dB" in demo
    assert version != str(sys.version_info[:2])
    assert 'pip install ".[torch]"' in error

"""What a newcomer installs and imports."""

import importlib
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import ferrule
from ferrule.core.extras import MINIMUM_VERSIONS
from tests.support import ROOT, missing, need, run_python

HEAVY = {"torch", "jax", "jaxlib", "paddle", "tvm_ffi", "ml_dtypes", "triton", "rich"}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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


def versions_in(lines, operator):
    return {
        requirement.name: Version(specifier.version)
        for requirement in map(Requirement, lines)
        for specifier in requirement.specifier
        if specifier.operator == operator
    }


def test_the_minimum_versions_are_the_same_everywhere():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    groups = [
        project["project"]["dependencies"],
        *project["project"]["optional-dependencies"].values(),
    ]
    declared = {item for group in groups for item in versions_in(group, ">=").items()}
    built = versions_in(project["build-system"]["requires"], "==")
    lines = (ROOT / "tests/requirements-oldest.txt").read_text().splitlines()
    tested = versions_in([line for line in lines if "==" in line], "==")
    rows = re.findall(r"^\| ([\w-]+) \| ([\d.]+) \|", (ROOT / "docs/versions.md").read_text(), re.M)
    documented = {(name, Version(version)) for name, version in rows}

    assert {(name, Version(version)) for name, version in MINIMUM_VERSIONS.values()} <= declared
    assert {name for name, _ in declared - tested.items()} == {"huggingface_hub", "regex"}
    assert documented <= declared | tested.items()
    assert {name for name, _ in declared} <= {name for name, _ in documented}
    assert (built["apache-tvm-ffi"], built["jaxlib"]) == (tested["apache-tvm-ffi"], tested["jax"])


def error_beside(folder, package, version, statement):
    """What `statement` raises, beside an empty package of that version."""
    (folder / f"{package}.py").write_text(f"__version__ = {version!r}\nclass Tensor: pass")
    return run_python(
        f"""
        import numpy, ferrule, {package}
        try:
            {statement}
        except Exception as error:
            print(type(error).__name__, error)
        """,
        cwd=folder,
    )


@pytest.mark.parametrize(
    ("package", "version", "statement", "needed"),
    [
        ("torch", "2.9.1+cu128", "ferrule.to(numpy.ones(2), 'torch')", "torch 2.11"),
        ("torch", "2.10.0", "ferrule.quantize(torch.Tensor(), 'fp8')", "torch 2.11"),
        ("jax", "0.10.1", "ferrule.to(numpy.ones(2), 'jax')", "jax 0.10.2"),
        ("paddle", "3.2.2", "ferrule.quantize(paddle.Tensor(), 'fp8')", "paddlepaddle 3.3"),
        (
            "torchao",
            "0.9.0",
            "ferrule.Quantized.from_torchao(None)",
            "torchao 0.18",
        ),
    ],
)
def test_an_old_package_is_named_with_both_versions(tmp_path, package, version, statement, needed):
    printed = error_beside(tmp_path, package, version, statement)

    assert printed.startswith(f"Error Ferrule needs {needed} or later, but found {version};")


@pytest.mark.parametrize("version", ["2.11.0a0+git1234", "2.100", "3.0.0", "0.0.0", "unknown"])
def test_newer_versions_and_builds_from_source_are_tried(tmp_path, version):
    printed = error_beside(tmp_path, "torch", version, "ferrule.to(numpy.ones(2), 'torch')")

    # The empty package fails only once Ferrule goes on to use it.
    assert printed.startswith(("AttributeError", "ImportError", "ModuleNotFoundError"))


def test_an_old_tvm_ffi_is_named_on_import(tmp_path):
    library = tmp_path / "tvm_ffi/lib/libtvm_ffi.so"
    library.parent.mkdir(parents=True)
    (tmp_path / "tvm_ffi/__init__.py").touch()
    source = "void TVMFFIGetVersion(unsigned* v) { v[0] = 0; v[1] = 1; v[2] = 9; }"
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", library, input=source)

    done = subprocess.run(
        [sys.executable, "-c", "import ferrule"], cwd=tmp_path, capture_output=True, text=True
    )

    assert "Ferrule needs apache-tvm-ffi 0.1.11 or later, but found 0.1.9;" in done.stderr


@pytest.fixture(scope="module")
def wheel():
    return Path(os.environ.get("FERRULE_TEST_WHEEL") or missing("FERRULE_TEST_WHEEL"))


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

    demo = run(tools / "ferrule", "demo", ".", **bare)
    version, error = run(tools / "python", "-c", probe, **bare).splitlines()

    assert "dB" in demo
    assert version != str(sys.version_info[:2])
    assert 'pip install ".[torch]"' in error
    for command in (
        "generate original Hello",
        "eval original --against original",
        "quantize original calibrated --recipe nvfp4 --calibrate",
    ):
        done = subprocess.run([tools / "ferrule", *command.split()], capture_output=True, **bare)
        assert done.returncode == 1
        assert b"ferrule[models]" in done.stderr

"""ferrule.load: libraries that describe themselves, and files that are something else."""

import os
import pickle

import numpy as np
import pytest

import ferrule
from ferrule import Code
from tests.sources.support import HERE, compile_c

X = np.arange(300, dtype=np.float32).reshape(3, 100)


def build(folder, *flags):
    return compile_c(HERE / "abi_v1.c", folder / "libfrozen.so", *flags)


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    return build(tmp_path_factory.mktemp("frozen"))


def refusal(path, code, words):
    with pytest.raises(ferrule.Error, match=words) as caught:
        ferrule.load(path)
    assert caught.value.code is code
    assert str(path) in str(caught.value)


def test_a_library_of_abi_version_1_loads_runs_and_fails_as_it_always_did(frozen):
    library = ferrule.load(frozen)
    np.testing.assert_array_equal(library.step(X, times=3), X + 3)
    with pytest.raises(ferrule.Error, match="as planned") as caught:
        library.fail()
    assert caught.value.code is Code.DATA_LOSS


def test_a_library_lists_its_exports_and_declares_them(frozen):
    library = ferrule.load(frozen)
    assert [(e.name, e.backend, e.symbol) for e in library.exports] == [
        ("frozen::fail", "cpu", "fail"),
        ("frozen::step", "cpu", "step"),
    ]
    assert library.step is library.kernels["frozen::step"] is ferrule.lookup("frozen::step")
    assert pickle.loads(pickle.dumps(library.step)) is library.step
    assert {"step", "fail"} <= set(dir(library))


def test_one_kernel_gets_the_backends_of_all_its_exports(lib):
    assert lib.stream_of.backends == ("cpu", "cuda")


def test_an_unknown_or_ambiguous_name_says_what_there_is(lib):
    with pytest.raises(AttributeError, match=r"no kernel absent; it has .*header::convert"):
        _ = lib.absent
    with pytest.raises(ferrule.Error, match="header::twice and other::twice; pick one"):
        _ = lib.twice


def test_a_bare_file_name_is_in_the_working_folder(frozen, monkeypatch):
    monkeypatch.chdir(frozen.parent)
    assert ferrule.load(frozen.name).path == frozen


def test_loading_after_a_rebuild_gives_the_same_kernel_the_new_code(tmp_path):
    step = ferrule.load(build(tmp_path, "-DSTEP=10")).step
    np.testing.assert_array_equal(step(X), X + 10)
    assert ferrule.load(build(tmp_path, "-DSTEP=20")).step is step
    np.testing.assert_array_equal(step(X), X + 20)


def test_a_file_changed_in_place_is_not_passed_off_as_reloaded(tmp_path):
    path = build(tmp_path)
    ferrule.load(path)
    with path.open("ab") as file:
        file.write(b"more")
    refusal(path, Code.FAILED_PRECONDITION, "written over while it was loaded")


@pytest.mark.parametrize(
    ("flag", "code", "words"),
    [
        ("-DVERSION=2", Code.INCOMPATIBLE, "ABI version 2, .* up to version 1; upgrade"),
        ('-DSYMBOL="gone"', Code.NOT_FOUND, "lacks the symbol __tvm_ffi_gone"),
        ("-DSYMBOL=NULL", Code.DATA_LOSS, "damaged list"),
        ("-DLAST=&fail", Code.DATA_LOSS, "damaged list"),
        ('-DBACKEND="abacus"', Code.INVALID_ARGUMENT, "export of step: unknown backend"),
        ('-DSIGNATURE="frozen::step("', Code.INVALID_ARGUMENT, "export of step: column 14"),
        ('-DSIGNATURE="frozen::fail() -> ()"', Code.INVALID_ARGUMENT, "both implement"),
        ('-DSIGNATURE="frozen::fail(n: int) -> ()"', Code.INVALID_ARGUMENT, "different sig"),
        ("-Dferrule_abi_version=other", Code.NOT_FOUND, "carries no kernel signatures"),
        ("-DTVMFFIObjectDecRef=Absent", Code.FAILED_PRECONDITION, "undefined symbol: Absent"),
    ],
)
def test_a_faulty_library_is_refused_and_replaces_nothing(frozen, tmp_path, flag, code, words):
    step = ferrule.load(frozen).step
    refusal(build(tmp_path, flag, "-DSTEP=50"), code, words)
    np.testing.assert_array_equal(step(X), X + 1)


@pytest.mark.parametrize(
    ("damage", "code", "words"),
    [
        (lambda data: b"", Code.INVALID_ARGUMENT, "not a shared library"),
        (lambda data: b"int main() {}\n" * 9, Code.INVALID_ARGUMENT, "not a shared library"),
        (lambda data: data[:20], Code.DATA_LOSS, "truncated"),
        (lambda data: data[:5000], Code.DATA_LOSS, "truncated"),
        (lambda data: data[:-1], Code.DATA_LOSS, "truncated"),
        (lambda data: data[:5000].ljust(len(data), b"\0"), Code.DATA_LOSS, "damaged"),
        (lambda data: data[:18] + b"\xf3\0" + data[20:], Code.INCOMPATIBLE, "another machine"),
        (lambda data: data[:16] + b"\1\0" + data[18:], Code.INVALID_ARGUMENT, "with -shared"),
    ],
)
def test_a_file_that_is_no_whole_library_is_refused(frozen, tmp_path, damage, code, words):
    path = tmp_path / "libdamaged.so"
    path.write_bytes(damage(frozen.read_bytes()))
    refusal(path, code, words)


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    refusal(tmp_path / "absent.so", Code.NOT_FOUND, "does not exist")
    refusal(tmp_path, Code.NOT_FOUND, "is not a file")
    refusal(tmp_path / "pipe", Code.NOT_FOUND, "is not a file")

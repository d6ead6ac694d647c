"""A job reads one version of its source, and all of it."""

import os
import shutil

import numpy as np
import pytest

from ferrule import CheckpointError, Code, checkpoint
from tests.checkpoint.support import LLAMA, UP, Q, contents, layer, noise, save
from tests.support import run_python

SECOND = "model-00002-of-00002.safetensors"


def model(folder, seed=0):
    tensors = {Q: noise(32, 32, seed=seed), UP: noise(64, 32, seed=seed)}
    save(folder, tensors, {**LLAMA, "seed": seed}, shards=2)
    (folder / "tokenizer.json").write_text(f"[{seed}]")
    return folder


def rewrite_keeping_the_date(new, old):
    before = old.stat()
    while old.stat().st_ctime_ns == before.st_ctime_ns:  # File times move in ticks.
        old.write_bytes(new.read_bytes())
        os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [os.replace, rewrite_keeping_the_date])
@pytest.mark.parametrize(
    "name",
    [
        "model-00001-of-00002.safetensors",
        SECOND,
        "config.json",
        "model.safetensors.index.json",
        "tokenizer.json",
    ],
)
def test_a_file_that_changes_during_a_job(tmp_path, name, change):
    source = model(tmp_path / "source")
    pending = [model(tmp_path / "new", seed=1) / name]

    def progress(done, total):
        if pending:
            change(pending.pop(), source / name)

    with pytest.raises(CheckpointError, match=f"{name} has changed") as caught:
        checkpoint.quantize(source, tmp_path / "out", "mxfp8", progress=progress)

    assert caught.value.code == Code.ABORTED
    assert not (tmp_path / "out").exists()
    for place in ("out", "fresh"):
        checkpoint.quantize(source, tmp_path / place, "mxfp8")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize("which", ["source", "original"])
def test_a_file_that_changes_during_a_check(tmp_path, which):
    source, original, new = (model(tmp_path / name) for name in ("source", "original", "new"))

    def progress(done, total):
        if done == total:
            (new / SECOND).replace(tmp_path / which / SECOND)

    with pytest.raises(CheckpointError, match=f"{which}/{SECOND} has changed"):
        checkpoint.check(source, original, progress=progress)


def test_a_file_that_is_replaced_after_open(tmp_path):
    weights = checkpoint.open(model(tmp_path / "source"))
    (model(tmp_path / "new", seed=1) / SECOND).replace(tmp_path / "source" / SECOND)

    with pytest.raises(CheckpointError, match=f"{SECOND} has changed"):
        weights[UP]


def test_a_change_of_directory_changes_nothing(tmp_path, monkeypatch):
    checkpoint.quantize(model(tmp_path / "a/source"), tmp_path / "expected", "fp8")
    model(tmp_path / "b/source", seed=1)
    monkeypatch.chdir(tmp_path / "a")
    weights = checkpoint.open("source")

    checkpoint.quantize("source", "out", "fp8", progress=lambda *_: os.chdir(tmp_path / "b"))

    assert contents(tmp_path / "a/out") == contents(tmp_path / "expected")
    np.testing.assert_array_equal(weights[UP], noise(64, 32))


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("state", ["a broken link", "not a regular file"])
def test_a_file_that_loaders_need_cannot_be_read(tmp_path, name, state):
    path = model(tmp_path / "source") / name
    path.unlink()
    if state == "a broken link":
        path.symlink_to("absent")
    else:
        os.mkfifo(path)

    with pytest.raises(CheckpointError, match=f"{name} is {state}"):
        checkpoint.quantize(path.parent, tmp_path / "out", "fp8")


def test_every_other_file_is_copied_or_named(tmp_path, monkeypatch):
    source = model(tmp_path / "source")
    (source / "search.index.json").write_text("{}")
    (source / "notes.txt").symlink_to("absent")
    (source / "linked").symlink_to(tmp_path / "elsewhere")
    for folder in (tmp_path / "elsewhere", source / "locked"):
        folder.mkdir()
    scandir = os.scandir

    def refuse(path):  # No mode keeps root out.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)

    report = checkpoint.quantize(source, tmp_path / "out", "fp8")

    assert (tmp_path / "out/search.index.json").exists()
    assert [w.rpartition(": ")[2] for w in report.warnings] == ["linked/, locked/, notes.txt"]


def test_an_error_in_the_callers_callback_is_not_blamed_on_a_file(tmp_path):
    def progress(done, total):
        shutil.copyfile(tmp_path / "absent", tmp_path / "log")

    with pytest.raises(FileNotFoundError, match="absent"):
        checkpoint.quantize(model(tmp_path / "source"), tmp_path / "out", "fp8", progress=progress)


@pytest.mark.skipif("sys.version_info[:2] == (3, 12)", reason="it may start no thread at exit")
def test_a_job_outlives_the_main_thread(tmp_path):
    model(tmp_path / "source")

    run_python(
        """
        import threading
        from ferrule import checkpoint

        def job():
            threading.main_thread().join()
            checkpoint.quantize("source", "out", "fp8")

        threading.Thread(target=job).start()
        """,
        cwd=tmp_path,
    )

    assert checkpoint.check(tmp_path / "out", tmp_path / "source").ok


def test_a_tokenizer_that_arrives_during_the_job_is_not_left_out(tmp_path):
    source = save(tmp_path / "source", layer(), LLAMA)
    with pytest.raises(CheckpointError, match=r"tokenizer\.json appeared during the job"):
        checkpoint.quantize(
            source, tmp_path / "out", "fp8", progress=lambda *_: (source / "tokenizer.json").touch()
        )

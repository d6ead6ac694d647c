"""The destination appears whole or not at all, and an interrupted run goes on."""

import errno
import itertools
import os
import shutil
from types import SimpleNamespace

import pytest

from ferrule import CheckpointError, Code, checkpoint
from tests.checkpoint.support import LLAMA, UP, contents, file_bytes, layer, load, noise, save
from tests.support import run_python


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source", layer(), LLAMA, shards=3)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def undisturbed(source, recipe="nvfp4"):
    folder = source.parent / "undisturbed"
    report = checkpoint.quantize(source, folder, recipe)
    files = contents(folder)
    shutil.rmtree(folder)
    return files, report


def interrupt_in_last_shard(source, out):
    def progress(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        checkpoint.quantize(source, out, "nvfp4", progress=progress)
    assert not out.exists()


def test_an_interrupted_run_resumes_to_the_same_bytes_and_figures(tmp_path, source, out):
    expected, reference = undisturbed(source)
    interrupt_in_last_shard(source, out)

    report = checkpoint.quantize(source, out, "nvfp4")

    assert report.resumed_shards == 2
    assert (contents(out), report.tensors) == (expected, reference.tensors)
    assert sorted(tmp_path.iterdir()) == [out, source]


@pytest.mark.parametrize(("change", "resumed"), [("recipe", 0), ("source", 0), ("shard", 1)])
def test_shards_of_another_job_or_damaged_ones_are_not_resumed(
    tmp_path, source, out, change, resumed
):
    interrupt_in_last_shard(source, out)
    recipe = "mxfp4" if change == "recipe" else "nvfp4"
    if change == "source":
        save(source, {**layer(), UP: noise(256, 128, seed=9)}, LLAMA, shards=3)
    if change == "shard":
        os.truncate(next(tmp_path.glob(".out*/*/*.safetensors")), 100)

    report = checkpoint.quantize(source, out, recipe)

    assert (report.resumed_shards, contents(out)) == (resumed, undisturbed(source, recipe)[0])


@pytest.mark.parametrize("function", ["pwrite", "fsync"])
@pytest.mark.parametrize("successes", [0, 2, 4])
def test_a_disk_that_fills_up(source, out, monkeypatch, function, successes):
    expected, original = undisturbed(source)[0], contents(source)
    calls, real = itertools.count(), getattr(os, function)

    def failing(*arguments):
        if next(calls) >= successes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, function, failing)
        with pytest.raises(CheckpointError, match="No space left") as caught:
            checkpoint.quantize(source, out, "nvfp4")

    assert caught.value.code == Code.RESOURCE_EXHAUSTED
    assert not out.exists()
    checkpoint.quantize(source, out, "nvfp4")
    assert (contents(out), contents(source)) == (expected, original)


def test_a_disk_that_is_too_small_is_refused_at_the_start(tmp_path, source, out, monkeypatch):
    disk = SimpleNamespace(f_blocks=100, f_bavail=1, f_bfree=1, f_frsize=4096)
    monkeypatch.setattr(os, "statvfs", lambda path: disk)

    with pytest.raises(CheckpointError, match=r"no space for .*out: it needs 0\.1 MB"):
        checkpoint.quantize(source, out, "fp8")

    assert [*tmp_path.iterdir()] == [source]


@pytest.mark.parametrize("place", ["source", "source/inner/deeper", "link", "link/inner", "."])
def test_a_destination_in_or_around_the_source(tmp_path, source, place):
    (tmp_path / "link").symlink_to(source)
    original = contents(source)

    with pytest.raises(CheckpointError, match=r"is the source or inside it|holds the source"):
        checkpoint.quantize(source, tmp_path / place, "fp8", overwrite=True)

    assert contents(source) == original


def test_only_a_checkpoint_is_replaced_and_only_when_asked(tmp_path, source, out):
    out.mkdir()
    checkpoint.quantize(source, out, "fp8")
    first = contents(out)
    letters = tmp_path / "letters"
    letters.mkdir()
    (letters / "dear.txt").write_text("precious")

    for place, overwrite in ((out, False), (letters, True), (letters / "dear.txt", True)):
        with pytest.raises(CheckpointError, match="exists") as caught:
            checkpoint.quantize(source, place, "nvfp4", overwrite=overwrite)
        assert caught.value.code == Code.ALREADY_EXISTS

    assert (contents(out), contents(letters)) == (first, {"dear.txt": b"precious"})
    checkpoint.quantize(source, out, "nvfp4", overwrite=True)
    assert contents(out) == undisturbed(source)[0]


def test_a_second_run_cannot_disturb_the_first(source, out):
    refusals = []

    def intrude(done, total):
        if done < total:
            with pytest.raises(CheckpointError, match="another run is writing") as caught:
                checkpoint.quantize(source, out, "fp8")
            refusals.append(caught.value)

    checkpoint.quantize(source, out, "nvfp4", progress=intrude)

    assert refusals
    assert contents(out) == undisturbed(source)[0]


@pytest.mark.parametrize("shape", [(8192, 16384), (2, 1 << 26)])
def test_memory_does_not_grow_with_the_tensor(tmp_path, out, shape):
    size = 2 * shape[0] * shape[1]
    header = file_bytes({UP: {"dtype": "BF16", "shape": shape, "data_offsets": [0, size]}})
    path = tmp_path / "sparse.safetensors"
    path.write_bytes(header)
    os.truncate(path, len(header) + size)

    peak = run_python(
        f"""
        from ferrule import checkpoint
        checkpoint.quantize({str(path)!r}, {str(out)!r}, "nvfp4", rule="amax")
        assert checkpoint.check({str(out)!r}, {str(path)!r}).ok
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        """,
        env={"FERRULE_NUM_THREADS": "2"},
    )

    assert int(peak) * 1024 < size / 2
    assert load(out)[f"{UP}_packed"].nbytes == size / 4
    shutil.rmtree(out)

"""Only the old checkpoint's own files are replaced, and no signal loses anything."""

import json
import os
import signal
import stat

import pytest

from ferrule import CheckpointError, Code, checkpoint
from tests.checkpoint.files.interruptions import EVERYTHING, RENAMES, UNRELATED, write
from tests.checkpoint.support import LLAMA, UP, Q, contents, noise, save
from tests.support import run_python


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "source", {Q: noise(32, 32), UP: noise(64, 32)}, LLAMA, shards=2)
    write(folder, {"tokenizer.json": b"{}", "1_Pooling/config.json": b"{ }"})
    write(folder, {"modules.json": b"[]"})
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def result_of(source):
    checkpoint.quantize(source, source.with_name("fresh"), "nvfp4")
    return contents(source.with_name("fresh"))


def in_new_interpreter(call):
    return run_python(f"from tests.checkpoint.files.interruptions import *\n{call}")


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=lambda stop: stop.name)
@pytest.mark.parametrize("overwrite", [False, True], ids=["vacant", "overwrite"])
@pytest.mark.parametrize("here", [False, True], ids=["named", "dot"])
def test_a_signal_at_every_rename(source, here, overwrite, stop):
    options = {"here": here, "overwrite": overwrite, "stop": int(stop), "events": RENAMES}

    renames = int(in_new_interpreter(f"sweep({str(source)!r}, **{options})"))

    # One for each shard, and then one for the folder or for each file that comes or goes.
    assert renames > 2 + (12 if overwrite else 6 if here else 1)


@pytest.mark.parametrize(
    "options",
    [
        {"here": False, "overwrite": False, "events": EVERYTHING, "step": 5},
        {"here": True, "overwrite": True, "events": EVERYTHING, "step": 5},
        {"here": True, "overwrite": True, "events": RENAMES, "step": 2, "twice": True},
    ],
    ids=["a new folder", "over a checkpoint", "again while recovering"],
)
def test_a_kill_at_other_moments(source, options):
    assert int(in_new_interpreter(f"sweep({str(source)!r}, stop=9, **{options})")) > 7


def kill_among_the_new_files(source, out):
    """Leaves every old file set aside, and the new ones moved as far as the first shard."""
    in_new_interpreter(
        f"""
def hook(event, paths):
    if event == "os.rename" and "result/model-00002" in str(paths[0]):
        os.kill(os.getpid(), signal.SIGKILL)
if not os.fork():
    sys.addaudithook(hook)
    checkpoint.quantize({str(source)!r}, {str(out)!r}, "nvfp4", overwrite=True)
assert os.wait()[1] == signal.SIGKILL"""
    )


def test_an_interrupted_overwrite_licenses_no_other_job(source, out):
    checkpoint.quantize(source, out, "fp8")
    old = contents(out)
    kill_among_the_new_files(source, out)
    write(out, UNRELATED)

    with pytest.raises(CheckpointError, match="has not finished writing it"):
        checkpoint.check(out)
    with pytest.raises(CheckpointError, match="already exists"):
        checkpoint.quantize(source, out, "mxfp4")

    assert {n: data for n, data in contents(out).items() if n[0] != "."} == {**old, **UNRELATED}
    assert checkpoint.quantize(source, out, "nvfp4", overwrite=True).resumed_shards == 2


def test_a_file_edited_after_a_kill_is_kept_and_so_is_the_old_one(source, out):
    checkpoint.quantize(source, out, "fp8")
    old = contents(out)
    kill_among_the_new_files(source, out)
    write(out, {"1_Pooling/config.json": b"edited"})

    with pytest.raises(CheckpointError, match=r"cannot go back as .*1_Pooling/config\.json exists"):
        checkpoint.quantize(source, out, "nvfp4", overwrite=True)

    assert {b"edited", *old.values()} <= {*contents(out).values()}


def test_a_training_folder_keeps_all_but_its_checkpoint(tmp_path, source, out):
    write(source, {"README.md": b"a model card", "LICENSE": b"the same"})
    expected = result_of(source)
    tensors = {f"model.layers.{i}.mlp.up_proj.weight": noise(32, 32) for i in range(3)}
    checkpoint.quantize(
        save(tmp_path / "old", tensors, LLAMA, shards=3), out, "nvfp4", dialect="modelopt"
    )
    write(out, {"tokenizer.model": b"old", "chat_template.jinja": b"old"})
    index = {"weight_map": {"a": "thesis.tex", "b": "checkpoint-500/model.safetensors"}}
    (out / "model.safetensors.index.json").write_text(json.dumps(index))
    mine = {
        **UNRELATED,
        ".git/HEAD": b"mine",
        "README.md": b"my notes",
        "LICENSE": b"the same",
        "tokenizer.py": b"my code",
        "1_Pooling/notes.txt": b"mine",
        "generation_config.json": b"{}",
    }
    write(out, mine)

    planned = checkpoint.quantize(source, out, "nvfp4", overwrite=True, dry_run=True)
    report = checkpoint.quantize(source, out, "nvfp4", overwrite=True)

    assert contents(out) == {**expected, **mine}
    assert report.warnings == planned.warnings
    assert [w.rpartition(": ")[2] for w in report.warnings] == [
        "README.md",
        "chat_template.jinja, tokenizer.model",
        "generation_config.json",
    ]


@pytest.mark.parametrize("obstacle", ["config.json", "tokenizer.json/notes.txt", "1_Pooling"])
def test_a_users_file_in_the_way_is_refused_before_any_work(source, out, obstacle):
    mine = {**UNRELATED, obstacle: b'{"learning_rate": 1}'}
    write(out, mine)

    with pytest.raises(
        CheckpointError, match=f"{obstacle.partition('/')[0]} already exists"
    ) as caught:
        checkpoint.quantize(source, out, "fp8", overwrite=True, progress=pytest.fail)

    assert (caught.value.code, contents(out)) == (Code.ALREADY_EXISTS, mine)


@pytest.mark.parametrize("link", ["1_Pooling", ".ferrule-partial"])
def test_nothing_is_changed_through_a_link(tmp_path, source, out, link):
    write(tmp_path / "elsewhere", {"config.json": b"mine"})
    write(out, UNRELATED)
    (out / link).symlink_to(tmp_path / "elsewhere")

    with pytest.raises(CheckpointError, match=link):
        checkpoint.quantize(source, out, "fp8", overwrite=True)

    assert contents(tmp_path / "elsewhere") == {"config.json": b"mine"}


def test_an_existing_folder_keeps_its_mode_and_gives_its_group(source, out):
    out.mkdir()
    group = 4321 if os.geteuid() == 0 else [os.getegid(), *os.getgroups()][-1]
    os.chown(out, -1, group)
    out.chmod(0o2750)

    for overwrite in (False, True):
        checkpoint.quantize(source, out, "fp8", overwrite=overwrite)

        assert stat.S_IMODE(out.stat().st_mode) == 0o2750
        assert {path.stat().st_gid for path in (out, *out.rglob("*"))} == {group}


@pytest.mark.parametrize("name", ["train.log", "model.safetensors"])
def test_a_destination_that_appears_during_the_job_loses_nothing(source, out, name):
    expected = result_of(source)

    def progress(done, total):
        write(out, {name: b"mine"})

    if name == "train.log":
        checkpoint.quantize(source, out, "nvfp4", progress=progress)
        assert contents(out) == {**expected, name: b"mine"}
    else:
        with pytest.raises(CheckpointError, match="already exists"):
            checkpoint.quantize(source, out, "nvfp4", progress=progress)
        assert contents(out) == {name: b"mine"}


def test_a_template_alone_does_not_displace_a_tokenizer(source, out):
    (source / "tokenizer.json").unlink()
    write(source, {"chat_template.jinja": b"new"})
    checkpoint.quantize(source, out, "fp8")
    mine = {"tokenizer.json": b"mine", "tokenizer_config.json": b"mine", "vocab.txt": b"mine"}
    write(out, mine)
    checkpoint.quantize(source, out, "nvfp4", overwrite=True)
    assert mine.items() <= contents(out).items()


@pytest.mark.parametrize("name", ["2024_eval/results.json", "01_run/log.txt", "1_Run/log.txt"])
def test_a_numbered_folder_is_the_users_unless_it_is_a_stage(source, out, name):
    (source / "modules.json").unlink()
    write(source, {name: b"the source's"})
    checkpoint.quantize(source, out, "mxfp8")
    write(out, {name: b"mine"})
    checkpoint.quantize(source, out, "fp8", overwrite=True)
    assert contents(out)[name] == b"mine"


@pytest.mark.parametrize("weights", ["weights.safetensors", "pytorch_model.bin"])
def test_a_config_is_not_taken_from_weights_that_stay(source, out, weights):
    mine = {weights: b"mine", "config.json": json.dumps(LLAMA).encode()}
    write(out, mine)
    with pytest.raises(CheckpointError, match=f"belongs to {weights}|it holds none"):
        checkpoint.quantize(source, out, "fp8", overwrite=True)
    assert contents(out) == mine

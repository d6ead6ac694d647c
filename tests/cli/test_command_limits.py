"""The command with closed or full streams, a full disk, and no threads."""

import json
import os
import shlex
import subprocess
import sys
import threading

import pytest

from ferrule import checkpoint
from ferrule.checkpoint.model.sample import write_sample
from tests.cli.test_command_line import run

QUANTIZE = "ferrule quantize model out --recipe fp8 --ignore nothing"
WARNING = "warning: --ignore nothing matches no tensor\n"
FULL = "error: cannot write standard output: No space left on device\n"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sample(tmp_path / "model")
    return tmp_path / "model"


def shell(line, stdout=subprocess.PIPE):
    script = line.replace("ferrule", f"{shlex.quote(sys.executable)} -m ferrule")
    env = {name: text for name, text in os.environ.items() if name != "PYTHONUNBUFFERED"}
    options = {"stdout": stdout, "stderr": subprocess.PIPE, "text": True, "env": env}
    return subprocess.run(["bash", "-c", script], **options)


@pytest.mark.parametrize(
    ("redirection", "status", "stderr"),
    [(">&-", 0, WARNING), ("<&- >&- 2>&-", 0, ""), (">/dev/full", 1, WARNING + FULL)],
)
def test_a_job_without_standard_output(redirection, status, stderr):
    done = shell(f"{QUANTIZE} {redirection}")

    assert (done.returncode, done.stderr) == (status, stderr)
    assert checkpoint.check("out", "model").ok


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_job_without_standard_error_prints_only_its_result(redirection):
    done = shell(f"{QUANTIZE} --json {redirection}")

    assert (done.returncode, json.loads(done.stdout)["recipe"]) == (0, "fp8")


def test_help_on_a_full_disk():
    done = shell("ferrule --help >/dev/full")

    assert (done.returncode, done.stderr) == (1, FULL)


def test_output_that_is_cut_short_is_an_error():
    done = shell("ulimit -f 1; PYTHONUNBUFFERED=1 ferrule check model --json >result.json")

    assert (done.returncode, "standard output: File too large" in done.stderr) == (1, True)


@pytest.mark.parametrize(("line", "lines"), [("dtypes", 0), ("check ./absent --json", 1)])
def test_a_pipe_that_nobody_reads(line, lines):
    reader, writer = os.pipe()
    os.close(reader)

    done = shell(f"ferrule {line}", stdout=writer)

    os.close(writer)
    assert (done.returncode, done.stderr.count("\n")) == (1, lines)


def test_a_page_that_does_not_fit_leaves_the_old_one_and_the_verdict(tmp_path, model):
    page = tmp_path / "page.html"
    page.write_text("the earlier page")
    page.chmod(0o600)

    done = shell("ulimit -f 1; ferrule check model --report page.html")

    assert (done.returncode, done.stderr) == (1, "error: cannot write page.html: File too large\n")
    assert "model passed" in done.stdout
    assert (page.read_text(), sorted(tmp_path.iterdir())) == ("the earlier page", [model, page])
    run("check", model, "--report", page)
    assert ("</html>" in page.read_text(), page.stat().st_mode & 0o777) == (True, 0o600)


def test_a_copy_that_does_not_fit_names_its_target(model):
    (model / "tokenizer.json").write_bytes(bytes(6 << 20))

    done = shell(f"ulimit -f 5000; {QUANTIZE}")

    assert done.stderr.endswith("result/tokenizer.json: File too large\n")


def test_a_thread_that_cannot_start(model, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)

    result = run("check", model, "--json", status=1)

    assert json.loads(result.stdout)["error"]["code"] == "RESOURCE_EXHAUSTED"


def test_findings_are_grouped_unless_all_are_asked_for(tmp_path, model):
    checkpoint.quantize(model, "out", "fp8")
    (tmp_path / "out/config.json").write_text((model / "config.json").read_text())

    brief, full = (run("check", "out", *more, status=1).stdout for more in ([], ["--all"]))

    assert (brief.count("error: "), full.count("error: ")) == (7, 28)
    assert "(and 3 more like it: model.layers.*.mlp.up_proj.weight)" in brief
    assert "failed with 28 errors" in brief

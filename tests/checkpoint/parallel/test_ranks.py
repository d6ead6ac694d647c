"""Checkpoints written by several real processes on loopback."""

import json
import subprocess
import sys

import pytest

from ferrule import Code, checkpoint
from ferrule.checkpoint.parallel.workers import Task, divide
from tests.checkpoint.support import LLAMA, UP, V, contents, layer, noise, save
from tests.support import need, run_python

need("torch")

# Imports torch once, and forks the ranks of each scenario from there.
SCENARIOS = """
    import json, os, signal, socket, sys, time
    import torch.distributed
    import ferrule
    from ferrule import checkpoint
    from ferrule.checkpoint.parallel import ranks
    from ferrule.checkpoint.model import tiles
    from ferrule.checkpoint.conversion import writer as writing

    tiles.TILE_ELEMENTS = 2048

    def job(name, rank):
        options = {"source": "source", "destination": name, "recipe": "nvfp4"}
        strike = lambda number: lambda *_: os.kill(os.getpid(), number)
        if name == "check":
            return checkpoint.check("alone", "source", distributed=True).to_json()
        if name == "machines":
            ranks._machine_name = lambda: "ab"[rank % 2]
        if (name, rank) == ("slow", 1):
            pauses = [4]
            options["progress"] = lambda *_: pauses and time.sleep(pauses.pop())
        if (name, rank) == ("recipe", 2):
            options["recipe"] = "mxfp4"
        if (name, rank) == ("shapes", 1):
            options["source"] = "other"
        if (name, rank) == ("unshared", 1):
            options["destination"] = "elsewhere/unshared"
        if name == "nan":
            options["source"] = "faulty"
        if (name, rank) in (("killed", 1), ("leader_killed", 0)):
            options["progress"] = strike(signal.SIGKILL)
        if (name, rank) == ("frozen", 0):
            options["progress"] = strike(signal.SIGSTOP)
        if (name, rank) == ("absent", 2):
            os._exit(0)
        timeout = 2.5 if name in ("slow", "killed", "frozen", "absent") else 60
        return checkpoint.quantize(**options, distributed=True, timeout=timeout).to_json()

    def start(name, rank, port):
        if child := os.fork():
            return child
        os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        try:
            outcome = job(name, rank)
        except ferrule.Error as error:
            outcome = {"code": error.code, "error": str(error)}
        with open(f"{name}.{rank}.json", "w") as file:
            json.dump(outcome, file)
        os._exit(0)

    for name in NAMES:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        children = [start(name, rank, port) for rank in range(3)]
        for child in children[::-1]:
            if os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
"""
FAILURES = {
    "recipe": (3, "disagree on the recipe: rank 0 has 'nvfp4', and rank 2 has 'mxfp4'"),
    "shapes": (3, "disagree on the source's tensors"),
    "unshared": (3, "on a shared file system"),
    "nan": (3, f"{V} holds NaN"),
    "killed": (2, "rank 1 did not answer for 2.5 seconds"),
    "leader_killed": (2, "lost the other ranks"),
    "frozen": (2, "2.5 seconds"),
    "absent": (2, "rank"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    faulty = layer()
    faulty[V][-1, -1] = float("nan")
    save(root / "faulty", faulty, LLAMA, shards=3)
    save(root / "other", {**layer(), UP: noise(32, 128)}, LLAMA, shards=3)
    checkpoint.quantize(save(root / "source", layer(), LLAMA, shards=3), root / "alone", "nvfp4")
    return root


@pytest.fixture(scope="module")
def outcomes(root):
    names = ["check", "machines", "slow", *FAILURES]
    run_python(SCENARIOS.replace("NAMES", repr(names)), cwd=root)
    return {n: [json.loads(p.read_text()) for p in root.glob(f"{n}.*.json")] for n in names}


def test_three_ranks_under_torchrun_write_the_bytes_of_one(root):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    job = ["-m", "ferrule", "quantize", "source", "together", "--recipe", "nvfp4", "--json"]

    done = subprocess.run(
        [*launcher, "--local-addr=127.0.0.1", *job], cwd=root, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert contents(root / "together") == contents(root / "alone")
    assert json.loads(done.stdout)["snr_db"] > 19


@pytest.mark.parametrize("name", ["machines", "slow"])
def test_ranks_on_two_machines_or_slower_than_the_timeout(root, outcomes, name):
    assert outcomes[name] == [outcomes[name][0]] * 3
    assert contents(root / name) == contents(root / "alone")


def test_every_rank_gets_the_whole_check(root, outcomes):
    expected = checkpoint.check(root / "alone", root / "source").tensors[0]

    assert [outcome["tensors"][0]["snr_db"] for outcome in outcomes["check"]] == [
        pytest.approx(expected.snr_db)
    ] * 3


@pytest.mark.parametrize("name", FAILURES)
def test_every_surviving_rank_gets_the_error_and_nothing_is_published(root, outcomes, name):
    survivors, message = FAILURES[name]

    assert [message in outcome["error"] for outcome in outcomes[name]] == [True] * survivors
    assert not (root / name).exists()


def test_one_process_finishes_what_dead_ranks_left(root, outcomes):
    assert {outcome["code"] for outcome in outcomes["killed"]} == {Code.DEADLINE_EXCEEDED}

    checkpoint.quantize(root / "source", root / "leader_killed", "nvfp4")

    assert contents(root / "leader_killed") == contents(root / "alone")
    (root / "leader_killed").rename(root / "finished")


def test_work_is_divided_by_size():
    tasks = [Task("", size, None) for size in [1000] * 30 + [10] * 3000]

    assert [sum(task.elements for task in part) for part in divide(tasks, 3)] == [20_000] * 3

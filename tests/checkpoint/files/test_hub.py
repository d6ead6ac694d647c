"""Models by id, through the hub's real client and a server on this machine."""

import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

from ferrule import checkpoint
from tests.checkpoint.files.mock_hub import MODEL, Hub
from tests.checkpoint.support import LLAMA, Q, contents, noise, save, without_history

COMPANIONS = {
    "tokenizer.json": b"{}",
    "tokenizer_config.json": b"{ }",
    "README.md": b"A card.",
    "modules.json": b"[]",
    "2_Dense/pytorch_model.bin": b"a stage's weights",
}
OTHER_WEIGHTS = {"pytorch_model.bin": b"a pickle", "onnx/model.onnx": b"a graph"}


class User:
    def __init__(self, folder, hub):
        self.folder, self.hub, self.out = folder, hub, folder / "out"
        self.repository = folder / "home/hub/models--someone--tiny"

    def result(self):
        files = without_history(contents(self.out))
        front = b"---\nbase_model: someone/tiny\nbase_model_relation: quantized\n---\n"
        assert files["README.md"].startswith(front)
        return {**files, "README.md": files["README.md"].removeprefix(front)}

    def push(self, seed, reference="main"):
        """Publishes a version, and returns its commit and what it quantizes to."""
        source = save(self.folder / f"{seed}", {Q: noise(32, 32, seed=seed)}, LLAMA)
        commit = self.hub.push({**contents(source), **COMPANIONS, **OTHER_WEIGHTS}, reference)
        checkpoint.quantize(source, self.folder / f"{seed}.fp8", "fp8")
        return commit, {**without_history(contents(self.folder / f"{seed}.fp8")), **COMPANIONS}

    def python(self, *arguments, **variables):
        env = {
            name: text for name, text in os.environ.items() if not name.startswith(("HF_", "HUG"))
        }
        env |= {"HF_HOME": str(self.folder / "home"), "HF_ENDPOINT": self.hub.url}
        env |= {"NO_PROXY": "*", "no_proxy": "*", "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
        self.hub.requests.clear()
        return subprocess.run(
            [sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=120
        )

    def quantize(self, name=MODEL, **variables):
        shutil.rmtree(self.out, ignore_errors=True)
        arguments = ("quantize", name, self.out, "--recipe", "fp8", "--json")
        done = self.python("-X", "importtime", "-m", "ferrule", *arguments, **variables)
        assert "Traceback" not in done.stderr
        self.imported_client = "huggingface_hub" in done.stderr
        return json.loads(done.stdout)

    def wait_a_day(self):
        reference = self.repository / "refs/main"
        os.utime(reference, (0, reference.stat().st_mtime - 86400))


@pytest.fixture
def user(tmp_path):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield User(tmp_path, hub)
        hub.shutdown()


def test_a_branch_is_followed_and_a_fresh_cache_needs_no_client(user):
    commit, first = user.push(1)

    report = user.quantize()

    assert user.result() == first
    assert not any(path.is_symlink() for path in user.out.iterdir())
    assert report["warnings"] == ["not copied, as they are other weights: onnx/, pytorch_model.bin"]
    assert not any(
        path.endswith(f"{commit}/{n}") for path in user.hub.requests for n in OTHER_WEIGHTS
    )

    _, second = user.push(2)
    user.wait_a_day()
    user.quantize()
    assert user.result() == second

    if not (user.repository / "trees").exists():
        pytest.skip("this huggingface_hub keeps no list of a repository's files")
    for name, expected in ((MODEL, second), (f"{MODEL}@{commit}", first)):
        assert user.quantize(name)["warnings"] == report["warnings"]
        assert (user.result(), user.imported_client) == (expected, False)


def test_a_pull_request_is_a_revision(user):
    user.push(1)
    _, proposed = user.push(2, "refs/pr/1")

    user.quantize(f"{MODEL}@refs/pr/1")

    assert user.result() == proposed


def test_a_cache_that_a_loader_filled_is_completed_or_called_partial(user):
    _, expected = user.push(1)
    names = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    script = f"import huggingface_hub as h; [h.hf_hub_download({MODEL!r}, n) for n in {names}]"
    assert user.python("-c", script).returncode == 0

    assert "lack files" in user.quantize(HF_HUB_OFFLINE="1")["warnings"][0]
    assert not user.hub.requests

    user.quantize()
    assert user.result() == expected


def test_in_an_outage_the_cache_serves_and_what_it_lacks_is_named(user):
    commit, expected = user.push(1)
    user.quantize()
    user.wait_a_day()
    user.hub.state = "down"

    assert "may be out of date" in user.quantize()["warnings"][0]
    assert user.result() == expected

    if not (user.repository / "trees").exists():
        pytest.skip("this huggingface_hub keeps no list of a repository's files")
    (user.repository / "snapshots" / commit / "README.md").unlink()
    assert "lacks README.md" in user.quantize()["warnings"][0]
    (user.repository / "snapshots" / commit / "tokenizer.json").unlink()
    error = user.quantize()["error"]
    assert (error["code"], "tokenizer.json" in error["message"]) == ("UNAVAILABLE", True)


@pytest.mark.parametrize(
    ("state", "name", "code", "words"),
    [
        ("gated", MODEL, "PERMISSION_DENIED", "is gated"),
        ("down", MODEL, "UNAVAILABLE", "503"),
        ("silent", MODEL, "UNAVAILABLE", "could not be fetched"),
        (None, "someone/absent", "NOT_FOUND", "no file or folder here"),
        (None, f"{MODEL}@v9", "NOT_FOUND", "does not have it"),
    ],
)
def test_each_refusal_has_its_code(user, state, name, code, words):
    user.push(1)
    user.hub.state = state

    error = user.quantize(name)["error"]

    assert error["code"] == code
    assert error["message"].startswith(name)
    assert words in error["message"]
    assert not user.out.exists()

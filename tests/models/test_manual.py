"""The manual's examples that name a published model run, on a tiny one in its place."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import ferrule
from ferrule import checkpoint
from ferrule.cli.app import run
from tests.models.support import transformers
from tests.models.words import tokenizer
from tests.support import ROOT


@pytest.fixture(autouse=True)
def tiny_model(plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer().save_pretrained(shutil.copytree(plain("llama"), "tiny"))


def blocks(page, language):
    text = re.sub(r"HuggingFaceTB/[\w-]+|\$MODEL", "tiny", (ROOT / page).read_text())
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


def run_commands(page):
    for line in re.findall(r"^(?:ferrule|scripts/run) (.*)", blocks(page, "sh"), re.MULTILINE):
        assert run(shlex.split(line)) == 0, line


def run_examples(page):
    exec(blocks(page, "py"), {"ferrule": ferrule, "transformers": transformers})


def test_the_readme(capsys):
    run_commands("README.md")
    run_examples("README.md")

    assert "'generated_text': 'Paris is" in capsys.readouterr().out


def test_the_guide_to_shipping():
    run_commands("docs/shipping-a-model.md")

    assert Path("cost.html").exists()
    assert checkpoint.check("smollm2-nvfp4", loaders=["vllm"]).ok


@pytest.mark.parametrize(("page", "result"), [("models", "nvfp4"), ("training", "tuned")])
def test_a_model_is_saved(page, result):
    run_examples(f"docs/{page}.md")

    assert "transformers" in checkpoint.check(f"smollm2-{result}").loads_in

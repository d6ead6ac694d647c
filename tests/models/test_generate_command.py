import json
import re
import shutil

import pytest

from ferrule.cli.app import run
from tests.models.support import dequantized, torch, transformers
from tests.support import need, run_python

TEMPLATE = "w7 w8 {{ messages[0].content }}{% if add_generation_prompt %} w9{% endif %}"


@pytest.fixture(scope="module")
def folder(quantized, tmp_path_factory):
    tokenizers = need("tokenizers")
    path = shutil.copytree(quantized(), tmp_path_factory.mktemp("chat") / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(96)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)
    tokenizer.save_pretrained(path)
    return path


def expected(folder, scratch, prompt):
    tokens = dequantized(folder, scratch).generate(torch.tensor([prompt]), max_new_tokens=6)
    return " ".join(f"w{token}" for token in tokens[0, len(prompt) :])


def test_it_prints_the_reply_to_the_chat_and_then_the_speed_and_memory(folder, tmp_path, capsys):
    status = run(["generate", str(folder), "w20 w21", "--max-new-tokens", "6"])

    printed = capsys.readouterr()
    reply, _, figures = printed.out.splitlines()
    assert (status, printed.err) == (0, "")
    assert reply == expected(folder, tmp_path, [7, 8, 20, 21, 9])
    assert re.fullmatch(r"6 tokens, [\d.]+ tokens per second, peak memory [\d,]+ MB", figures)


def test_raw_skips_the_template_and_json_has_the_figures(folder, tmp_path, capsys):
    run(["generate", str(folder), "w20 w21", "--max-new-tokens=6", "--raw", "--json"])

    found = json.loads(capsys.readouterr().out)
    assert found["text"] == expected(folder, tmp_path, [20, 21])
    assert (found["prompt_tokens"], found["new_tokens"]) == (2, 6)
    assert found["tokens_per_second"] > 0 and found["peak_memory_bytes"] > 10**8


def test_failures_are_one_message(folder, quantized, tmp_path, capsys):
    def damaged(name, text):
        copy = shutil.copytree(folder, tmp_path / name)
        (copy / name).write_text(text)
        return copy

    strict = damaged("chat_template.jinja", "{{ raise_exception('no system message') }}")
    cases = {
        "no system message; --raw skips it": [strict, "w1"],
        "tokenizer of .* does not load": [damaged("tokenizer.json", "{}"), "w1"],
        "not valid UTF-8": [folder, "w1 \udcff"],
        "has no tokenizer": [quantized(), "w1"],
        "the prompt is empty": [folder, "", "--raw"],
        "abacus": [folder, "w1", "--device", "abacus"],
    }
    for message, arguments in cases.items():
        assert run(["generate", *map(str, arguments)]) == 1
        assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)


def test_without_the_extra_it_is_named():
    printed = run_python(
        """
        import sys
        sys.modules["torch"] = sys.modules["transformers"] = None
        sys.stderr = sys.stdout
        from ferrule import from_pretrained
        from ferrule.cli.app import run
        assert run(["generate", "model", "Hello"]) == 1
        """
    )

    assert "ferrule[models]" in printed

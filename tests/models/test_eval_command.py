import json
import re
import shutil

import pytest

from ferrule import checkpoint
from ferrule.cli.app import run
from tests.models.support import (
    config_of,
    dequantized,
    rewrite,
    safetensors,
    tensors_of,
    torch,
    transformers,
)
from tests.models.words import spelled, tokenizer
from tests.support import run_python

from ferrule.models import divergence, evaluation, text  # isort: skip

WINDOWS = torch.randint(3, 96, (3, 256), generator=torch.Generator().manual_seed(0))
WINDOWS[:, 0] = 1


@pytest.fixture(scope="module")
def original(plain, tmp_path_factory):
    path = shutil.copytree(plain("llama"), tmp_path_factory.mktemp("eval") / "original")
    tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def prose(original):
    path = original.parent / "prose.txt"
    path.write_text(spelled(WINDOWS[:, 1:].flatten().tolist()))
    return path


@pytest.fixture
def evaluate(original, capsys):
    def document(source, *arguments, against=original):
        status = run(["eval", *map(str, [source, "--against", against, *arguments]), "--json"])
        found = json.loads(capsys.readouterr().out)
        assert status == ("error" in found)
        return found

    return document


@torch.no_grad()
def reference(model, original):
    """Each sequence's divergence, loss, original's loss and agreement, as the libraries have it."""
    rows = []
    for window in WINDOWS[:, None]:
        ours, theirs = (m(window, labels=window) for m in (model, original))
        q, p = (torch.distributions.Categorical(logits=o.logits[0, :-1]) for o in (ours, theirs))
        agreement = (p.mode == q.mode).float().mean()
        rows.append(
            [torch.distributions.kl_divergence(p, q).mean(), ours.loss, theirs.loss, agreement]
        )
    return torch.tensor(rows).T


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_the_figures_are_those_of_the_dequantized_model(
    evaluate, quantized, original, prose, tmp_path, monkeypatch
):
    monkeypatch.setattr(divergence, "_MOST_TOKENS", 512)  # The last batch is smaller.

    found = evaluate(quantized(), "--text", prose)

    kl, loss, original_loss, top1 = reference(dequantized(quantized(), tmp_path), stock(original))
    expected = {
        "kl": kl.mean(),
        "kl_error": kl.std() / 3**0.5,
        "perplexity": loss.mean().exp(),
        "perplexity_error": loss.mean().exp() * loss.std() / 3**0.5,
        "original_perplexity": original_loss.mean().exp(),
        "perplexity_ratio": (loss - original_loss).mean().exp(),
        "top1": top1.mean(),
        "top1_error": top1.std() / 3**0.5,
        "tokens": 768,
    }
    for key, value in expected.items():
        assert found[key] == pytest.approx(float(value), rel=2e-3), key


def test_a_model_is_no_distance_from_itself_and_needs_no_tokenizer(evaluate, plain, tmp_path):
    page = tmp_path / "page.html"

    found = evaluate(plain("llama"), "--tokens=16", "--report", page, against=plain("llama"))

    assert (found["kl"], found["top1"], found["sequences"], found["text"]) == (0, 1, 2, None)
    assert "No quantized weight" in page.read_text()


def test_activations_are_quantized_as_declared(evaluate, quantized, prose):
    folder = quantized("llama", "mxfp8", dynamic_activations=True)

    both, weights = (evaluate(folder, "--text", prose, *flag) for flag in ([], ["--weights-only"]))

    assert (both["quantized_activations"], weights["quantized_activations"]) == (True, False)
    assert weights["kl"] == evaluate(quantized("llama", "mxfp8"), "--text", prose)["kl"]
    assert both["kl"] > 1.5 * weights["kl"]


def test_a_declared_fp8_cache_is_simulated(evaluate, quantized, original, prose, tmp_path):
    source, scales = quantized("llama", "mxfp8"), {"k": 0.002, "v": 0.5}
    settings = config_of(source)["quantization_config"]
    settings["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    stored = {f"model.layers.0.self_attn.{k}_scale": torch.tensor([s]) for k, s in scales.items()}
    folder = rewrite(
        source, tmp_path / "cached", tensors_of(source) | stored, quantization_config=settings
    )

    def rounding(module, query, key, value, *arguments, **options):
        key, value = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((key, value), scales.values(), strict=True)
        )
        attention = transformers.AttentionInterface()["sdpa"]
        return attention(module, query, key, value, *arguments, **options)

    transformers.AttentionInterface.register("rounding", rounding)
    model = dequantized(source, tmp_path)
    model.set_attn_implementation("rounding")
    expected = float(reference(model, stock(original))[0].mean())

    found = evaluate(folder, "--text", prose, "--report", tmp_path / "page.html")

    assert found["quantized_kv_cache"] and found["kl"] == pytest.approx(expected, rel=0.01)
    assert evaluate(folder, "--text", prose, "--weights-only")["kl"] < expected / 2


def test_the_table_and_the_page(original, prose, tmp_path, capsys):
    folder, page = tmp_path / "<b>", tmp_path / "new" / "page.html"
    checkpoint.quantize(original, folder, "mxfp4", recipe_for={"*.mlp.*": "mxfp8"})
    arguments = [folder, "--against", original, "--text", prose, "--report", page]

    assert run(["eval", *map(str, arguments)]) == 0

    printed, content = capsys.readouterr(), page.read_text()
    assert re.search(r"KL divergence +0\.\d+ +0\.\d+\n", printed.out) and not printed.err
    assert f"3 x 256 tokens of {prose}" in printed.out
    cell = r'style="([^"]*)" title="\S*\.(\w+): [^"]*">([-\d.]+)%<small>(\w+), ([^<]*)<'
    cells = {name: rest for style, name, *rest in re.findall(cell, content)}
    styles = {name: style for style, name, *_ in re.findall(cell, content)}
    assert sum(float(share) for share, *_ in cells.values()) == pytest.approx(100, abs=0.05)
    assert cells["up_proj"][1:] == ["mxfp8", "33.8 kB"] and cells["q_proj"][1] == "mxfp4"
    assert styles["up_proj"] != styles["v_proj"]
    assert all(f'<span style="{style}">' in content for style in styles.values())
    assert "<b>" not in content and not re.search("<script|src=|href=", content)


def test_what_cannot_be_judged_is_refused_before_loading(
    evaluate, plain, quantized, original, prose, tmp_path, monkeypatch
):
    monkeypatch.delattr(evaluation, "from_pretrained")
    source, tensors = quantized(), tensors_of(quantized())
    calibrated = shutil.copytree(source, tmp_path / "calibrated")
    history = json.dumps([{"calibration_text": text.digest(prose)}, {"command": "convert"}])
    safetensors.save_file(tensors, calibrated / "model.safetensors", {"ferrule": history})
    renamed, words = shutil.copytree(source, tmp_path / "renamed"), tokenizer()
    words.add_tokens(["new"])
    words.save_pretrained(renamed)
    (tmp_path / "empty.txt").touch()
    cases = {
        "was calibrated on .*prose.txt": [calibrated, "--text", prose],
        "empty.txt is empty": [source, "--text", tmp_path / "empty.txt"],
        "cannot read .*absent": [source, "--text", tmp_path / "absent"],
        "BertForSequenceClassification, which is no causal": [plain("bert")],
        "T5ForConditionalGeneration, which is no causal": [plain("t5")],
        "architectures, MixtralForCausalLM and LlamaForCausalLM": [plain("mixtral")],
        r"architectures: .*q_proj.bias is missing in one and \[128\]": [plain("tied")],
        "vocabularies, of 97 and 96": [rewrite(source, tmp_path / "v", tensors, vocab_size=97)],
        "tokenizers .* differ": [renamed],
        "cannot write .*: Not a directory": [source, "--report", prose / "page.html"],
        "cannot write .*: it is a folder": [source, "--report", tmp_path],
        "would overwrite .*prose.txt": [source, "--report", prose],
    }
    for message, arguments in cases.items():
        assert re.search(message, evaluate(*arguments)["error"]["message"])
    found = evaluate(source, "--text", prose, against=plain("llama"))
    assert "has a tokenizer" in found["error"]["message"]


def test_a_model_that_computes_nan_is_named(evaluate, original, tmp_path):
    tensors = tensors_of(original)
    tensors["model.norm.weight"][0] = torch.nan
    broken = rewrite(original, tmp_path / "broken", tensors)

    for source, against in ((broken, original), (original, broken)):
        found = evaluate(source, "--tokens=8", against=against)
        assert "broken computes NaN" in found["error"]["message"]


def test_without_the_extra_it_is_named():
    printed = run_python(
        "import sys; sys.modules['torch'] = None; from ferrule.cli.app import run\n"
        "run(['eval', 'a', '--against', 'b', '--json'])"
    )

    assert "ferrule[models]" in printed

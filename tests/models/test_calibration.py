"""Calibration on tiny models, judged by transformers' own loading of the results."""

import gc
import json
import shutil
import weakref

import pytest

import ferrule
from ferrule import checkpoint
from ferrule.checkpoint.conversion.calibration import Store
from ferrule.cli.app import run
from tests.checkpoint.support import RECIPES
from tests.models.support import (
    FAMILIES,
    bytes_of,
    config_of,
    dequantized,
    load,
    rewrite,
    tensors_of,
    torch,
    transformers,
)
from tests.models.words import spelled, tokenizer
from tests.support import run_python

from ferrule.models import text  # isort: skip
from ferrule.models.calibration import calibrator, fitting  # isort: skip
from ferrule.models.calibration.fitting import Fitter  # isort: skip

GENERATOR = torch.Generator().manual_seed(0)
# Few words, so that the inputs have directions that matter more than others, as real ones do.
CALIBRATION, OTHER = torch.randint(3, 20, (2, 8, 128), generator=GENERATOR)


@pytest.fixture(scope="module")
def prose(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(spelled(CALIBRATION.flatten().tolist()))
    return path


@pytest.fixture
def original(plain, tmp_path):
    def with_tokenizer(family="llama"):
        path = shutil.copytree(plain(family), tmp_path / family, dirs_exist_ok=True)
        tokenizer().save_pretrained(path)
        return path

    return with_tokenizer


@pytest.fixture
def deep(tmp_path):
    """Three layers. One weight is so large that the later ones cannot undo its error."""
    config = transformers.LlamaConfig(**FAMILIES["llama"][1] | {"num_hidden_layers": 3})
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    model.model.layers[1].mlp.down_proj.weight.data *= 30
    model.lm_head.weight.data *= 5
    model.save_pretrained(tmp_path / "deep")
    tokenizer().save_pretrained(tmp_path / "deep")
    return tmp_path / "deep"


@pytest.fixture
def calibrate(prose, tmp_path):
    def quantize(source, recipe="nvfp4", name="out", **options):
        options = {"text": prose, "tokens": 1024, **options}
        return checkpoint.quantize(source, tmp_path / name, recipe, calibrate=True, **options)

    return quantize


@torch.no_grad()
def divergence(model, source):
    cls = getattr(transformers, config_of(source)["architectures"][0])
    models = model, cls.from_pretrained(source)
    actual, expected = (m(input_ids=OTHER).logits.log_softmax(-1) for m in models)
    return float(torch.nn.functional.kl_div(actual, expected, reduction="sum", log_target=True))


def gain(source, tmp_path, recipe, **options):
    """The divergence of the folder `out`, as a share of the data-free result's."""
    checkpoint.quantize(source, tmp_path / "usual", recipe, **options)
    ours, usual = (
        divergence(dequantized(tmp_path / n, tmp_path), source) for n in ("out", "usual")
    )
    return ours / usual


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_comes_closer_to_the_original(deep, calibrate, tmp_path, recipe):
    report = calibrate(deep, recipe)

    assert sum(tensor.calibrated for tensor in report.tensors) == 21
    assert checkpoint.check(tmp_path / "out", deep).ok
    assert gain(deep, tmp_path, recipe) < 0.5


@pytest.mark.parametrize(
    "family",
    [
        *("llama", "tied", "qwen3_moe", "mixtral", "llama4", "qwen3_5", "qwen3_vl", "gemma4"),
        *("granite", "gpt_oss", "llava", "gemma3", "falcon"),
    ],
)
def test_every_kind_of_layer_is_calibrated(original, calibrate, tmp_path, monkeypatch, family):
    # transformers gives some families a tokenizer of their own, whatever the files say.
    monkeypatch.setattr(calibrator, "load_tokenizer", lambda *_: tokenizer())
    recipe, source = "mxfp4" if family == "gpt_oss" else "nvfp4", original(family)

    report = calibrate(source, recipe, loaders=["vllm"])

    assert all(t.calibrated for t in report.tensors if t.action == "quantized"), report.warnings
    assert gain(source, tmp_path, recipe, loaders=["vllm"]) < 0.7


@pytest.mark.parametrize("family", ["llama4", "granite", "mixtral"])
def test_layers_that_stay_plain_are_not_touched(original, calibrate, tmp_path, family):
    source, ignore = original(family), ["*experts*", "*put_linear*", "o_proj"]

    calibrate(source, ignore=ignore)

    assert gain(source, tmp_path, "nvfp4", ignore=ignore) < 0.7
    ours, usual = bytes_of(tmp_path / "out"), bytes_of(tmp_path / "usual")
    assert {n.split(".")[4] for n in ours if ours[n] != usual[n]} <= {
        *("q_proj", "k_proj", "v_proj", "shared_expert")
    }


@pytest.mark.parametrize(
    ("family", "leaves"),
    [("llama", {"o_proj", "down_proj"}), ("gpt_neox", {"dense", "dense_4h_to_h"})],
)
def test_the_layers_that_add_to_the_residual_stream_are_found(
    calibrate, tmp_path, monkeypatch, family, leaves
):
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "in")
    fit, found = Fitter._fit, set()

    def watching(fitter, step, *arguments):
        found.update([] if arguments[-1] is None else [step.source.module.rpartition(".")[2]])
        return fit(fitter, step, *arguments)

    monkeypatch.setattr(Fitter, "_fit", watching)
    calibrate(tmp_path / "in", text=None, tokens=256)

    assert found == leaves


def test_a_weight_that_the_model_reads_without_its_layer_is_listed(original, calibrate):
    report = calibrate(original("mamba"))

    (warning,) = [w for w in report.warnings if "without calibration" in w]
    assert "dt_proj" in warning and "out_proj" not in warning


def test_weights_that_the_model_rescales_in_place_are_listed(plain, calibrate):
    report = calibrate(plain("rwkv"), text=None, tokens=128)

    (warning,) = [w for w in report.warnings if "without calibration" in w]
    assert warning.startswith("4 weights")
    assert "attention.output" in warning and "feed_forward.value" in warning


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_an_expert_that_gets_no_tokens_has_the_data_free_codes(
    original, calibrate, tmp_path, family
):
    folder = original(family)
    tensors = tensors_of(folder)
    if family == "gpt_oss":
        tensors["model.layers.0.mlp.router.bias"][2] = -100
    else:
        tensors["model.embed_tokens.weight"][:, 0] = 10
        tensors["model.layers.0.mlp.gate.weight"][2, 0] = -100
    source = rewrite(folder, tmp_path / "source", tensors)
    tokenizer().save_pretrained(source)
    checkpoint.quantize(source, tmp_path / "usual", "mxfp4")

    report = calibrate(source, "mxfp4")

    ours, usual = checkpoint.open(tmp_path / "out"), checkpoint.open(tmp_path / "usual")
    names = [f"model.layers.0.mlp.experts.{n}.down_proj.weight" for n in range(3)]
    for expert in range(3):
        name, index = names[expert], ...
        if family == "gpt_oss":
            name, index = "model.layers.0.mlp.experts.down_proj", expert
        assert (ours[name].dequantize() == usual[name].dequantize())[index].all() == (expert == 2)
    (warning,) = [w for w in report.warnings if "fewer than 128 tokens" in w]
    assert ("down_proj[2]" if family == "gpt_oss" else names[2]) in warning


def test_no_layers_matrices_outlive_their_turn(deep, calibrate, monkeypatch):
    """The collector is off, because it would come too late for a large model."""
    live, counts = weakref.WeakValueDictionary(), []

    def watched(function):
        def call(*arguments):
            result = function(*arguments)
            live[len(counts)] = result
            counts.append(len(live))
            return result

        return call

    for name in ("_values", "hessian_of"):
        monkeypatch.setattr(fitting, name, watched(getattr(fitting, name)))
    gc.disable()
    try:
        calibrate(deep)
    finally:
        gc.enable()

    assert len(counts) == 3 * (7 + 4) and max(counts) <= 3


def test_the_model_writes_its_own_text_and_two_runs_give_the_same_bytes(plain, calibrate, tmp_path):
    for name in ("out", "again"):
        torch.seed()
        report = calibrate(plain("llama"), name=name, text=None, tokens=512)

    assert sum(tensor.calibrated for tensor in report.tensors) == 7
    assert bytes_of(tmp_path / "out") == bytes_of(tmp_path / "again")


def test_an_interrupted_run_goes_on_and_gives_the_same_bytes(
    deep, calibrate, tmp_path, monkeypatch
):
    options = {"dynamic_activations": True, "kv_cache": "fp8"}
    calibrate(deep, name="whole", **options)
    put, names = Store.put_weight, []

    def interrupting(store, name, q):
        names.append(name)
        if len(names) == 9:
            raise KeyboardInterrupt
        put(store, name, q)

    monkeypatch.setattr(Store, "put_weight", interrupting)
    with pytest.raises(KeyboardInterrupt):
        calibrate(deep, **options)
    calibrate(deep, **options)

    assert len(names) == 21 + 1
    assert bytes_of(tmp_path / "out") == bytes_of(tmp_path / "whole")


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
@torch.no_grad()
def test_the_scales_stand_for_the_true_maxima(original, calibrate, prose, tmp_path, dialect):
    source = original()
    calibrate(source, dialect=dialect, dynamic_activations=True, kv_cache="fp8")

    model, seen = transformers.LlamaForCausalLM.from_pretrained(source), []
    attention = model.model.layers[0].self_attn
    attention.q_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0].abs().max()))
    cache = model(text.read(prose, tokenizer(), 1024))[1].layers[0]
    tensors, prefix = tensors_of(tmp_path / "out"), "model.layers.0.self_attn"
    if dialect == "modelopt":
        largest = tensors[f"{prefix}.k_proj.input_scale"] * 2688
        scales = [tensors[f"{prefix}.{kind}_proj.{kind}_scale"] for kind in "kv"]
    else:
        largest = 2688 / tensors[f"{prefix}.k_proj.input_global_scale"]
        scales = [tensors[f"{prefix}.{kind}_scale"] for kind in "kv"]
    assert float(largest) == pytest.approx(float(seen[0]))
    for scale, states in zip(scales, (cache.keys, cache.values), strict=True):
        assert float(scale) * 448 == pytest.approx(float(states.abs().max()), rel=0.1)


def test_weights_make_up_for_the_rounding_of_their_inputs(deep, calibrate, tmp_path):
    calibrate(deep, "mxfp4", dynamic_activations=True)
    checkpoint.quantize(deep, tmp_path / "usual", "mxfp4", dynamic_activations=True)

    ours, usual = (divergence(load(tmp_path / name), deep) for name in ("out", "usual"))

    assert ours < 0.7 * usual


def test_a_budget_goes_to_the_layer_that_costs_the_output_most(deep, calibrate, tmp_path):
    name = "model.layers.2.mlp.down_proj.weight"
    checkpoint.quantize(deep, tmp_path / "fp4", "mxfp4", ignore=[name])
    checkpoint.dequantize(tmp_path / "fp4", tmp_path / "exact", "float32")

    report = calibrate(tmp_path / "exact", "mxfp4", bits=4.55)

    wide = [tensor.name for tensor in report.tensors if tensor.format_after == "fp8-channel"]
    assert wide == [name] and report.bits <= 4.55


def test_a_budget_is_spent_on_the_attention_of_gpt_oss(original, calibrate):
    options = {"dialect": "compressed-tensors", "tokens": 128, "bits": 8}

    report = calibrate(original("gpt_oss"), "mxfp4", **options)

    assert 5 < report.bits <= 8


def test_a_quantized_source_is_calibrated_against_its_own_values(deep, calibrate, tmp_path):
    checkpoint.quantize(deep, tmp_path / "fp8", "fp8-block", dialect="fp8")

    calibrate(tmp_path / "fp8")

    assert gain(deep, tmp_path, "nvfp4") < 0.6


def test_eval_refuses_the_text_of_the_calibration(deep, calibrate, prose, tmp_path, capsys):
    calibrate(deep)

    assert run(["eval", str(tmp_path / "out"), "--against", str(deep), "--text", str(prose)]) == 1
    assert "was calibrated on" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "content", "message"),
    [
        ("bert", "w3 w4", "no causal language model"),
        ("t5", "w3 w4", "no causal language model"),
        ("llama", " \n", "is empty"),
        ("llama", "w3 w4", "gives only 3 tokens, and no weight is calibrated on fewer than 128"),
        ("llama", None, "cannot read"),
    ],
)
def test_what_cannot_be_calibrated_is_refused_before_anything_is_written(
    original, calibrate, tmp_path, family, content, message
):
    if content is not None:
        (tmp_path / "text").write_text(content)

    with pytest.raises(ferrule.Error, match=message):
        calibrate(original(family), text=tmp_path / "text")

    assert not [*tmp_path.glob("*out*")]


def test_too_few_tokens_are_refused_and_a_short_text_gets_a_warning(original, calibrate):
    source = original()
    with pytest.raises(ferrule.CheckpointError, match="--tokens is 127"):
        calibrate(source, text=None, tokens=127)

    short, enough = calibrate(source, tokens=2048), calibrate(source, name="other", dry_run=True)

    assert sum("gives only 1,024 tokens of 2,048" in w for w in short.warnings) == 1
    assert not any("gives only" in w for w in enough.warnings)


def test_a_weight_whose_inputs_are_zero_is_listed_as_such(plain, calibrate, tmp_path):
    tensors = tensors_of(plain("llama"))
    tensors["model.layers.0.mlp.up_proj.weight"].zero_()

    report = calibrate(rewrite(plain("llama"), tmp_path / "in", tensors), text=None, tokens=128)

    assert any("(its inputs are all zero): model.layers.0.mlp.down" in w for w in report.warnings)


def test_a_weight_with_nan_is_named(plain, calibrate, tmp_path):
    tensors, name = tensors_of(plain("llama")), "model.layers.0.mlp.up_proj.weight"
    tensors[name][3, 5] = torch.nan
    tokenizer().save_pretrained(rewrite(plain("llama"), tmp_path / "source", tensors))

    with pytest.raises(ferrule.CheckpointError, match=f"{name}.* NaN"):
        calibrate(tmp_path / "source")


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (torch.OutOfMemoryError("CUDA"), "RESOURCE_EXHAUSTED", "out of memory; fewer --tokens"),
        (RuntimeError("can't allocate memory"), "RESOURCE_EXHAUSTED", "out of memory"),
        (ValueError("two\nlines"), "ABORTED", "failed during calibration: two lines"),
    ],
)
def test_an_error_of_pytorch_is_one_message_and_keeps_the_finished_weights(
    original, calibrate, tmp_path, monkeypatch, error, code, message
):
    fit = Fitter._fit

    def failing(fitter, step, *arguments):
        if "k_proj" in step.source.name:
            raise error
        return fit(fitter, step, *arguments)

    monkeypatch.setattr(Fitter, "_fit", failing)
    with pytest.raises(ferrule.CheckpointError, match=message) as caught:
        calibrate(original(), tokens=128)

    assert caught.value.code.name == code
    assert len([*tmp_path.glob("*/store/*.weight")]) == 1


def test_a_missing_extra_is_named(plain, tmp_path):
    printed = run_python(f"""
import sys
sys.modules["transformers"] = None
from ferrule.cli.app import run
folders = {str(plain("llama"))!r}, {str(tmp_path)!r}
run(["quantize", *folders, "--recipe=nvfp4", "--calibrate", "--json"])
""")

    assert "ferrule[models]" in json.loads(printed)["error"]["message"]


def test_from_pretrained_calibrates_as_the_converter_does(original, calibrate, prose, tmp_path):
    source = original()
    calibrate(source, bits=6)

    model = ferrule.from_pretrained(
        source, recipe="nvfp4", calibrate=True, text=prose, tokens=1024, bits=6
    )

    with torch.no_grad():
        assert torch.equal(model(OTHER).logits, load(tmp_path / "out")(OTHER).logits)

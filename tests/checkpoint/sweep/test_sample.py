"""A sample of the sweep: one family for each thing that transformers does to weights."""

import pytest
from packaging.version import Version

from ferrule import CheckpointError, checkpoint
from tests.support import need

torch = need("torch")
transformers = need("transformers")
need("compressed_tensors")
if Version(transformers.__version__) < Version("5.27"):
    pytest.skip("older versions load these families otherwise", allow_module_level=True)

from tests.checkpoint.sweep import tiny, verdicts  # noqa: E402

MIXED = {"recipe_for": {"*_attn.*": "fp8-channel"}}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root, classes = tmp_path_factory.mktemp("originals"), {}

    def original(name, dtype="bfloat16"):
        folder = root / f"{name}-{dtype}"
        if folder not in classes:
            model = tiny.build(name, getattr(torch, dtype))
            # Qwen3.5 is published with stacks, and saved by default with single experts.
            model.save_pretrained(folder, save_original_format=name != "qwen3_5_moe_text")
            classes[folder] = type(model)
        return classes[folder], folder

    return original


def expert_formats(folder):
    weights = checkpoint.check(folder).tensors
    return {t.format for t in weights if ".experts." in t.name and "bias" not in t.name}


@pytest.mark.parametrize(
    ("name", "recipe", "options", "experts"),
    [
        ("llama4_text", "nvfp4", {}, "nvfp4"),
        ("llama4_text", "fp8-channel", {}, "fp8-channel"),
        ("llama4_text", "mxfp4", {"ignore": ["*.experts.*"]}, "bfloat16"),
        ("llama4_text", "nvfp4", {"recipe_for": {"*.experts.*": "mxfp4"}}, "mxfp4"),
        ("qwen3_5_moe_text", "mxfp4", {}, "mxfp4"),
        ("qwen3_5_moe_text", "fp8-block", {"dialect": "fp8"}, "fp8-block"),
        ("gpt_oss", "mxfp4", {}, "mxfp4"),
        ("gpt_oss", "mxfp4", {"ignore": ["lm_head"]}, "mxfp4"),
        ("gemma4_text", "nvfp4", {}, "bfloat16"),
        ("kimi_linear", "nvfp4", {}, "fp8-channel"),
        ("olmo_hybrid", "nvfp4", {}, None),
        ("mistral_large4_text", "mxfp4", {}, "mxfp4"),
        ("nomic_bert", "mxfp8", {}, None),
        ("qwen4_text", "nvfp4", {}, None),
        ("gemma2", "nvfp4", MIXED, None),
    ],
)
def test_it_loads_rightly(tmp_path, originals, name, recipe, options, experts):
    verdict = verdicts.judge(*originals(name), tmp_path, recipe, **options)

    assert verdict == ("right", "weights and output")
    assert expert_formats(tmp_path / "quantized") == ({experts} if experts else set())


@pytest.mark.parametrize("name", ["gemma4_text", "granitemoe", "qwen3_vl_moe"])
def test_experts_that_only_vllm_reads_dequantize_to_a_model_that_loads(tmp_path, originals, name):
    cls, original = originals(name)
    report = checkpoint.quantize(original, tmp_path / "q", "fp8-channel", loaders=["vllm"])
    checkpoint.dequantize(tmp_path / "q", tmp_path / "plain")

    (before, _), (after, absent) = (verdicts.load(cls, p) for p in (original, tmp_path / "plain"))

    assert (report.loads_in, absent) == (("vllm",), set())
    stacks = [name for name, p in before.named_parameters() if p.ndim == 3 and "experts" in name]
    errors = [verdicts.distance(after.get_parameter(n), before.get_parameter(n)) for n in stacks]
    assert 0 < min(errors) <= max(errors) < 0.04
    assert set(stacks) <= verdicts.load(cls, tmp_path / "q")[1]


@pytest.mark.parametrize(
    ("name", "dtype", "options", "outcome", "text"),
    [
        ("dinov2", "bfloat16", {}, "warned", "any quantized dinov2"),
        ("gemma2", "float32", MIXED, "warned", "inside a float32 model"),
        ("t5", "bfloat16", {"recipe_for": {"*.o": "fp8"}}, "warned", "FP4 layers lack"),
        ("llava", "bfloat16", MIXED, "refused", "renames llava's layers"),
    ],
)
def test_what_does_not_load_is_named(tmp_path, originals, name, dtype, options, outcome, text):
    verdict = verdicts.judge(*originals(name, dtype), tmp_path, "nvfp4", **options)

    assert verdict.outcome == outcome
    assert text in verdict.detail


def test_the_sweep_sees_a_model_that_is_silently_wrong(tmp_path, originals):
    cls, original = originals("nomic_bert")

    verdict = verdicts.judge(cls, original, tmp_path, "mxfp8", servers_only=True)

    assert verdict.outcome == "wrong"


def test_experts_in_fp4_and_in_fp8_are_refused(tmp_path, originals):
    _, original = originals("qwen3_5_moe_text")

    with pytest.raises(CheckpointError, match="give all experts one recipe"):
        checkpoint.quantize(original, tmp_path / "q", "mxfp4", recipe_for={"*.0.mlp.*": "fp8"})


def test_activations_that_transformers_ignores_are_a_warning(tmp_path, originals):
    _, original = originals("gemma2")

    report = checkpoint.quantize(original, tmp_path / "q", "fp8", dynamic_activations=True)

    assert any("ignores --dynamic-activations for gemma2" in text for text in report.warnings)


def test_square_stacks_as_published_dequantize_to_what_transformers_reads(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.OPTIONS, "qwen3_vl_moe_text", {"moe_intermediate_size": 64})
    model, source = tiny.build("qwen3_vl_moe"), tmp_path / "source"
    model.save_pretrained(source)
    stacks = {n: p for n, p in model.named_parameters() if ".experts." in n}
    turned = {name: stack.mT.contiguous().detach() for name, stack in stacks.items()}
    files, path = need("safetensors.torch"), source / "model.safetensors"
    files.save_file(files.load(path.read_bytes()) | turned, path)

    checkpoint.quantize(source, tmp_path / "q", "fp8-channel", loaders=["vllm"])
    checkpoint.dequantize(tmp_path / "q", tmp_path / "plain")

    after, _ = verdicts.load(type(model), tmp_path / "plain")
    assert any(stack.shape[1] == stack.shape[2] for stack in stacks.values())
    assert max(verdicts.distance(after.get_parameter(n), p) for n, p in stacks.items()) < 0.04

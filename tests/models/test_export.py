"""What was trained is what transformers loads."""

import copy
import shutil

import pytest

import ferrule
from ferrule import checkpoint
from tests.models.support import (
    FAMILIES,
    TOKENS,
    bytes_of,
    dequantized,
    error,
    load,
    logits,
    torch,
    transformers,
)
from tests.support import need


@pytest.fixture
def fresh(plain):
    def model(family="llama", dtype=torch.float32):
        return getattr(transformers, FAMILIES[family][0]).from_pretrained(
            plain(family), dtype=dtype
        )

    return model


def train(model):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-3)
    losses = []
    for _ in range(3):
        losses.append(model.train()(input_ids=TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    return model.eval()


def with_lora(model, **options):
    peft = need("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))


def in_transformers(folder, like):
    model, info = type(like).from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    return model


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        *(("llama", name) for name in ("nvfp4", "mxfp4", "mxfp8")),
        *(("llama", name) for name in ("fp8", "fp8-channel", "fp8-block")),
        *((family, "nvfp4") for family in ("tied", "qwen3_moe", "mixtral", "llama4", "gemma4")),
        *((family, "nvfp4") for family in ("llava", "falcon", "granite")),
        ("qwen3_moe", "fp8-channel"),
        ("mixtral", "fp8"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_qat_exports_the_codes_that_it_trained_with(fresh, tmp_path, family, recipe):
    model = fresh(family)
    keys = [*model.state_dict()]
    ferrule.nn.convert(model, recipe, "qat")
    trained = logits(train(model))

    report = ferrule.save_pretrained(model, tmp_path / "export")

    assert [*model.state_dict()] == keys
    assert torch.equal(logits(model), trained)
    assert not any(tensor.changed for tensor in report.tensors)
    assert error(logits(dequantized(tmp_path / "export", tmp_path)), trained) < 1e-5
    assert "transformers" in report.loads_in
    # The converter makes the same of the master weights.
    model.save_pretrained(tmp_path / "masters")
    checkpoint.quantize(tmp_path / "masters", tmp_path / "converted", recipe)
    assert bytes_of(tmp_path / "export") == bytes_of(tmp_path / "converted")


@pytest.mark.parametrize(
    ("family", "recipe"), [("llama", "nvfp4"), ("llama", "fp8-channel"), ("qwen3_moe", "mxfp4")]
)
def test_transformers_runs_the_export_within_its_rounding(fresh, tmp_path, family, recipe):
    model = fresh(family, torch.bfloat16)
    unrounded = logits(model)
    ferrule.nn.convert(model, recipe, "qat")

    ferrule.save_pretrained(model, tmp_path)

    found = error(logits(in_transformers(tmp_path, model)), logits(model))
    assert found < min(0.02, error(unrounded, logits(model)) / 3)


def test_for_vllm_experts_get_nvfp4_and_share_each_ones_scale(fresh, tmp_path):
    model = fresh("mixtral")
    report = ferrule.nn.convert(model, "nvfp4", "qat", loaders=["vllm"])
    assert report.converted["model.layers.0.mlp.experts"] == "nvfp4"

    saved = ferrule.save_pretrained(train(model), tmp_path / "export", loaders=["vllm"])

    assert "vllm" in saved.loads_in
    assert error(logits(load(tmp_path / "export")), logits(model)) < 1e-5


def test_ignoring_one_of_fused_layers_leaves_them_all(fresh):
    report = ferrule.nn.convert(fresh(), "nvfp4", "qat", ignore="k_proj")

    assert "vLLM fuses it" in report.skipped["model.layers.0.self_attn.q_proj"]
    assert "output layer" in report.skipped["lm_head"]


def test_a_plain_export_has_no_warning(fresh, tmp_path):
    model = fresh()
    ferrule.nn.convert(model, "nvfp4", "qat", loaders="vllm")

    assert ferrule.save_pretrained(train(model), tmp_path).warnings == ()


def test_casting_after_training_is_warned_of(fresh, tmp_path):
    model = fresh()
    ferrule.nn.convert(model, "nvfp4", "qat")

    with pytest.warns(UserWarning, match="were cast after their last call"):
        ferrule.save_pretrained(train(model).bfloat16(), tmp_path)


def test_a_run_that_diverged_shows_it_and_is_not_exported(fresh, tmp_path):
    model = fresh()
    ferrule.nn.convert(model, "nvfp4", "qat")
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] = torch.nan

    assert logits(model).isnan().all()
    with pytest.raises(ferrule.Error, match=r"mlp\.up_proj\.weight holds NaN"):
        ferrule.save_pretrained(model, tmp_path)
    with pytest.raises(ferrule.Error, match=r"mlp\.up_proj\.weight holds NaN"):
        ferrule.nn.convert(model, "nvfp4", "packed")


def test_wrapped_layers_still_share_their_scale(fresh, tmp_path):
    wrapper = need("torch.distributed.algorithms._checkpoint.checkpoint_wrapper")
    model = fresh()
    ferrule.nn.convert(model, "nvfp4", "qat")
    unwrapped = logits(model)
    wrapper.apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, torch.nn.Linear))

    ferrule.save_pretrained(model, tmp_path)

    assert torch.equal(logits(model), unwrapped)
    assert error(logits(load(tmp_path)), unwrapped) < 1e-5


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
        ("llama", {"target_modules": ["k_proj"], "modules_to_save": ["q_proj", "up_proj"]}),
    ],
)
def test_lora_on_experts_and_copied_layers_are_exported_exactly(fresh, tmp_path, family, options):
    model = fresh(family)
    ferrule.nn.convert(model, "mxfp4" if family == "gpt_oss" else "nvfp4", "qat")
    model = train(with_lora(model, **options))

    report = ferrule.save_pretrained(model, tmp_path / "export")

    assert error(logits(dequantized(tmp_path / "export", tmp_path)), logits(model)) < 1e-5
    assert not [note for note in report.warnings if "never called" in note or "merged" in note]


def test_dora_under_qat_is_merged_and_keeps_the_shared_scale(fresh, tmp_path):
    model = fresh()
    ferrule.nn.convert(model, "nvfp4", "qat")
    before, model = logits(model), with_lora(model, target_modules=["q_proj"], use_dora=True)

    with pytest.warns(UserWarning, match="q_proj were merged and the sums rounded"):
        report = ferrule.save_pretrained(model, tmp_path)

    assert error(logits(load(tmp_path)), logits(model)) < 0.7 * error(before, logits(model))
    assert "vllm" in report.loads_in


def test_lora_on_experts_trains_in_low_precision(fresh):
    model = fresh("qwen3_moe")
    ferrule.nn.convert(model, "fp8-delayed-training")
    train(with_lora(model, target_modules="all-linear"))


@pytest.mark.parametrize("mode", ["qat", "train"])
def test_a_layer_that_the_model_never_calls_is_named(fresh, tmp_path, mode):
    model = fresh("mamba")
    ferrule.nn.convert(model, "nvfp4", mode)
    logits(model)

    with pytest.warns(UserWarning, match="never called .*dt_proj"):
        ferrule.save_pretrained(model, tmp_path)


def test_a_model_packed_in_place_is_saved_with_the_files_of_its_source(plain, tmp_path):
    source = shutil.copytree(plain("qwen3_moe"), tmp_path / "source")
    (source / "tokenizer.json").write_text("{}")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    ferrule.nn.convert(model, "mxfp4", "packed")

    ferrule.save_pretrained(model, tmp_path / "export")

    assert (tmp_path / "export/tokenizer.json").exists()
    assert error(logits(load(source, recipe="mxfp4")), logits(model)) < 1e-5
    assert error(logits(load(tmp_path / "export")), logits(model)) < 1e-5
    with pytest.raises(ferrule.Error, match=r"call ferrule\.save_pretrained"):
        model.save_pretrained(tmp_path / "plain")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "llama4", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("preset", ["fp8-delayed-training", "mxfp8-training"])
def test_whole_models_train_in_low_precision(fresh, family, preset):
    model, exact = fresh(family), fresh(family)
    report = ferrule.nn.convert(model, preset)
    for each in (model, exact, model):  # Delayed scaling learns from the first.
        each.zero_grad()
        torch.manual_seed(0)
        each.train()(input_ids=TOKENS, labels=TOKENS).loss.backward()

    assert "lm_head" in report.skipped
    assert any("experts" in name for name in report.converted) == (family not in ("llama", "gpt2"))
    for name in report.converted:
        pairs = zip(*(m.get_submodule(name).parameters() for m in (model, exact)), strict=True)
        assert all(0 < error(a.grad, b.grad) < 0.5 for a, b in pairs if a.ndim > 1), name


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("preset", ["mxfp8-training", "nvfp4-training", "fp8-block-training"])
def test_a_model_that_trained_in_low_precision_exports_its_forward_weights(
    fresh, tmp_path, family, preset
):
    model, expected = fresh(family), fresh(family)
    report = ferrule.nn.convert(model, preset)
    for name in report.converted:
        for key, weight in expected.get_submodule(name).named_parameters():
            for matrix in [] if key == "bias" else weight.data.view(-1, *weight.shape[-2:]):
                matrix.copy_(ferrule.fake_quantize(matrix, ferrule.recipes.resolve(preset).weight))

    ferrule.save_pretrained(model, tmp_path / "export")

    assert error(logits(dequantized(tmp_path / "export", tmp_path)), logits(expected)) < 1e-5


@pytest.mark.parametrize("lora_first", [False, True])
def test_lora_under_qat_is_exported_exactly(fresh, tmp_path, lora_first):
    model, options = fresh(), {"target_modules": ["q_proj", "v_proj", "down_proj"]}
    model = with_lora(model, **options) if lora_first else model
    ferrule.nn.convert(model, "nvfp4", "qat")
    model = train(model if lora_first else with_lora(model, **options))
    trained = logits(model)

    report = ferrule.save_pretrained(model, tmp_path / "export")

    assert error(logits(load(tmp_path / "export")), trained) < 1e-5
    assert "vllm" in report.loads_in
    assert torch.equal(logits(model), trained)
    assert error(logits(copy.deepcopy(model).unload()), trained) > 0.05


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8-channel"])
def test_adapters_on_packed_weights_are_merged_and_rounded(quantized, tmp_path, recipe, use_dora):
    options = {"target_modules": ["q_proj", "o_proj", "lm_head"], "use_dora": use_dora}
    model = with_lora(load(quantized("llama", recipe)), **options)
    adapted, before = logits(model), load(quantized("llama", recipe))

    with pytest.warns(UserWarning, match="o_proj.* were merged and the sums rounded"):
        report = ferrule.save_pretrained(model, tmp_path)

    after = load(tmp_path)
    assert error(logits(after), adapted) < error(logits(before), adapted) / 3
    assert "vllm" in report.loads_in
    assert torch.equal(logits(model), adapted)
    untouched = (each.model.layers[0].self_attn.k_proj.weight for each in (after, before))
    assert error(*untouched) < 1e-6


def test_an_adapter_on_a_tied_weight_is_refused(quantized, tmp_path):
    with pytest.warns(UserWarning, match="tie"):
        model = with_lora(load(quantized("tied")), target_modules=["lm_head"])
    with pytest.raises(ferrule.Error, match="lm_head has an adapter and is tied"):
        ferrule.save_pretrained(model, tmp_path)

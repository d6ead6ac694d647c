"""What `from_pretrained` takes, and what it does with weights that cannot stay packed."""

import shutil
import sys
import textwrap

import pytest

import ferrule
from ferrule import CheckpointError, checkpoint
from tests.models.support import (
    TOKENS,
    bytes_of,
    config_of,
    dequantized,
    error,
    load,
    logits,
    packed_values,
    rewrite,
    tensors_of,
    torch,
    transformers,
)

MLX = {"quantization": {"mode": "mxfp4", "bits": 4, "group_size": 32}}


def as_mlx(tensors, wanted):
    """The tensors in MLX's form, and the values that this form holds."""
    stored, values = dict(tensors), dict(tensors)
    for name in filter(wanted, tensors):
        q = ferrule.quantize(tensors[name], "mxfp4")
        stored[name] = q.data.view(torch.uint8).view(torch.uint32)
        stored[name.removesuffix("weight") + "scales"] = q.scale.view(torch.uint8)
        values[name] = q.dequantize()
    return stored, values


@pytest.mark.parametrize("family", ["llama", "tied", "gemma3"])
def test_embeddings_and_heads_stay_packed(plain, tmp_path, family):
    tensors = tensors_of(plain(family))
    matrices = {name for name, t in tensors.items() if t.ndim == 2 and "vision" not in name}
    stored, values = as_mlx(tensors, lambda name: name in matrices and name.endswith(".weight"))
    folder = rewrite(plain(family), tmp_path / "mlx", stored, **MLX)
    reference = load(rewrite(plain(family), tmp_path / "values", values))

    model = load(folder)
    model.tie_weights()
    report = ferrule.save_pretrained(model, tmp_path / "saved")

    assert "transformers" in report.loads_in and "quantization" not in config_of(tmp_path / "saved")
    head, embedding = model.lm_head, model.get_input_embeddings()
    assert (head.weight_codes.data_ptr() == embedding.weight_codes.data_ptr()) == (
        family != "llama"
    )
    assert error(logits(model), logits(reference)) < 1e-4
    assert error(logits(load(tmp_path / "saved")), logits(reference)) < 1e-4


def test_mlx_stacks_of_experts_stay_packed(plain, tmp_path):
    tensors, block = tensors_of(plain("qwen3_moe")), "model.layers.0.mlp."
    stored, values = as_mlx(tensors, lambda name: ".experts." in name)
    for leaf in (f"{p}_proj.{s}" for p in ("gate", "up", "down") for s in ("weight", "scales")):
        experts = [stored.pop(f"{block}experts.{n}.{leaf}") for n in range(3)]
        stack = torch.stack([expert.view(torch.uint8) for expert in experts])
        stored[f"{block}switch_mlp.{leaf}"] = stack.view(experts[0].dtype)
    reference = load(rewrite(plain("qwen3_moe"), tmp_path / "values", values))

    model = load(rewrite(plain("qwen3_moe"), tmp_path / "mlx", stored, **MLX))
    ferrule.save_pretrained(model, tmp_path / "saved")

    assert packed_values(model) == 3 * 3 * 128 * 128
    assert error(logits(model), logits(reference)) < 1e-4
    assert error(logits(load(tmp_path / "saved")), logits(reference)) < 1e-4


def test_modelopts_transposed_stacks_stay_packed(plain, tmp_path):
    stored = tensors_of(plain("llama4"))
    values = dict(stored)
    for name in [name for name, tensor in stored.items() if tensor.ndim == 3]:
        experts = [ferrule.quantize(matrix.T.contiguous(), "nvfp4") for matrix in stored[name]]
        stored[name] = torch.stack([q.data.view(torch.uint8).T for q in experts])
        scales = torch.stack([q.scale.view(torch.uint8).T for q in experts])
        stored[f"{name}_weight_scale"] = scales.view(torch.float8_e4m3fn)
        stored[f"{name}_weight_scale_2"] = torch.cat([q.amax / (6 * 448) for q in experts])
        values[name] = torch.stack([q.dequantize().T for q in experts])
    declared = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
    declared["ignore"] = ["*self_attn*", "*shared_expert*", "*router", "lm_head"]
    folder = rewrite(plain("llama4"), tmp_path / "in", stored, quantization_config=declared)
    reference = load(rewrite(plain("llama4"), tmp_path / "values", values))

    model = load(folder)
    ferrule.save_pretrained(model, tmp_path / "saved")

    assert packed_values(model) == 3 * 3 * 128 * 256
    assert error(logits(model), logits(reference)) < 1e-4
    assert error(logits(load(tmp_path / "saved")), logits(reference)) < 1e-4


def test_a_conv1d_is_expanded_with_a_warning_that_names_it(plain, tmp_path):
    stored, values = as_mlx(tensors_of(plain("gpt2")), lambda name: name.endswith("c_proj.weight"))
    reference = load(rewrite(plain("gpt2"), tmp_path / "values", values))

    with pytest.warns(UserWarning, match=r"no packed form of Conv1D: .*attn\.c_proj\.weight"):
        model = ferrule.from_pretrained(rewrite(plain("gpt2"), tmp_path / "in", stored, **MLX))

    assert torch.equal(logits(model), logits(reference))


def test_weights_that_the_model_writes_to_are_expanded(quantized, tmp_path):
    with pytest.warns(UserWarning, match=r"rescales them in place: .*attention\.output\.weight"):
        model = ferrule.from_pretrained(quantized("rwkv"))

    assert error(logits(model), logits(dequantized(quantized("rwkv"), tmp_path))) < 1e-4


def test_experts_with_a_float_scale_for_each_group_stay_packed(plain, tmp_path):
    stored = tensors_of(plain("qwen3_moe"))
    values = dict(stored)
    for name in [name for name in stored if ".experts." in name]:
        q = ferrule.quantize(stored[name], ferrule.recipes.Blockwise("e4m3", (1, 64), pow2=False))
        stored[name], values[name] = q.data, q.dequantize()
        stored[f"{name}_scale"] = torch.from_numpy(q.block_scales())
    weights = {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 64}
    groups = {"group_0": {"targets": ["re:.*experts.*"], "weights": weights}}
    declared = {"quant_method": "compressed-tensors", "config_groups": groups}
    folder = rewrite(plain("qwen3_moe"), tmp_path / "in", stored, quantization_config=declared)
    reference = load(rewrite(plain("qwen3_moe"), tmp_path / "values", values))

    model = load(folder)
    ferrule.save_pretrained(model, tmp_path / "saved")

    assert packed_values(model) == 3 * 3 * 128 * 128
    assert error(logits(model), logits(reference)) < 1e-4
    assert bytes_of(tmp_path / "saved") == bytes_of(folder)


@pytest.mark.parametrize(
    ("pattern", "warning", "left"),
    [(r"experts.1.up_proj", "rearranges", 1), (r"down_proj", None, 2)],
)
def test_experts_that_are_partly_quantized_have_the_right_values(
    plain, tmp_path, recwarn, pattern, warning, left
):
    tensors = tensors_of(plain("qwen3_moe"))
    stored, values = as_mlx(tensors, lambda name: ".experts." in name and pattern not in name)
    skipped = {name.removesuffix(".weight"): False for name in tensors if pattern in name}
    declared = {"quantization": MLX["quantization"] | skipped}
    reference = load(rewrite(plain("qwen3_moe"), tmp_path / "values", values))

    model = ferrule.from_pretrained(
        rewrite(plain("qwen3_moe"), tmp_path / "in", stored, **declared)
    )

    assert any("rearranges" in str(w.message) for w in recwarn) == bool(warning)
    assert packed_values(model) == left * 3 * 128 * 128
    assert error(logits(model), logits(reference)) < 1e-4


def test_a_recipe_gives_the_converters_bits_and_takes_its_options(plain, quantized, tmp_path):
    model = load(plain("llama"), recipe="mxfp4", rule="floor", ignore=["down_proj"])
    ferrule.save_pretrained(model, tmp_path / "saved")

    expected = quantized("llama", "mxfp4", rule="floor", ignore="down_proj")
    assert bytes_of(tmp_path / "saved") == bytes_of(expected)
    assert model.name_or_path == str(plain("llama"))


def test_an_auto_class_picks_another_model_and_may_add_a_head(quantized, tmp_path):
    folder, reference = quantized(), dequantized(quantized(), tmp_path)

    base = load(folder, transformers.AutoModel)
    classifier = load(folder, transformers.AutoModelForSequenceClassification, num_labels=5)
    ferrule.save_pretrained(base, tmp_path / "base")

    expected = reference.model(TOKENS).last_hidden_state.detach()
    for model in (base, classifier.model, load(tmp_path / "base")):
        assert packed_values(model) == packed_values(load(folder))
        assert error(model(TOKENS).last_hidden_state.detach(), expected) < 1e-4
    assert logits(classifier).shape == (2, 5)


@pytest.mark.parametrize("lost", ["mlp.up_proj", "lm_head"])
def test_a_missing_weight_is_an_error_and_not_a_random_one(quantized, tmp_path, lost):
    tensors = {name: t for name, t in tensors_of(quantized()).items() if lost not in name}

    with pytest.raises(CheckpointError, match=f"lacks .*{lost}.weight, which LlamaForCausalLM"):
        ferrule.from_pretrained(rewrite(quantized(), tmp_path / "in", tensors))


def test_a_weight_of_the_wrong_shape_is_an_error(quantized, tmp_path):
    folder = rewrite(quantized(), tmp_path / "in", tensors_of(quantized()), intermediate_size=128)

    with pytest.raises(RuntimeError, match="mismatch"):
        ferrule.from_pretrained(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": "x"}, "takes no token; set HF_TOKEN"),
        ({"ignore": ["down_proj"]}, "ignore needs a recipe"),
        ({"dtype": "float64"}, "float32, bfloat16 or float16"),
        ({"recipe": "int4"}, "unknown recipe"),
    ],
)
def test_bad_options_are_named(plain, options, message):
    with pytest.raises(ferrule.Error, match=message):
        ferrule.from_pretrained(plain("llama"), **options)


def test_a_repositorys_code_runs_only_when_trusted(quantized, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr("sys.path", [*sys.path])
    auto_map = {"AutoConfig": "modeling_own.Config", "AutoModelForCausalLM": "modeling_own.Own"}
    settings = {"model_type": "own", "architectures": ["Own"], "auto_map": auto_map}
    folder = rewrite(quantized(), tmp_path / "in", tensors_of(quantized()), **settings)
    code = f"""
        from transformers import LlamaConfig, LlamaForCausalLM
        open({str(tmp_path / "ran")!r}, "w").close()
        class Config(LlamaConfig):
            model_type = "own"
        class Own(LlamaForCausalLM):
            config_class = Config
    """
    (folder / "modeling_own.py").write_text(textwrap.dedent(code))

    with pytest.raises(ValueError, match="trust_remote_code"):
        ferrule.from_pretrained(folder, trust_remote_code=False)
    assert not (tmp_path / "ran").exists()
    model = load(folder, trust_remote_code=True)

    assert type(model).__name__ == "Own"
    assert torch.equal(logits(model), logits(load(quantized())))


def test_offloaded_layers_have_the_same_logits(quantized, tmp_path):
    places = {"model.layers": "disk", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}

    model = load(quantized(), device_map=places, offload_folder=tmp_path)

    assert model.model.layers[0].mlp.up_proj.weight_codes.is_meta
    with pytest.raises(ferrule.Error, match="partly offloaded"):
        model.dequantize()
    assert torch.equal(logits(model), logits(load(quantized(), device_map="auto")))


def test_saving_takes_a_dialect_and_loaders_and_outlives_the_source(quantized, tmp_path):
    folder = shutil.copytree(quantized(), tmp_path / "in")
    (folder / "LICENSE").write_text("Free")
    model = load(folder)
    model.generation_config.max_new_tokens = 3

    report = ferrule.save_pretrained(model, tmp_path / "nv", dialect="modelopt", loaders=["vllm"])
    checkpoint.convert(folder, tmp_path / "converted", "modelopt")
    with pytest.raises(CheckpointError, match="transformers would not load"):
        ferrule.save_pretrained(
            model, tmp_path / "no", dialect="modelopt", loaders=["transformers"]
        )
    with pytest.raises(CheckpointError, match="already exists"):
        ferrule.save_pretrained(model, folder)
    ferrule.save_pretrained(model, folder, overwrite=True)
    assert bytes_of(folder) == bytes_of(quantized())
    shutil.rmtree(folder)
    orphan = ferrule.save_pretrained(model, tmp_path / "orphan")

    assert "vllm" in report.loads_in and (tmp_path / "nv" / "LICENSE").read_text() == "Free"
    assert bytes_of(tmp_path / "nv") == bytes_of(tmp_path / "converted")
    assert load(tmp_path / "nv").generation_config.max_new_tokens == 3
    assert "LICENSE" in orphan.warnings[0] and "transformers" in orphan.loads_in
    assert config_of(tmp_path / "orphan") == config_of(quantized())


def test_a_revision_is_ignored_for_a_folder_under_the_home(quantized, monkeypatch):
    folder = quantized()
    monkeypatch.setenv("HOME", str(folder.parent))

    model = load(f"~/{folder.name}", revision="main")

    assert torch.equal(logits(model), logits(load(folder)))

"""Only a loaded model's logits prove a writer right."""

import copy
import json
import shutil

import pytest
from packaging.version import Version

from ferrule import CheckpointError, checkpoint
from ferrule.checkpoint.files import hub
from tests.checkpoint.support import RECIPES
from tests.support import missing, need

torch = need("torch")
transformers = need("transformers")
safetensors = need("safetensors.torch")
need("compressed_tensors")

#: docs/versions.md lists the faults of older versions, and the ways round them that are used here.
TRANSFORMERS = Version(transformers.__version__)
CT = "compressed-tensors"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
DECODER = {**SIZES, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
T5 = {"vocab_size": 96, "d_model": 128, "d_ff": 256, "d_kv": 32, "num_heads": 4, "num_layers": 1}
#: Each model's class, its dtype and its config.
MODELS = {
    "llama": ("LlamaForCausalLM", "bfloat16", {**DECODER, "tie_word_embeddings": True}),
    "llama16": ("LlamaForCausalLM", "float16", DECODER),
    "qwen2": ("Qwen2ForCausalLM", "bfloat16", DECODER),
    "qwen3": ("Qwen3ForCausalLM", "float32", DECODER),
    "bert": ("BertForMaskedLM", "float32", SIZES),
    "t5": ("T5ForConditionalGeneration", "float32", {**T5, "decoder_start_token_id": 0}),
    "mixtral": ("MixtralForCausalLM", "bfloat16", {**EXPERTS, "num_local_experts": 2}),
    "qwen_moe": (
        "Qwen2MoeForCausalLM",
        "bfloat16",
        {
            **EXPERTS,
            "num_experts": 2,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 128,
        },
    ),
    "gpt_oss": ("GptOssForCausalLM", "bfloat16", {**EXPERTS, "num_local_experts": 2}),
    "gpt2": ("GPT2LMHeadModel", "float32", {"vocab_size": 96, "n_embd": 96, "n_layer": 1}),
}
TOKENS = torch.arange(3, 27).reshape(1, -1)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")

    def original(name):
        if not (root / name).exists():
            kind, dtype, sizes = MODELS[name]
            cls = getattr(transformers, kind)
            torch.manual_seed(0)
            # Large enough weights that the layers, and not the embedding alone, make the logits.
            model = cls(cls.config_class(**sizes, initializer_range=0.06))
            model.to(getattr(torch, dtype)).save_pretrained(root / name)
        return root / name

    return original


def load_model(name, folder):
    cls = getattr(transformers, MODELS[name][0])
    config = cls.config_class.from_pretrained(folder)
    if name == "gpt_oss" and hasattr(config, "quantization_config"):
        config.quantization_config["dequantize"] = True  # Or it would download GPU kernels.
    if Version("5.17") > TRANSFORMERS:
        config.base_model_tp_plan = config.base_model_ep_plan = None
    model, problems = cls.from_pretrained(folder, config=config, output_loading_info=True)
    assert not any(problems.values()), problems
    return in_own_dtype(model, name)


def in_own_dtype(model, name):
    dtype = getattr(torch, MODELS[name][1])
    if Version("5.23") > TRANSFORMERS and dtype != torch.bfloat16:
        torch.nn.Module.to(model, dtype)
    return model


@torch.no_grad()
def logits(name, folder):
    more = {"decoder_input_ids": TOKENS} if name == "t5" else {}
    return load_model(name, folder)(TOKENS, **more).logits.float()


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def assert_loads_as_written(name, original, folder):
    """Near the original's logits, and nearer still to those of the values that we meant."""
    recipe = checkpoint.open(folder).config["quantization_config"]
    checkpoint.dequantize(folder, folder.with_name("plain"), MODELS[name][1])
    actual = logits(name, folder)
    assert 0 < distance(actual, logits(name, original)) < (0.4 if "fp4" in str(recipe) else 0.1)
    assert distance(actual, logits(name, folder.with_name("plain"))) < 0.015
    assert checkpoint.check(folder, original).findings == ()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", [*MODELS][:-2])
def test_the_defaults_give_a_working_model(request, tmp_path, originals, name, recipe):
    if Version("5.23") > TRANSFORMERS and name == "t5" and "fp4" in recipe:
        reason = "transformers initializes T5's weights by a name that packed layers lack"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AttributeError, strict=True))
    report = checkpoint.quantize(originals(name), tmp_path / "out", recipe)

    assert_loads_as_written(name, originals(name), tmp_path / "out")
    actions = {tensor.name: tensor.action for tensor in report.tensors}
    assert all(action == "quantized" for n, action in actions.items() if ".experts." in n)
    assert all(action == "copied" for n, action in actions.items() if n.endswith("gate.weight"))


@pytest.mark.parametrize(("recipe", "dialect"), [("fp8-block", "fp8"), ("mxfp8", "mxfp8")])
@pytest.mark.parametrize("name", ["llama", "bert", "t5", "mixtral", "qwen_moe"])
def test_the_fp8_dialects_load(tmp_path, originals, name, recipe, dialect):
    checkpoint.quantize(originals(name), tmp_path / "out", recipe, dialect=dialect)

    assert_loads_as_written(name, originals(name), tmp_path / "out")


def test_gpt_oss_loads(tmp_path, originals):
    checkpoint.quantize(originals("gpt_oss"), tmp_path / "out", "mxfp4", dialect="mxfp4")

    assert_loads_as_written("gpt_oss", originals("gpt_oss"), tmp_path / "out")


@pytest.mark.parametrize(
    ("recipe", "dialect", "target"),
    [
        ("nvfp4", "modelopt", CT),
        ("fp8-block", "fp8", CT),
        ("fp8", CT, "fp8"),
        ("mxfp4", CT, "mxfp8"),
    ],
)
def test_conversions_load(tmp_path, originals, recipe, dialect, target):
    checkpoint.quantize(originals("llama"), tmp_path / "first", recipe, dialect=dialect)
    checkpoint.convert(tmp_path / "first", tmp_path / "out", target)
    checkpoint.dequantize(tmp_path / "first", tmp_path / "plain")

    assert distance(logits("llama", tmp_path / "out"), logits("llama", tmp_path / "plain")) < 0.015


@pytest.mark.parametrize("recipe", RECIPES[:-1])
def test_dynamic_activations_take_effect(tmp_path, originals, recipe):
    checkpoint.quantize(originals("llama"), tmp_path / "weights", recipe)
    checkpoint.quantize(originals("llama"), tmp_path / "both", recipe, dynamic_activations=True)

    found = distance(logits("llama", tmp_path / "both"), logits("llama", tmp_path / "weights"))

    assert 0 < found < (0.5 if recipe == "mxfp4" else 0.12)


@pytest.mark.parametrize(
    ("name", "recipe", "pattern"),
    [
        ("llama", "nvfp4", "*.mlp.*"),
        ("mixtral", "mxfp4", "*.experts.*"),
        ("qwen_moe", "fp8", "*attn*"),
    ],
)
def test_a_model_with_ignored_modules_loads(tmp_path, originals, name, recipe, pattern):
    checkpoint.quantize(originals(name), tmp_path / "out", recipe, ignore=[pattern])

    assert_loads_as_written(name, originals(name), tmp_path / "out")


def test_a_checkpoint_of_mixed_formats_loads(tmp_path, originals):
    tensors = {}
    for recipe, part in (("nvfp4", ".mlp."), ("fp8-block", "")):
        checkpoint.quantize(originals("llama"), tmp_path / recipe, recipe)
        written = safetensors.load_file(tmp_path / recipe / "model.safetensors")
        tensors |= {n: t for n, t in written.items() if (".mlp." in n) == bool(part)}
    mixed = shutil.copytree(originals("llama"), tmp_path / "mixed")
    safetensors.save_file(tensors, mixed / "model.safetensors")

    checkpoint.convert(mixed, tmp_path / "out", CT)

    assert_loads_as_written("llama", originals("llama"), tmp_path / "out")


def test_t5_generates_and_bert_loads_without_its_head(tmp_path, originals):
    for name in ("t5", "bert"):
        checkpoint.quantize(originals(name), tmp_path / name, "mxfp8")
    sources = (tmp_path / "bert", originals("bert"))

    generated = load_model("t5", tmp_path / "t5").generate(TOKENS, min_length=4, max_length=4)
    models = [in_own_dtype(transformers.AutoModel.from_pretrained(p), "bert") for p in sources]
    states = [model(TOKENS)[0].detach() for model in models]

    assert generated.shape == (1, 4)
    assert 0 < distance(*states) < 0.1


def test_what_transformers_would_misread_is_refused(tmp_path, originals):
    experts = originals("mixtral")
    checkpoint.quantize(experts, tmp_path / "modelopt", "nvfp4", dialect="modelopt")

    with pytest.raises(CheckpointError, match="Conv1D"):
        checkpoint.quantize(originals("gpt2"), tmp_path / "out", "mxfp8")
    with pytest.raises(CheckpointError, match="leave all experts"):
        checkpoint.quantize(experts, tmp_path / "out", "mxfp4", ignore=["*.experts.0.*"])
    with pytest.raises(CheckpointError, match="ignores the global scale"):
        checkpoint.convert(tmp_path / "modelopt", tmp_path / "out", CT)
    checkpoint.convert(tmp_path / "modelopt", tmp_path / "out", CT, servers_only=True)
    assert {f.severity for f in checkpoint.check(tmp_path / "out").findings} == {"warning"}


@pytest.mark.parametrize(
    "preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16", "MXFP4A16", "NVFP4A16", "NVFP4"]
)
def test_compressed_tensors_own_checkpoints_dequantize_to_its_own_values(tmp_path, preset):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import utils

    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"proj": torch.nn.Linear(384, 192, dtype=torch.bfloat16)})
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]})
    quantization.apply_quantization_config(model, config)
    linear, arguments = model.proj, model.proj.quantization_scheme.weights
    weight, overall = linear.weight.detach(), None
    for name, parameter in linear.named_parameters():
        if name.startswith("input_"):
            parameter.data.fill_(0 if "zero" in name else 2)
    if hasattr(linear, "weight_global_scale"):
        overall = linear.weight_global_scale.data = utils.generate_gparam(
            weight.min(), weight.max()
        )
    height, width = arguments.block_structure or (1, arguments.group_size or 384)
    window = (192, 384) if preset == "FP8" else (height, width)
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], window, ceil_mode=True)[0]
    scale, _ = utils.calculate_qparams(-largest, largest, arguments, global_scale=overall)
    linear.weight_scale.data = scale.reshape(linear.weight_scale.shape).to(weight.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/config.json").write_text(json.dumps({"dtype": "bfloat16"}))
    safetensors.save_file(model.state_dict(), tmp_path / "theirs/model.safetensors")
    compressor.update_config(tmp_path / "theirs")

    checkpoint.dequantize(tmp_path / "theirs", tmp_path / "ours")

    expanded = copy.deepcopy(model)
    compressor.decompress_model(expanded)
    ours = safetensors.load_file(tmp_path / "ours/model.safetensors")
    assert ours.keys() == {"proj.weight", "proj.bias"}
    assert torch.equal(ours["proj.weight"], expanded.proj.weight)
    assert distance(ours["proj.weight"].float(), weight.float()) < 0.2
    assert checkpoint.check(tmp_path / "theirs").findings == ()


@torch.no_grad()
def test_smollm2_in_mxfp8_predicts_and_chats_like_the_original(tmp_path):
    try:
        folder = hub.fetch(SMOLLM).folder
    except CheckpointError:
        missing(f"the model {SMOLLM}")
    checkpoint.quantize(SMOLLM, tmp_path / "out", "mxfp8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours(prompt.input_ids[:, :1])  # Expands the weights.
    torch.nn.Module.float(ours)  # Few processors multiply bfloat16 quickly.

    answer = ours.generate(**prompt, max_new_tokens=8, do_sample=False)

    assert "Paris" in tokenizer.decode(answer[0])
    p, q = (model(answer).logits[0].float().log_softmax(-1) for model in (original, ours))
    assert 0 < (p.exp() * (p - q)).sum(-1).mean() < 0.05

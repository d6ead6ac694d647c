"""Tiny models, and transformers' own loading of their dequantized files as the reference."""

import json
import warnings

import ferrule
from ferrule import checkpoint
from tests.support import need

torch = need("torch")
transformers = need("transformers")
safetensors = need("safetensors.torch")

TOKENS = torch.tensor([[5, 17, 3, 80, 41, 9, 66], [7, 7, 90, 12, 33, 58, 4]])
TEXT = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LOCAL = {**TEXT, "num_local_experts": 3, "num_experts_per_tok": 2}
QWEN = {**TEXT, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
FULL = {"layer_types": ["full_attention"]}
#: The class of each family, and its config.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {**TEXT, "attention_bias": True}),
    "tied": ("LlamaForCausalLM", {**TEXT, "tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", QWEN),
    "mixtral": ("MixtralForCausalLM", LOCAL),
    "llama4": ("Llama4ForCausalLM", {**LOCAL, "intermediate_size_mlp": 256}),
    "qwen3_5": ("Qwen3_5MoeForCausalLM", {**QWEN, **FULL, "shared_expert_intermediate_size": 128}),
    "qwen3_vl": (
        "Qwen3VLMoeForConditionalGeneration",
        {
            "text_config": {**QWEN, "moe_intermediate_size": 256},
            "vision_config": {
                **QWEN_VISION,
                "out_hidden_size": 128,
                "deepstack_visual_indexes": [],
            },
        },
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        {
            **TEXT,
            **FULL,
            "enable_moe_block": True,
            "num_experts": 3,
            "top_k_experts": 2,
            "moe_intermediate_size": 128,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "granite": ("GraniteMoeForCausalLM", LOCAL),
    "gpt_oss": ("GptOssForCausalLM", {**LOCAL, **FULL}),
    "llava": ("LlavaForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}),
    "gemma3": ("Gemma3ForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}),
    "bert": ("BertForSequenceClassification", TEXT),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "vocab_size": 96,
            "d_model": 128,
            "d_ff": 256,
            "d_kv": 32,
            "num_heads": 4,
            "num_layers": 1,
        },
    ),
    "falcon": ("FalconForCausalLM", {k: v for k, v in TEXT.items() if k != "head_dim"}),
    "mamba": ("MambaForCausalLM", {**TEXT, "time_step_rank": 32}),
    "rwkv": ("RwkvForCausalLM", {**TEXT, "num_hidden_layers": 2, "rescale_every": 1}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 96, "n_embd": 64, "n_layer": 1, "n_head": 2}),
}


@torch.no_grad()
def write_plain(family, folder):
    name, options = FAMILIES[family]
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**options))
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or name.endswith("bias"):
            parameter.normal_(0, 0.05)
        if parameter.ndim == 3 and "experts" in name:  # So that no two share a tensor scale.
            parameter *= torch.linspace(0.6, 1.7, len(parameter))[:, None, None]
    model.save_pretrained(folder)


def load(*arguments, **options):
    """Fails on a warning, such as that of an expanded weight."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return ferrule.from_pretrained(*arguments, **options)


def dequantized(folder, scratch):
    checkpoint.dequantize(folder, scratch / "dequantized", "float32", overwrite=True)
    cls = getattr(transformers, config_of(folder)["architectures"][0])
    model, info = cls.from_pretrained(scratch / "dequantized", output_loading_info=True)
    assert not info["missing_keys"]
    return model


@torch.no_grad()
def logits(model):
    others = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, **others).logits.float()


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def packed_values(model):
    """How many values the model holds as codes."""
    modules = [module for module in model.modules() if hasattr(module, "packed_names")]
    return sum(getattr(m, name).numel() for m in modules for name in m.packed_names)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def tensors_of(folder):
    return {n: t for p in folder.glob("*.safetensors") for n, t in safetensors.load_file(p).items()}


def bytes_of(folder):
    tensors = tensors_of(folder).items()
    return {
        n: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes()) for n, t in tensors
    }


def rewrite(source, folder, tensors, **settings):
    """A checkpoint with the config of `source`, changed by `settings`."""
    folder.mkdir()
    safetensors.save_file(
        {n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config_of(source) | settings))
    return folder

"""A tiny model of any architecture, made by shrinking its default config."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
#: An architecture takes its class from the first of these that has it.
CLASSES = (
    CAUSAL,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
MOST_PARAMETERS = 16_000_000
LAYERS = 2
_DEPTH = re.compile(r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth")
_COUNTS = {
    r"\w*vocab_size\w*": 320,
    r"max_position_embeddings|n_positions": 256,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers": 0,
}
_WIDTHS = {
    r"(\w+_)?hidden_size|d_model|n_embd|(word_)?embed_(proj_)?dim|emb_dim|embedding_(size|dim)"
    r"|hidden_dim|dim|lru_width|hidden_size_global": 128,
    r"\w*intermediate_(size|dim)\w*|\w*ffn_(dim|hidden_size)|d_ff|dff|n_inner|d_inner|mlp_dim": 256,
    r"(num|n|encoder|decoder)_(\w+_)?(attention|key_value|kv)_heads|(num|n)_heads?": 4,
    r"linear_num_(key|value)_heads|mamba_(n|num)_heads|index_n_heads": 4,
    r"(\w+_)?head_dim|d_kv|kv_channels|d_head|hidden_size_per_layer_input": 32,
    r"qk_(rope|nope)_head_dim|rotary_dim|mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size": 16,
    r"(q|kv|o)_lora_rank|mamba_d_head": 64,
    r"mamba_d_ssm": 256,
    r"n_groups|mamba_n_groups": 1,
}
_MAMBA = {"num_heads": 8}
#: What shrinking by name gets wrong, or leaves out.
OPTIONS = {
    "mamba2": _MAMBA,
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 256,
    },
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "ministral": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 4},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 256},
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [64, 64]},
}


def architectures():
    """Their names, with the causal language models first."""
    return [*dict.fromkeys(name for classes in CLASSES for name in classes)]


def build(name, dtype=torch.bfloat16):
    """Tries narrow layers first, and then the default widths, which some configs insist on."""
    found = next(classes[name] for classes in CLASSES if name in classes)
    cls = getattr(transformers, found if isinstance(found, str) else found[0])
    default = transformers.AutoConfig.for_model(name)
    if not isinstance(default, cls.config_class):
        default = cls.config_class()
    errors = []
    for sizes in (_COUNTS | _WIDTHS, _COUNTS):
        try:
            return _filled(cls, type(default)(**_shrunk(default, sizes)), dtype)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _shrunk(config, sizes):
    values = config.to_dict()
    depths = {key: n for key, n in values.items() if _DEPTH.fullmatch(key) and type(n) is int}
    options = {key: min(depth, LAYERS) for key, depth in depths.items()}
    for key, value in values.items():
        part = vars(config).get(key)
        matches = [size for pattern, size in sizes.items() if re.fullmatch(pattern, key)]
        if isinstance(part, transformers.PreTrainedConfig):
            options[key] = _shrunk(part, sizes)
            if part.model_type:
                options[key]["model_type"] = part.model_type
        elif type(value) is int and value > 0 and matches:
            options[key] = matches[-1]
        elif type(value) is int and re.search(r"token_(id|index)$", key) and value >= 320:
            options[key] = 300 + len(options) % 20
        elif isinstance(value, list) and len(value) > LAYERS and len(value) in depths.values():
            # One layer of each kind, where there are two kinds.
            options[key] = [value[0], next((v for v in value if v != value[0]), value[0])]
    if "qk_rope_head_dim" in options:  # These follow from the parts of a head.
        options.pop("head_dim", None)
        options.pop("qk_head_dim", None)
    return options | OPTIONS.get(config.model_type, {})


@torch.no_grad()
def _filled(cls, config, dtype):
    with torch.device("meta"):
        count = cls(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = cls._from_config(config, dtype=dtype).eval()
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter.is_floating_point():
            parameter.normal_(0, 0.04)  # Large enough for every layer to matter.
    return model

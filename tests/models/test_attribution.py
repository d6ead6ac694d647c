import copy

import pytest

import ferrule
from ferrule import checkpoint
from tests.models.support import dequantized, load, torch, transformers

from ferrule.models import attribution  # isort: skip

TOKENS = torch.randint(3, 96, (24, 32), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def divergence(model, original):
    actual, expected = (m(TOKENS).logits[:, :-1].log_softmax(-1) for m in (model, original))
    total = torch.nn.functional.kl_div(actual, expected, reduction="sum", log_target=True)
    return float(total) / TOKENS[:, 1:].numel()


def quantized_names(folder):
    weights = checkpoint.open(folder).items()
    return {name for name, weight in weights if isinstance(weight, ferrule.Quantized)}


def test_each_cost_is_that_of_quantizing_the_weight_alone(plain, quantized, tmp_path):
    folder = quantized("llama", "nvfp4")
    original = transformers.AutoModelForCausalLM.from_pretrained(plain("llama"))
    rounded = dequantized(folder, tmp_path).state_dict()

    costs = attribution.costs(load(folder), original, TOKENS)

    assert costs.keys() == quantized_names(folder)
    for name, cost in costs.items():
        alone = copy.deepcopy(original)
        alone.load_state_dict({name: rounded[name]}, strict=False)
        assert cost == pytest.approx(divergence(alone, original), rel=0.2), name


@pytest.mark.parametrize("leaf", ["gate_proj", "up_proj", "down_proj"])
def test_an_experts_cost_goes_to_its_own_name(plain, quantized, leaf):
    model, name = load(quantized("qwen3_moe")), f"model.layers.0.mlp.experts.1.{leaf}.weight"
    original = load(quantized("qwen3_moe")).dequantize()
    experts = original.model.layers[0].mlp.experts
    gate, up = experts.gate_up_proj.data[1].chunk(2)
    {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj.data[1]}[leaf].mul_(1.05)

    costs = attribution.costs(model, original, TOKENS)

    assert costs.pop(name) == pytest.approx(divergence(model, original), rel=0.05)
    assert max(map(abs, costs.values())) < 1e-7


@pytest.mark.parametrize(
    ("family", "recipe", "options"),
    [
        ("llama", "mxfp8", {"dynamic_activations": True}),
        ("mixtral", "mxfp4", {"ignore": ("*self_attn*",)}),
        ("llama4", "nvfp4", {"ignore": ("*self_attn*",)}),
        ("gpt_oss", "mxfp4", {}),
        ("qwen3_vl", "nvfp4", {"ignore": ("*self_attn*",), "loaders": ("vllm",)}),
    ],
)
def test_the_costs_add_up_to_the_divergence(plain, quantized, family, recipe, options):
    """Where attention is exact, the router chooses the same experts in both models."""
    folder = quantized(family, recipe, **options)
    model, original = load(folder), load(plain(family))

    with torch.inference_mode():
        costs = attribution.costs(model, original, TOKENS.clone())

    assert costs.keys() == quantized_names(folder)
    assert sum(costs.values()) == pytest.approx(divergence(model, original), rel=0.1)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert not any(m._forward_hooks or "_project" in vars(m) for m in model.modules())


def test_expanded_weights_have_costs_too(plain, tmp_path):
    checkpoint.quantize(plain("rwkv"), tmp_path, "mxfp4")
    with pytest.warns(UserWarning, match="expanded"):
        model = ferrule.from_pretrained(tmp_path)
    original = load(plain("rwkv"))

    costs = attribution.costs(model, original, TOKENS)

    assert costs.keys() == quantized_names(tmp_path)
    assert sum(costs.values()) == pytest.approx(divergence(model, original), rel=0.1)

"""Declared activations are quantized. The references are written here in plain PyTorch."""

import pytest

import ferrule
from ferrule import CheckpointError, checkpoint
from tests.models.support import (
    bytes_of,
    config_of,
    dequantized,
    error,
    load,
    logits,
    rewrite,
    tensors_of,
    torch,
)
from tests.support import need

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
UP = "model.layers.0.mlp.up_proj"
X = torch.randn(5, 128, generator=torch.Generator().manual_seed(0))


def e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def dynamic_fp8(x, width):
    blocks = x.reshape(-1, width)
    scale = blocks.abs().amax(1, keepdim=True) / 448
    return (e4m3(blocks / scale) * scale).reshape(x.shape)


def static_fp8(x, amax):
    return e4m3(x * (448 / amax)) * (amax / 448)


def static_nvfp4(x, amax):
    blocks, overall = x.reshape(-1, 16), amax / (6 * 448)
    scale = e4m3(blocks.abs().amax(1, keepdim=True) / 6 / overall) * overall
    nearest = ((blocks / scale).abs()[..., None] - E2M1).abs().argmin(-1)
    return (E2M1[nearest] * blocks.sign() * scale).reshape(x.shape)


def calibrated(source, folder, recipe, amax_of):
    """The compressed-tensors checkpoint `source`, with a stored scale for each layer's inputs."""
    tensors, declared = tensors_of(source), config_of(source)["quantization_config"]
    for module in [n.removesuffix(".weight_scale") for n in tensors if n.endswith(".weight_scale")]:
        amax = torch.tensor([amax_of(module)])
        if recipe == "nvfp4":
            tensors[f"{module}.input_global_scale"] = 6 * 448 / amax
        else:
            tensors[f"{module}.input_scale"] = amax / 448
    for group in declared["config_groups"].values():
        group["input_activations"] = group["weights"] | {"dynamic": recipe == "nvfp4" and "local"}
    return rewrite(source, folder, tensors, quantization_config=declared)


@pytest.mark.parametrize(
    ("recipe", "dialect"),
    [
        ("fp8-channel", "compressed-tensors"),
        ("fp8-block", "compressed-tensors"),
        ("fp8-block", "fp8"),
    ],
)
def test_dynamic_fp8_has_a_scale_for_each_token_or_block(quantized, tmp_path, recipe, dialect):
    folder = quantized("llama", recipe, dialect=dialect, dynamic_activations=True)
    name, x = "model.layers.0.mlp.down_proj", torch.cat([X, 9 * X], 1)
    plain = dequantized(folder, tmp_path).get_submodule(name).requires_grad_(False)

    on, off = (load(folder, quantize_activations=flag) for flag in (True, False))
    ferrule.save_pretrained(off, tmp_path / "saved")

    rounded = dynamic_fp8(x, 128 if recipe == "fp8-block" else 256)
    assert error(on.get_submodule(name)(x), plain(rounded)) < 1e-4
    assert error(off.get_submodule(name)(x), plain(x)) < 1e-4
    assert torch.equal(logits(load(tmp_path / "saved")), logits(on))


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4"])
def test_dynamic_mx_rounds_as_compressed_tensors_does(quantized, tmp_path, recipe):
    library = need("compressed_tensors.quantization")
    folder = quantized("llama", recipe, dynamic_activations=True)
    (group,) = config_of(folder)["quantization_config"]["config_groups"].values()
    rule = library.QuantizationArgs(**group["input_activations"])
    plain = dequantized(folder, tmp_path).get_submodule(UP).requires_grad_(False)

    actual = load(folder).get_submodule(UP)(X)

    scale, zero = library.utils.compute_dynamic_scales_and_zp(X, rule, plain)
    assert error(actual, plain(library.fake_quantize(X, scale, zero, rule))) < 1e-4


@pytest.mark.parametrize(
    ("recipe", "dialect", "reference"),
    [
        ("fp8", "compressed-tensors", static_fp8),
        ("nvfp4", "compressed-tensors", static_nvfp4),
        ("nvfp4", "modelopt", static_nvfp4),
    ],
)
def test_stored_scales_are_used_for_each_expert_and_saved_again(
    quantized, tmp_path, recipe, dialect, reference
):
    def amax_of(module):  # Small enough for some inputs to saturate.
        return 1.3 + int(module.split(".")[-2]) if ".experts." in module else 2.3

    source = quantized("qwen3_moe", recipe, servers_only=True)
    folder = tmp_path / "in"
    checkpoint.convert(
        calibrated(source, tmp_path / "ct", recipe, amax_of), folder, dialect, servers_only=True
    )
    plain = dequantized(source, tmp_path).requires_grad_(False).model.layers[0]
    chosen = torch.tensor([[2], [0], [1], [2], [0]])

    def expert(x, number):
        stacks, amax = plain.mlp.experts, 1.3 + number
        gate, up = (stacks.gate_up_proj[number] @ reference(x, amax)).chunk(2)
        return stacks.down_proj[number] @ reference(torch.nn.functional.silu(gate) * up, amax)

    layer = load(folder).model.layers[0]
    off = load(folder, quantize_activations=False)
    ferrule.save_pretrained(off, tmp_path / "saved")

    assert error(layer.self_attn.q_proj(X), plain.self_attn.q_proj(reference(X, 2.3))) < 1e-4
    expected = torch.stack([expert(x, int(number)) for x, number in zip(X, chosen, strict=True)])
    assert error(layer.mlp.experts(X, chosen, torch.ones(5, 1)), expected) < 1e-4
    assert error(off.model.layers[0].self_attn.q_proj(X), plain.self_attn.q_proj(X)) < 1e-4
    assert bytes_of(tmp_path / "saved") == bytes_of(folder)


def test_an_unusable_scale_is_an_error_unless_activations_are_left_alone(quantized, tmp_path):
    folder = calibrated(quantized(), tmp_path / "in", "nvfp4", lambda module: 0.0)

    with pytest.raises(CheckpointError, match="missing or unusable; quantize_activations=False"):
        ferrule.from_pretrained(folder)

    model = ferrule.from_pretrained(folder, quantize_activations=False)
    assert torch.equal(logits(model), logits(load(quantized())))

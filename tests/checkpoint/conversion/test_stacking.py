"""Stacked experts become single ones and back. The expected slices are cut here with torch."""

import json

import pytest

from ferrule import CheckpointError, checkpoint
from ferrule.checkpoint.model import tiles
from tests.support import need

torch = need("torch")
safetensors = need("safetensors.torch")

EXPERTS, HIDDEN, INNER = 3, 96, 64
FUSED = ("experts.gate_up_proj", "experts.down_proj")
GRANITE = ("input_linear.weight", "output_linear.weight")
#: The block's name, the stacks' names, and whether they are stored as `[experts, in, out]`.
FAMILIES = {
    "llama4_text": ("feed_forward.", FUSED, True),
    "qwen3_5_moe": ("mlp.", FUSED, False),
    "qwen3_vl_moe": ("mlp.", FUSED, True),
    "qwen3_vl_moe_text": ("mlp.", FUSED, False),
    "gemma4": ("", FUSED, False),
    "granitemoehybrid": (
        "block_sparse_moe.",
        ("input_linear.weight", "output_linear.weight"),
        False,
    ),
}


def write(folder, family):
    """Two layers. Returns what is stored, and each expert's layers as `[out, in]`."""
    block, (gate_up, down), transposed = FAMILIES[family]
    torch.manual_seed(0)
    stored, single = {}, {}
    for layer in ("model.layers.0.", "model.layers.1."):
        gates, ups = torch.randn(2, EXPERTS, INNER, HIDDEN).bfloat16()
        downs = torch.randn(EXPERTS, HIDDEN, INNER).bfloat16()
        stored[layer + "self_attn.o_proj.weight"] = torch.randn(HIDDEN, HIDDEN).bfloat16()
        for name, stack in ((gate_up, torch.cat([gates, ups], 1)), (down, downs)):
            stored[layer + block + name] = (stack.mT if transposed else stack).contiguous()
        for leaf, stack in (("gate", gates), ("up", ups), ("down", downs)):
            for number, matrix in enumerate(stack):
                single[f"{layer}{block}experts.{number}.{leaf}_proj.weight"] = matrix
    folder.mkdir()
    safetensors.save_file(stored, folder / "model.safetensors")
    config = {"model_type": family, "dtype": "bfloat16", "hidden_size": HIDDEN}
    (folder / "config.json").write_text(json.dumps(config))
    return stored, single


def read(folder):
    return {n: t for p in folder.glob("*.safetensors") for n, t in safetensors.load_file(p).items()}


def is_near(actual, expected):
    return (actual.float() - expected.float()).norm() < 0.04 * expected.float().norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_expert_gets_its_own_values_and_dequantize_stacks_them(tmp_path, monkeypatch, family):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 256)
    stored, single = write(tmp_path / "in", family)

    report = checkpoint.quantize(tmp_path / "in", tmp_path / "q", "fp8-channel", servers_only=True)
    checkpoint.dequantize(tmp_path / "q", tmp_path / "plain")

    written, plain = read(tmp_path / "q"), read(tmp_path / "plain")
    assert all(is_near(written[n].float() * written[n + "_scale"], t) for n, t in single.items())
    assert report.bytes_before == sum(tensor.nbytes for tensor in stored.values())
    for name, tensor in (single if family == "qwen3_5_moe" else stored).items():
        is_turned = family == "qwen3_vl_moe" and tensor.ndim == 3  # Back as transformers saves it.
        assert is_near(plain[name], tensor.mT if is_turned else tensor)
    for result, original in (("q", "in"), ("plain", "q")):
        findings = checkpoint.check(tmp_path / result, tmp_path / original).findings
        assert not [f for f in findings if f.severity == "error" or f.kind == "original"]


@pytest.mark.parametrize("family", ["gemma4", "granitemoehybrid", "qwen3_vl_moe"])
def test_stacks_that_transformers_needs_stay_by_default(tmp_path, family):
    stored, _ = write(tmp_path / "in", family)

    report = checkpoint.quantize(tmp_path / "in", tmp_path / "q", "nvfp4")

    written = read(tmp_path / "q")
    assert all(torch.equal(written[n], t) for n, t in stored.items() if t.ndim == 3)
    assert all("only stacked" in t.reason for t in report.tensors if len(t.shape) == 3)


def test_an_ignored_stack_keeps_its_layer_stacked(tmp_path):
    write(tmp_path / "in", "qwen3_5_moe")

    checkpoint.quantize(tmp_path / "in", tmp_path / "q", "mxfp4", ignore=["*.0.*.gate_up_proj"])

    written = read(tmp_path / "q")
    assert {f"model.layers.0.mlp.{name}" for name in FUSED} <= written.keys()
    assert "model.layers.1.mlp.experts.2.up_proj.weight_packed" in written


def test_ignored_experts_of_llama4_are_split_and_stacked_again_exactly(tmp_path):
    stored, single = write(tmp_path / "in", "llama4_text")

    checkpoint.quantize(tmp_path / "in", tmp_path / "q", "nvfp4", ignore=["*.experts.*"])
    checkpoint.dequantize(tmp_path / "q", tmp_path / "plain")

    written, plain = read(tmp_path / "q"), read(tmp_path / "plain")
    assert all(torch.equal(written[name], tensor) for name, tensor in single.items())
    assert all(torch.equal(plain[n], t) for n, t in stored.items() if t.ndim == 3)


def test_experts_are_stacked_across_shards_and_only_if_none_is_missing(tmp_path):
    stored, _ = write(tmp_path / "in", "llama4_text")
    checkpoint.quantize(tmp_path / "in", tmp_path / "q", "mxfp8")
    written = read(tmp_path / "q")
    (tmp_path / "q/model.safetensors").unlink()
    for shard, is_apart in (("a", True), ("b", False)):
        part = {n: t for n, t in written.items() if (".experts.1.up" in n) == is_apart}
        safetensors.save_file(part, tmp_path / f"q/{shard}.safetensors")

    checkpoint.dequantize(tmp_path / "q", tmp_path / "plain")

    plain = read(tmp_path / "plain")
    assert plain.keys() == stored.keys()
    assert all(is_near(plain[name], tensor) for name, tensor in stored.items())
    (tmp_path / "q/a.safetensors").unlink()
    with pytest.raises(CheckpointError, match="some are missing"):
        checkpoint.dequantize(tmp_path / "q", tmp_path / "broken")

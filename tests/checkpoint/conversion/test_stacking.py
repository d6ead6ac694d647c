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


def write(folder, family, inner=INNER, transposed=None, hidden_size=HIDDEN):
    """Two layers. Returns what is stored, and each expert's layers as `[out, in]`."""
    block, (gate_up, down), usual = FAMILIES[family]
    transposed = usual if transposed is None else transposed
    torch.manual_seed(0)
    stored, single = {}, {}
    for layer in ("model.layers.0.", "model.layers.1."):
        gates, ups = torch.randn(2, EXPERTS, inner, HIDDEN).bfloat16()
        downs = torch.randn(EXPERTS, HIDDEN, inner).bfloat16()
        stored[layer + "self_attn.o_proj.weight"] = torch.randn(HIDDEN, HIDDEN).bfloat16()
        for name, stack in ((gate_up, torch.cat([gates, ups], 1)), (down, downs)):
            stored[layer + block + name] = (stack.mT if transposed else stack).contiguous()
        for leaf, stack in (("gate", gates), ("up", ups), ("down", downs)):
            for number, matrix in enumerate(stack):
                single[f"{layer}{block}experts.{number}.{leaf}_proj.weight"] = matrix
    folder.mkdir()
    safetensors.save_file(stored, folder / "model.safetensors")
    config = {"model_type": family, "dtype": "bfloat16", "hidden_size": hidden_size}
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
        assert is_near(plain[name], tensor)
    for result, original in (("q", "in"), ("plain", "q"), ("plain", "in")):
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


@pytest.mark.parametrize("hidden_size", [HIDDEN, None])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("inner", [HIDDEN // 2, HIDDEN, INNER])
def test_qwen3_vl_is_read_in_either_order_even_where_a_stack_is_square(
    tmp_path, inner, transposed, hidden_size
):
    stored, single = write(tmp_path / "in", "qwen3_vl_moe", inner, transposed, hidden_size)

    checkpoint.quantize(tmp_path / "in", tmp_path / "q", "fp8-channel", loaders=["vllm"])
    report = checkpoint.dequantize(tmp_path / "q", tmp_path / "plain")

    written, plain = read(tmp_path / "q"), read(tmp_path / "plain")
    assert all(is_near(written[n].float() * written[n + "_scale"], t) for n, t in single.items())
    # transformers does not turn a square stack, and vLLM turns every one.
    has_square = inner != INNER
    for name, tensor in stored.items():
        is_turned = tensor.ndim == 3 and transposed == has_square
        assert is_near(plain[name], tensor.mT if is_turned else tensor)
    assert any("vLLM does not load" in text for text in report.warnings) == has_square
    assert checkpoint.check(tmp_path / "plain", tmp_path / "in").findings == ()


def test_a_square_stack_without_its_sibling_is_refused(tmp_path):
    stored, _ = write(tmp_path / "in", "qwen3_vl_moe", HIDDEN // 2)
    del stored["model.layers.1.mlp.experts.down_proj"]
    safetensors.save_file(stored, tmp_path / "in/model.safetensors")

    with pytest.raises(CheckpointError, match=r"cannot tell whether model.layers.1.*gate_up_proj"):
        checkpoint.quantize(tmp_path / "in", tmp_path / "q", "fp8", loaders=["vllm"])


def test_copied_stacks_of_qwen3_vl_load_only_where_their_order_is_read(tmp_path):
    write(tmp_path / "published", "qwen3_vl_moe")
    write(tmp_path / "saved", "qwen3_vl_moe", transposed=False)
    write(tmp_path / "square", "qwen3_vl_moe", HIDDEN // 2)

    published = checkpoint.quantize(tmp_path / "published", tmp_path / "a", "fp8")
    saved = checkpoint.quantize(tmp_path / "saved", tmp_path / "b", "fp8")

    assert (published.loads_in, saved.loads_in) == (("transformers", "vllm"), ("transformers",))
    with pytest.raises(CheckpointError, match=r"takes a square stack.*--for vllm"):
        checkpoint.quantize(tmp_path / "square", tmp_path / "c", "fp8")

"""What `quantize` writes, and what it leaves."""

import json

import numpy as np
import pytest

import ferrule
from ferrule import CheckpointError, checkpoint
from ferrule.checkpoint.model import tiles
from tests.checkpoint.support import (
    BF16,
    E4M3,
    EMBEDDING,
    LLAMA,
    NORM,
    RECIPES,
    UP,
    K,
    Q,
    V,
    config_of,
    contents,
    decode,
    entry_of,
    layer,
    load,
    noise,
    save,
    snr,
    without_history,
)
from tests.support import need

CT = "compressed-tensors"
LAYOUTS = {
    ("fp8", CT): {"": (E4M3, (256, 128)), "_scale": ("f4", (1,))},
    ("fp8-channel", CT): {"": (E4M3, (256, 128)), "_scale": ("f4", (256, 1))},
    ("fp8-block", CT): {"": (E4M3, (256, 128)), "_scale": ("f4", (2, 1))},
    ("mxfp8", CT): {"": (E4M3, (256, 128)), "_scale": ("u1", (256, 4))},
    ("mxfp4", CT): {"_packed": ("u1", (256, 64)), "_scale": ("u1", (256, 4))},
    ("nvfp4", CT): {
        "_packed": ("u1", (256, 64)),
        "_scale": (E4M3, (256, 8)),
        "_global_scale": ("f4", (1,)),
    },
    ("fp8-block", "fp8"): {"": (E4M3, (256, 128)), "_scale_inv": ("f4", (2, 1))},
    ("mxfp8", "mxfp8"): {"": (E4M3, (256, 128)), "_scale_inv": ("u1", (256, 4))},
    ("nvfp4", "modelopt"): {
        "": ("u1", (256, 64)),
        "_scale": (E4M3, (256, 8)),
        "_scale_2": ("f4", ()),
    },
}


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source", layer(), LLAMA, shards=3)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(("recipe", "dialect"), LAYOUTS)
def test_tensors_have_the_loaders_layout_and_the_reported_error(source, out, recipe, dialect):
    report = checkpoint.quantize(source, out, recipe, dialect=dialect)

    original, written = layer(), load(out)
    found = {n.removeprefix(UP): (t.dtype, t.shape) for n, t in written.items() if UP in n}
    assert found == LAYOUTS[recipe, dialect]
    for name in (Q, K, V, UP):
        ratio = snr(original[name], decode(written, name))
        assert ratio > (17 if "fp4" in recipe else 30)
        assert entry_of(report, name).snr_db == pytest.approx(ratio, abs=1e-3)
    for name in (EMBEDDING, NORM):
        assert written[name].tobytes() == original[name].tobytes()
        assert entry_of(report, name).reason
    assert report.bytes_after == sum(tensor.nbytes for tensor in written.values())
    assert checkpoint.check(out, source).findings == ()


@pytest.mark.parametrize(("recipe", "dialect"), LAYOUTS)
def test_the_safetensors_library_finds_each_tensor_where_the_index_says(
    source, out, recipe, dialect
):
    safetensors = need("safetensors")
    checkpoint.quantize(source, out, recipe, dialect=dialect)

    found = {
        name: (path.name, bytes(tensor["data"]))
        for path in out.glob("*.safetensors")
        for name, tensor in safetensors.deserialize(path.read_bytes())
    }

    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert found == {n: (index["weight_map"][n], t.tobytes()) for n, t in load(out).items()}
    assert index["metadata"]["total_size"] == sum(len(data) for _, data in found.values())


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(300, 416), (2, 40_032)])
def test_the_size_of_the_working_buffer_changes_no_byte(tmp_path, monkeypatch, recipe, shape):
    # A row that outgrows the buffer is not searched.
    rule = "amax" if (recipe, shape[0]) == ("fp8-channel", 2) else None
    source = save(tmp_path / "source", {UP: noise(*shape)}, LLAMA)
    checkpoint.quantize(source, tmp_path / "whole", recipe, rule=rule)
    checkpoint.dequantize(tmp_path / "whole", tmp_path / "whole plain")

    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 2048)
    checkpoint.quantize(source, tmp_path / "cut", recipe, rule=rule)
    checkpoint.dequantize(tmp_path / "cut", tmp_path / "cut plain")

    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")
    cut, whole = (contents(tmp_path / name) for name in ("cut plain", "whole plain"))
    assert without_history(cut) == without_history(whole)


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("rule", ["up", "floor", "threshold", "search"])
def test_the_bytes_are_those_of_the_array_function(tmp_path, out, dtype, rule):
    weight = noise(64, 96, dtype=dtype)
    checkpoint.quantize(save(tmp_path / "source", {UP: weight}), out, "mxfp4", rule=rule)

    expected, written = ferrule.quantize(weight, ferrule.recipes.MX("e2m1", rule=rule)), load(out)
    assert written[f"{UP}_packed"].tobytes() == expected.data.tobytes()
    assert written[f"{UP}_scale"].tobytes() == expected.scale.tobytes()


@pytest.mark.parametrize(
    ("dialect", "data", "overall", "number"),
    [(CT, "_packed", "_global_scale", 3584), ("modelopt", "", "_scale_2", 2.7901787e-4)],
)
def test_nvfp4_of_a_constant(tmp_path, out, dialect, data, overall, number):
    source = save(tmp_path / "source", {UP: np.full((1, 16), 0.75, BF16)})
    checkpoint.quantize(source, out, "nvfp4", dialect=dialect)

    written = load(out)
    assert written[UP + data].tobytes() == b"\x77" * 8
    assert written[f"{UP}_scale"].tobytes() == b"\x7e"
    assert written[UP + overall] == np.float32(number)


def test_fused_weights_in_different_shards_share_a_global_scale(source, out):
    checkpoint.quantize(source, out, "nvfp4")

    original, written = layer(), load(out)
    shared = np.float32(2688) / max(np.float32(abs(original[n]).max()) for n in (Q, K, V))
    assert [written[f"{name}_global_scale"] for name in (Q, K, V)] == [shared] * 3
    assert written[f"{UP}_global_scale"] != shared


@pytest.mark.parametrize("recipe", RECIPES[:3])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_float_scales_survive_a_cast_to_the_models_dtype(tmp_path, out, recipe, dtype):
    checkpoint.quantize(save(tmp_path / "source", layer(), {**LLAMA, "dtype": dtype}), out, recipe)

    scales = load(out)[f"{Q}_scale"]
    np.testing.assert_array_equal(scales.astype(dtype).astype(np.float32), scales)


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
def test_searched_row_scales_are_as_good_as_trying_them_all(tmp_path, out, dtype):
    weight = noise(40, 200, dtype=dtype)
    checkpoint.quantize(save(tmp_path / "source", {UP: weight}), out, "fp8-channel", rule="search")

    values = weight.astype(np.float32)
    least = (abs(values).max(1, keepdims=True) / 448).view(np.uint32) >> 16
    scales = ((least + step << 16).view(np.float32) for step in range(1, 129))
    tried = [(((values / s).astype(E4M3) * s - values) ** 2).sum(1) for s in scales]
    found = ((decode(load(out), UP) - values) ** 2).sum()
    assert found < 1.02 * np.min(tried, 0).sum() < 0.9 * tried[0].sum()


@pytest.mark.parametrize("rule", ["search", "amax"])
def test_rows_of_any_magnitude_keep_their_precision(tmp_path, out, rule):
    sizes = np.float32([1e-33, 1e-20, 1e-12, 1, 1e18, 1e30])[:, None]
    weight = (noise(6, 256, size=1, dtype=np.float32) * sizes).astype(BF16)
    checkpoint.quantize(save(tmp_path / "source", {UP: weight}), out, "fp8-channel", rule=rule)

    assert min(map(snr, weight, decode(load(out), UP))) > 29


@pytest.mark.parametrize("recipe", RECIPES)
def test_zeros_stay_zeros(tmp_path, out, recipe):
    source = save(tmp_path / "source", {UP: np.zeros((32, 64), BF16)})
    checkpoint.quantize(source, out, recipe)

    assert not decode(load(out), UP).any()
    assert checkpoint.check(out, source).ok


def test_a_quantized_source_is_requantized_from_its_exact_values(tmp_path, source, out):
    checkpoint.quantize(source, tmp_path / "fp8", "fp8-block", dialect="fp8")
    checkpoint.dequantize(tmp_path / "fp8", tmp_path / "plain", "float32")
    checkpoint.quantize(tmp_path / "plain", tmp_path / "two passes", "nvfp4")

    checkpoint.quantize(tmp_path / "fp8", out, "nvfp4")

    expected = {name: tensor.tobytes() for name, tensor in load(tmp_path / "two passes").items()}
    assert {name: tensor.tobytes() for name, tensor in load(out).items()} == expected
    assert "weight_block_size" not in config_of(out)["quantization_config"]


@pytest.mark.parametrize("pattern", ["*.mlp.*", "*up_proj", "up_proj", UP, "re:.*mlp", "*.u?_proj"])
def test_ignored_weights_are_copied_and_named_in_the_config(source, out, pattern):
    report = checkpoint.quantize(source, out, "mxfp8", ignore=[pattern])

    assert [t.name for t in report.tensors if t.action == "quantized"] == [K, Q, V]
    assert load(out)[UP].dtype == BF16
    assert UP.removesuffix(".weight") in config_of(out)["quantization_config"]["ignore"]
    assert not any("matches no tensor" in warning for warning in report.warnings)


def test_patterns_that_match_nothing_or_split_a_fused_group_are_pointed_out(source, out):
    report = checkpoint.quantize(source, out, "mxfp8", ignore=["*.nonesuch", "*.k_proj"])

    assert "*.nonesuch matches no tensor" in report.warnings[0]
    assert "vLLM fuses it with" in report.warnings[1]


def test_what_cannot_be_quantized_is_copied_with_its_reason(tmp_path, out):
    reasons = {
        "model.layers.0.narrow.weight": (noise(32, 40), "40, is not a multiple of 32"),
        "model.layers.0.mlp.gate.weight": (noise(4, 64), "router"),
        "model.layers.0.counts.weight": (np.ones((2, 32), np.int64), "int64"),
        "model.layers.0.double.weight": (noise(2, 32, dtype=np.float64), "float64"),
        "model.layers.0.empty.weight": (noise(0, 32), "empty"),
        "model.layers.0.conv.weight": (noise(4, 4, 3, 32), "not the weight of a linear layer"),
        "model.layers.0.mlp.experts.down_proj": (noise(2, 32, 32), "stacked"),
        "visual.blocks.0.proj.weight": (noise(32, 32), "vision"),
        "temperature": (np.array(0.5, np.float32), "not the weight"),
        "lm_head.weight": (noise(40, 128), "output layer"),
    }
    tensors = {name: values for name, (values, _) in reasons.items()}
    source = save(tmp_path / "source", {UP: noise(32, 32), **tensors}, LLAMA)

    report, written = checkpoint.quantize(source, out, "mxfp8"), load(out)

    for name, (values, reason) in reasons.items():
        assert reason in entry_of(report, name).reason
        assert (written[name].shape, written[name].tobytes()) == (values.shape, values.tobytes())
    assert checkpoint.check(out, source).findings == ()


@pytest.mark.parametrize(
    ("tensors", "config", "options", "message"),
    [
        ({UP: noise(32, 40)}, None, {}, rf"{UP}: its width, 40, is not a multiple of 32"),
        ({}, None, {}, "no weight of"),
        ({"h.0.attn.c_attn.weight": noise(32, 96)}, {"model_type": "gpt2"}, {}, "c_attn.*Conv1D"),
        ({"h.0.attn.c_attn.weight": noise(32, 96)}, None, {}, "Conv1D"),
        (layer(), None, {"recipe": "mxfp6"}, "unknown recipe"),
        (layer(), None, {"rule": "amax"}, "mxfp8 has no rule 'amax'"),
        (layer(), None, {"dialect": "modelopt"}, "holds nvfp4, and not mxfp8"),
        (layer(), None, {"dialect": "awq"}, "not a dialect"),
        (layer(), None, {"recipe": "mxfp4", "dialect": "mxfp4"}, "stacked experts"),
        (layer(), None, {"recipe": "nvfp4", "dynamic_activations": True}, "calibration"),
        (layer(), {"quantization_config": {"quant_method": "gptq"}}, {}, "'gptq' is not a dialect"),
        (
            {UP: noise(8, 576)},
            None,
            {"recipe": "fp8-block", "dynamic_activations": True},
            "576 wide",
        ),
        ({UP: noise(192, 128)}, LLAMA, {"recipe": "fp8-block", "dialect": "fp8"}, "misreads"),
    ],
)
def test_refusals_give_the_reason(tmp_path, out, tensors, config, options, message):
    source = save(tmp_path / "source", tensors, config)

    with pytest.raises(CheckpointError, match=message):
        checkpoint.quantize(source, out, **{"recipe": "mxfp8", **options})

    assert [*tmp_path.iterdir()] == [source]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("value", "shown"), [(np.nan, "NaN"), (-np.inf, "-inf")])
def test_a_weight_that_is_not_finite_is_named_and_nothing_is_left(tmp_path, recipe, value, shown):
    tensors = layer()
    tensors[V][5, 7] = value
    source = save(tmp_path / "source", tensors, LLAMA, shards=3)

    with pytest.raises(CheckpointError, match=rf"{V} holds {shown} at \[5, 7\]"):
        checkpoint.quantize(source, tmp_path / "out", recipe)

    assert [*tmp_path.iterdir()] == [source]


def test_nan_in_a_tensor_that_is_only_copied_is_pointed_out(tmp_path, out):
    source = save(tmp_path / "source", {**layer(), NORM: np.full(4, np.nan, BF16)})

    (warning,) = checkpoint.quantize(source, out, "fp8").warnings

    assert NORM in warning
    assert "4 NaN" in warning


def test_a_dry_run_predicts_the_sizes_and_writes_nothing(tmp_path, source, out):
    planned = checkpoint.quantize(source, out, "nvfp4", dry_run=True)
    assert [*tmp_path.iterdir()] == [source]

    done = checkpoint.quantize(source, out, "nvfp4")
    assert [t.bytes_after for t in planned.tensors] == [t.bytes_after for t in done.tensors]


def test_progress_rises_to_the_total(source, out):
    calls = []
    checkpoint.quantize(source, out, "nvfp4", progress=lambda *call: calls.append(call))

    total = sum(tensor.size for tensor in layer().values())
    assert calls == sorted(calls)
    assert calls[0][0] < total
    assert calls[-1] == (total, total)


@pytest.mark.parametrize(
    "name",
    [
        *RECIPES[::2],
        "mxfp8",
        "nvfp4",
        "fp8-channel-dynamic-activations",
        "mxfp8-dynamic-activations",
    ],
)
def test_the_config_group_is_llm_compressors(shared_dir, source, out, name):
    recipe = name.removesuffix("-dynamic-activations")
    checkpoint.quantize(source, out, recipe, dynamic_activations=recipe != name)

    ours = config_of(out)["quantization_config"]
    theirs = json.loads((shared_dir / "checkpoint-configs" / f"{name}.json").read_text())
    ((group,), (expected,)) = (config["config_groups"].values() for config in (ours, theirs))
    if group["input_activations"]:
        group["input_activations"].setdefault("group_size", None)
    assert (ours["format"], group) == (theirs["format"], expected)
    assert {*theirs["ignore"]} <= {*ours["ignore"]}

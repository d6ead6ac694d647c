"""Calibrated scales of inputs and of the KV cache, and errors that every command must report."""

import json

import numpy as np
import pytest

from ferrule import CheckpointError, checkpoint
from tests.checkpoint.support import E4M3, config_of, load, noise, save

CT = "compressed-tensors"
ATTENTION = "model.layers.1.self_attn"
KEYS, OUT = f"{ATTENTION}.k_proj", f"{ATTENTION}.o_proj"


def number(value):
    return np.array(value, np.float32)


def calibrated(algorithm="NVFP4"):
    """Two layers as ModelOpt exports them, with quantized inputs and an FP8 cache."""
    tensors = {}
    for layer in range(2):
        for letter in "qkvo":
            module = f"model.layers.{layer}.self_attn.{letter}_proj"
            if algorithm == "NVFP4":
                tensors[f"{module}.weight"] = np.full((32, 16), 0x21, np.uint8)
                tensors[f"{module}.weight_scale"] = np.full((32, 2), 256, E4M3)
                tensors[f"{module}.weight_scale_2"] = number(2**-12)
            else:
                tensors[f"{module}.weight"] = noise(32, 32, size=99, dtype=E4M3)
                tensors[f"{module}.weight_scale"] = number(2**-12)
            tensors[f"{module}.input_scale"] = number(2**-6)
            if letter in "kv":
                tensors[f"{module}.{letter}_scale"] = number(0.03 if letter == "k" else 0.01)
    declared = {"quant_method": "modelopt", "quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
    return tensors, {"quantization_config": declared}


def changed(tensors, changes):
    return {name: value for name, value in (tensors | changes).items() if value is not None}


def errors(folder):
    return [str(f) for f in checkpoint.check(folder).findings if f.severity == "error"]


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8"])
def test_convert_carries_them_to_compressed_tensors(tmp_path, algorithm):
    source, out = save(tmp_path / "source", *calibrated(algorithm)), tmp_path / "out"

    report = checkpoint.convert(source, out, CT)

    result, config = load(out), config_of(out)["quantization_config"]
    inputs = config["config_groups"]["group_0"]["input_activations"]
    if algorithm == "NVFP4":
        assert (result[f"{OUT}.input_global_scale"], inputs["dynamic"]) == (64, "local")
    else:
        assert (result[f"{OUT}.input_scale"], inputs["dynamic"]) == (1 / 64, False)
        assert inputs["strategy"] == "tensor"
    assert result[f"{ATTENTION}.k_scale"].tolist() == [np.float32(0.03)]
    assert result[f"{ATTENTION}.v_scale"].tolist() == [np.float32(0.01)]
    assert config["kv_cache_scheme"].items() >= {("num_bits", 8), ("strategy", "tensor")}
    assert (report.warnings, report.dropped) == ((), ())
    assert checkpoint.check(source).findings == checkpoint.check(out).findings == ()


def test_they_come_back_to_modelopt_as_they_were(tmp_path):
    tensors, config = calibrated()
    checkpoint.convert(save(tmp_path / "source", tensors, config), tmp_path / "out", CT)

    checkpoint.convert(tmp_path / "out", tmp_path / "back", "modelopt")

    np.testing.assert_equal(load(tmp_path / "back"), tensors)
    side = json.loads((tmp_path / "back/hf_quant_config.json").read_text())["quantization"]
    assert (side["quant_algo"], side["kv_cache_quant_algo"]) == ("NVFP4", "FP8")


FAULTS = {
    "has no input_scale": {f"{OUT}.input_scale": None},
    "input_scale is 0, and must be positive": {f"{OUT}.input_scale": number(0)},
    "input_scale is NaN": {f"{OUT}.input_scale": number(np.nan)},
    "input_scale is inf": {f"{OUT}.input_scale": number(np.inf)},
    "must have a finite reciprocal": {f"{OUT}.input_scale": number(1e-42)},
    "must hold a float": {f"{OUT}.input_scale": np.int32([1])},
    "k_scale is -1": {f"{KEYS}.k_scale": number(-1)},
    "has no k_scale, so only half": {f"{KEYS}.k_scale": None},
    "unlike other layers": {f"{KEYS}.k_scale": None, f"{ATTENTION}.v_proj.v_scale": None},
    "servers fuse the two": {f"{KEYS}.weight_scale_2": number(2**-11)},
    "looks inverted": {f"{OUT}.weight_scale_2": number(2**12)},
    "weight_scale_2 is -1": {f"{OUT}.weight_scale_2": number(-1)},
    "holds -1 at [0, 0]": {f"{OUT}.weight_scale": np.full((32, 2), -1, E4M3)},
    "but the config says nvfp4": {"model.layers.2.self_attn.o_proj.weight": noise(32, 32)},
    "holds NaN at [1]": {"table": np.float64([1, np.nan])},
}


@pytest.mark.parametrize("message", FAULTS)
def test_every_command_reports_what_check_calls_an_error(tmp_path, message):
    tensors, config = calibrated()
    source = save(tmp_path / "source", changed(tensors, FAULTS[message]), config)

    reports = [
        checkpoint.dequantize(source, tmp_path / "plain"),
        checkpoint.quantize(source, tmp_path / "fp8", "fp8"),
        checkpoint.convert(source, tmp_path / "converted", CT),
    ]

    assert message in errors(source)[0]
    for report in reports:
        assert any(errors(source)[0] in warning for warning in report.warnings)
    scales = [v for name, v in load(tmp_path / "converted").items() if "global_scale" in name]
    assert np.isfinite(scales).all()


def test_a_global_scale_without_a_reciprocal_stops_convert(tmp_path):
    tensors, config = calibrated()
    source = save(tmp_path / "source", tensors | {f"{OUT}.weight_scale_2": number(0)}, config)

    with pytest.raises(CheckpointError, match="has the global scale 0"):
        checkpoint.convert(source, tmp_path / "out", CT)


def test_compressed_tensors_needs_the_scales_that_its_config_declares(tmp_path):
    checkpoint.convert(save(tmp_path / "source", *calibrated()), tmp_path / "out", CT)
    lost = ("k_scale", "v_scale", f"{OUT}.input_global_scale")
    tensors = {n: v for n, v in load(tmp_path / "out").items() if not n.endswith(lost)}

    inputs, cache = errors(save(tmp_path / "out", tensors))

    assert inputs.startswith(f"{OUT}.weight has no input_global_scale")
    assert "there is no k_scale" in cache


@pytest.mark.parametrize(("value", "message"), [(64, "looks inverted"), (0.5, "differs from")])
def test_a_doubtful_input_scale_is_a_warning(tmp_path, value, message):
    tensors, config = calibrated()
    tensors[f"{ATTENTION}.v_proj.input_scale"] = number(value)

    (finding,) = checkpoint.check(save(tmp_path, tensors, config)).findings

    assert (finding.severity, finding.message.startswith(message)) == ("warning", True)


def test_a_cache_that_modelopt_only_casts_needs_no_scales(tmp_path):
    tensors, config = calibrated()
    tensors = {n: v for n, v in tensors.items() if not n.endswith(("k_scale", "v_scale"))}

    assert checkpoint.check(save(tmp_path, tensors, config)).findings == ()


@pytest.mark.parametrize(
    ("module", "is_sound"),
    [
        ("model.layers.0.self_attn.indexer.weights_proj", True),
        ("model.layers.2.self_attn.o_proj", True),
        ("mtp.layers.0.self_attn.o_proj", True),
        ("model.layers.1.self_attn.indexer.wk", False),
        ("model.layers.1.mlp.down_proj", False),
    ],
)
def test_layers_that_releases_leave_plain_without_listing_them(tmp_path, module, is_sound):
    tensors = {f"{module}.weight": noise(128, 128)}
    for name in ("model.layers.0.self_attn.o_proj", "model.layers.0.self_attn.indexer.wk"):
        tensors[f"{name}.weight"] = noise(128, 128, dtype=E4M3)
        tensors[f"{name}.weight_scale_inv"] = number([[0.5]])
    declared = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"num_hidden_layers": 2, "quantization_config": declared}

    assert checkpoint.check(save(tmp_path, tensors, config)).ok == is_sound


def test_a_dequantized_model_has_only_its_weights(tmp_path):
    source = save(tmp_path / "source", *calibrated())

    report = checkpoint.dequantize(source, tmp_path / "plain")
    checkpoint.convert(source, tmp_path / "converted", CT)

    assert all(name.endswith(".weight") for name in load(tmp_path / "plain"))
    assert {f"{KEYS}.k_scale", f"{KEYS}.input_scale"} <= {*report.dropped}
    assert checkpoint.check(tmp_path / "plain", source).findings == ()
    assert checkpoint.check(tmp_path / "converted", source).findings == ()


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("dialect", [CT, "modelopt", "fp8", "mxfp8"])
def test_the_caches_scales_are_compared_under_any_name_and_shape(tmp_path, dialect, is_declared):
    tensors, config = calibrated()
    if not is_declared:
        del config["quantization_config"]["kv_cache_quant_algo"]
    first, second, out = save(tmp_path / "a", tensors, config), tmp_path / "b", tmp_path / "out"
    checkpoint.convert(first, second, CT)

    checkpoint.convert(second, out, dialect)

    assert checkpoint.check(out, first).findings == checkpoint.check(out, second).findings == ()
    result = load(out)
    name = next(name for name in result if name.endswith(".v_scale"))
    save(out, result | {name: result[name] * 100})
    assert [f.tensor for f in checkpoint.check(out, first).findings] == [name]

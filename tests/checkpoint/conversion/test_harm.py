"""A job that knows of harm says so, briefly."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

from ferrule import CheckpointError, checkpoint
from tests.checkpoint.support import (
    BF16,
    E4M3,
    LLAMA,
    UP,
    Q,
    config_of,
    decode,
    entry_of,
    file_bytes,
    load,
    noise,
    save,
    snr,
)


def compared(tmp_path, values, original):
    folders = (save(tmp_path / n, {"table": v}) for n, v in (("a", values), ("b", original)))
    return checkpoint.check(*folders)


def test_ruined_weights_are_one_warning(tmp_path):
    tiny = {f"model.layers.{i}.mlp.up_proj.weight": noise(32, 32, size=1e-14) for i in range(30)}
    source = save(tmp_path / "source", {**tiny, Q: noise(32, 32)}, {**LLAMA, "dtype": "float16"})

    (warning,) = checkpoint.quantize(source, tmp_path / "out", "fp8").warnings

    assert not decode(load(tmp_path / "out"), UP).any()
    assert warning.startswith(f"{UP} is ruined in fp8")
    assert warning.endswith("29 more like it: model.layers.*.mlp.up_proj.weight)")


@pytest.mark.parametrize(("dtype", "is_ruined"), [("float16", True), ("bfloat16", False)])
def test_a_weight_that_vanishes_when_it_is_expanded(tmp_path, dtype, is_ruined):
    source = save(tmp_path / "source", {UP: noise(32, 32, size=1e-12), Q: noise(32, 32)}, LLAMA)
    assert not checkpoint.quantize(
        source, tmp_path / "mx", "mxfp8", loaders=["transformers"]
    ).warnings

    report = checkpoint.dequantize(tmp_path / "mx", tmp_path / "out", dtype)

    assert load(tmp_path / "out")[UP].any() != is_ruined
    assert [w.split()[0] for w in report.warnings] == ([UP] if is_ruined else [])


def test_warnings_with_no_pattern_are_few_and_all_counted(tmp_path):
    names = [f"{a}{b}.bias" for a in "abcdefghij" for b in "abcdefghij"]
    tensors = {Q: noise(32, 32), **dict.fromkeys(names, np.full(2, np.nan, BF16))}

    report = checkpoint.quantize(save(tmp_path / "source", tensors, LLAMA), tmp_path / "out", "fp8")

    assert len(report.warnings) == 21
    assert report.warnings[-1].endswith("(and 79 more of this kind)")


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8, np.bool_])
def test_one_wrong_integer_or_flag_fails(tmp_path, dtype):
    original = np.ones((3, 1000), dtype)
    if dtype == np.int64:
        original <<= 62  # Beyond what float64 tells apart.
    assert entry_of(compared(tmp_path, original, original), "table").snr_db == np.inf
    values = original.copy()
    values[2, 7] ^= True

    report = compared(tmp_path, values, original)

    assert [str(f) for f in report.findings] == [
        "table differs from the original in 1 of its values"
    ]
    assert not report.ok
    assert entry_of(report, "table").snr_db < np.inf


@pytest.mark.parametrize("before", [np.float64, BF16])
@pytest.mark.parametrize("after", [np.float64, np.float32, E4M3, ml_dtypes.float8_e5m2])
def test_floats_of_any_width_are_measured(tmp_path, before, after):
    original = noise(8, 50, size=1, dtype=before)
    values = (original.astype(np.float64) * 1.1).astype(after)

    report = compared(tmp_path, values, original)

    assert report.ok
    expected = snr(original, values.astype(np.float64))
    assert entry_of(report, "table").snr_db == pytest.approx(expected)
    assert not compared(tmp_path, values[::-1], original).ok


def test_complex_values_are_compared_in_both_parts(tmp_path):
    original = np.full(4, 1 + 1j, np.complex64)

    assert compared(tmp_path, original, original).ok
    assert not compared(tmp_path, original.conj(), original).ok


@pytest.mark.parametrize(("label", "count"), [("F4", 6), ("F6_E2M3", 4)])
def test_packed_types_are_compared_by_their_bytes(tmp_path, label, count):
    header = {"table": {"dtype": label, "shape": [count], "data_offsets": [0, 3]}}
    one, other = tmp_path / "one.safetensors", tmp_path / "other.safetensors"
    one.write_bytes(file_bytes(header, b"abc"))
    other.write_bytes(file_bytes(header, b"abd"))

    assert checkpoint.check(one, one).tensors[0].snr_db == np.inf
    assert "in 1 of its bytes" in str(checkpoint.check(one, other).findings[0])
    assert not checkpoint.check(one, save(tmp_path / "wide", {"table": noise(count)})).ok


def test_a_quantized_weight_is_compared_with_a_float64_original(tmp_path):
    source = save(tmp_path / "source", {Q: noise(32, 32)}, LLAMA)
    expected = checkpoint.quantize(source, tmp_path / "out", "mxfp4").snr_db
    wide = save(tmp_path / "wide", {Q: noise(32, 32).astype(np.float64)}, LLAMA)

    assert checkpoint.check(tmp_path / "out", wide).tensors[0].snr_db == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize(
    ("value", "original", "is_ok"),
    [(-np.inf, -np.inf, True), (np.inf, 2, False), (0, -np.inf, False), (np.nan, 2, False)],
)
def test_an_infinity_must_be_the_originals(tmp_path, dtype, value, original, is_ok):
    report = compared(tmp_path, np.array([1, value], dtype), np.array([1, original], dtype))

    assert report.ok == is_ok
    assert all("at [1]" in finding.message for finding in report.findings)


def test_the_page_has_no_more_cells_than_tensors(tmp_path):
    tensors = {f"model.layers.{i}.block_{i}.weight": noise(2, 2) for i in range(200)}
    source = save(tmp_path / "source", tensors, LLAMA)

    heat_map = checkpoint.check(source, source).to_html().partition("<h2>Tensors")[0]

    assert heat_map.count("<td") == 200


@pytest.mark.parametrize(
    ("dialect", "pattern", "words"),
    [
        ("compressed-tensors", "re:(.*)*lm_head", None),
        ("compressed-tensors", r"re:(.|..?)*(.|..?)*\1\2[!?]", "quicker to match"),
        ("compressed-tensors", "re:((a{9999}){9999}){9999}", "repeat counts"),
        ("compressed-tensors", "re:(", "a regular expression"),
        ("modelopt", "*e" * 200, None),
        ("modelopt", "[" * 10**6, "characters long"),
    ],
    ids=range(6),
)
def test_a_hostile_pattern_is_matched_or_refused(tmp_path, dialect, pattern, words):
    source = save(tmp_path / "source", {f"model.layers.0.{'e' * 100}.weight": noise(32, 32)}, LLAMA)
    checkpoint.quantize(source, tmp_path / "out", "nvfp4", dialect=dialect)
    config = config_of(tmp_path / "out")
    config["quantization_config"]["ignore"] += [pattern]
    (tmp_path / "out/config.json").write_text(json.dumps(config))

    if words is None:
        assert checkpoint.check(tmp_path / "out").ok
    else:
        with pytest.raises(CheckpointError, match=rf"out/config\.json.*the pattern .*{words}"):
            checkpoint.check(tmp_path / "out")


def test_many_patterns_match_as_each_does_alone(tmp_path):
    modules = [f"model.layers.{i}.mlp.experts.{e}.up_proj" for i in range(40) for e in range(40)]
    patterns = [rf".*layers\.{i}\.self_attn.*" for i in range(1000)]
    patterns += [r"(m)odel\.layers\.3\.|x", r".*s\.(\d)\1\.mlp", r"(?i)MODEL\.layers\.5\.", "Model"]
    dense = {m for m in modules if any(re.match(p, m) for p in patterns[-4:])}
    tensors = {f"{m}.weight": np.ones((1, 2), BF16 if m in dense else E4M3) for m in modules}
    tensors |= {f"{m}.weight_scale": np.ones(1, np.float32) for m in modules if m not in dense}
    weights = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    quantization = {
        "quant_method": "compressed-tensors",
        "config_groups": {"g": {"targets": ["Linear"], "weights": weights}},
        "ignore": [f"re:{pattern}" for pattern in patterns],
    }
    source = save(tmp_path / "source", tensors, {"quantization_config": quantization})

    assert len(dense) == 200
    assert checkpoint.check(source).findings == ()

"""`dequantize` and `convert`, on checkpoints as other tools write them."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from ferrule import CheckpointError, DTypeError, checkpoint
from ferrule.checkpoint.model import tiles
from tests.checkpoint.support import (
    BF16,
    E4M3,
    LLAMA,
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
    without_history,
)

CT = "compressed-tensors"
WRITTEN = [
    *((r, CT) for r in RECIPES),
    ("fp8-block", "fp8"),
    ("mxfp8", "mxfp8"),
    ("nvfp4", "modelopt"),
]
EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"
INPUT_SCALE = UP.replace("weight", "input_scale")


def fp8_config(block=(128, 128), **more):
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": block, **more}}


def quantized(tmp_path, recipe, dialect=CT):
    source = save(tmp_path / "original", layer(), LLAMA)
    checkpoint.quantize(source, tmp_path / "quantized", recipe, dialect=dialect)
    return tmp_path / "quantized"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(("recipe", "dialect"), WRITTEN)
@pytest.mark.parametrize("has_config", [True, False])
def test_dequantize_finds_the_dialect_and_scales_in_other_shards(
    tmp_path, out, recipe, dialect, has_config
):
    folder = quantized(tmp_path, recipe, dialect)
    tensors = load(folder)
    source = save(tmp_path / "s", dict(sorted(tensors.items())), config_of(folder), shards=4)
    if not has_config:
        (source / "config.json").unlink()

    checkpoint.dequantize(source, out)

    written = load(out)
    assert written.keys() == layer().keys()
    for name, values in written.items():
        assert values.tobytes() == decode(tensors, name).astype(BF16).tobytes()
    assert config_of(out) == LLAMA if has_config else not (out / "config.json").exists()
    assert checkpoint.open(source).dialect == dialect


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_dequantize_to_another_dtype_tells_the_config(tmp_path, out, dtype):
    source = quantized(tmp_path, "nvfp4")
    checkpoint.dequantize(source, out, dtype)

    assert load(out)[Q].tobytes() == decode(load(source), Q).astype(dtype).tobytes()
    assert config_of(out)["dtype"] == dtype


@pytest.mark.parametrize(
    ("shape", "block"), [((192, 576), (128, 128)), ((96, 100), (64, 32)), ((5, 300), (1, 128))]
)
@pytest.mark.parametrize("element", [E4M3, ml_dtypes.float8_e5m2])
def test_the_block_size_comes_from_the_config(tmp_path, out, monkeypatch, shape, block, element):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 256)
    grid = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    tensors = {UP: noise(*shape, size=50, dtype=element), f"{UP}_scale_inv": abs(noise(*grid))}
    source = save(tmp_path / "source", tensors, fp8_config(block))

    checkpoint.dequantize(source, out)

    expected = decode(tensors, UP, block)
    assert load(out)[UP].tobytes() == expected.astype(BF16).tobytes()
    if block != (64, 32):
        np.testing.assert_array_equal(checkpoint.open(source)[UP].dequantize("float32"), expected)


def test_a_scale_counts_even_where_the_config_calls_the_module_unquantized(tmp_path, out):
    tensors = {UP: np.full((2, 2), 448, E4M3), f"{UP}_scale_inv": np.float32([[2**-9]])}
    source = save(tmp_path / "source", tensors, fp8_config(modules_to_not_convert=["up_proj"]))

    report = checkpoint.dequantize(source, out)

    assert (load(out)[UP] == 0.875).all()
    assert "calls it unquantized" in report.warnings[0]


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        ("nvfp4", {f"{Q}_global_scale": None}, f"missing its global scale, {Q}_global_scale"),
        ("mxfp8", {f"{Q}_scale": None}, f"missing its scale, {Q}_scale"),
        ("mxfp8", {Q: None}, f"{Q}_scale is a scale with no quantized weight"),
        ("mxfp8", {Q: noise(128, 128)}, f"{Q}_scale is a scale with no quantized weight"),
        ("mxfp8", {f"{Q}_scale": np.ones((4, 128), np.uint8)}, r"needs uint8 of shape \[128, 4\]"),
        ("mxfp8", {f"{Q}_scale": np.full((128, 4), 255, np.uint8)}, f"{Q} holds NaN"),
        ("mxfp4", {Q: noise(128, 128)}, "both hold the same weight"),
        ("fp8", {f"{Q}_zero_point": np.ones(1, E4M3)}, "depends on .*weight_zero_point"),
        ("fp8", {Q.replace("weight", "pre_quant_scale"): noise(128)}, "depends on .*pre_quant"),
    ],
)
@pytest.mark.parametrize("job", ["dequantize", "convert", "quantize"])
def test_values_that_cannot_be_known_are_refused(tmp_path, out, job, recipe, change, message):
    folder = quantized(tmp_path, recipe)
    tensors = {name: t for name, t in {**load(folder), **change}.items() if t is not None}
    source = save(tmp_path / "source", tensors, config_of(folder))

    with pytest.raises(CheckpointError, match=message):
        getattr(checkpoint, job)(source, out, *[] if job == "dequantize" else ["mxfp8"])

    assert not out.exists()


def test_values_beyond_float16_and_needless_jobs_are_refused(tmp_path, out):
    tensors = {UP: np.full((2, 2), 448, E4M3), f"{UP}_scale_inv": np.float32([[1000]])}
    source, plain = save(tmp_path / "source", tensors), save(tmp_path / "plain", layer())

    with pytest.raises(CheckpointError, match=r"448000 at \[0, 0\].*out of range for float16"):
        checkpoint.dequantize(source, out, "float16")
    with pytest.raises(DTypeError, match="but got int8"):
        checkpoint.dequantize(source, out, "int8")
    with pytest.raises(CheckpointError, match="has no quantized weights"):
        checkpoint.convert(plain, out, "fp8")


@pytest.mark.parametrize("job", ["dequantize", "convert"])
def test_no_tensor_goes_missing_without_a_word(tmp_path, out, job):
    tensors = {
        UP: noise(32, 32, size=9, dtype=E4M3),
        f"{UP}_scale": np.array(0.5, np.float32),
        INPUT_SCALE: np.array(0.25, np.float32),
        "model.layers.0.self_attn.k_scale": np.array(2, np.float32),
        "mystery": np.arange(5),
    }
    source = save(tmp_path / "source", tensors, fp8_config(None, activation_scheme="static"))

    report = getattr(checkpoint, job)(source, out, *[] if job == "dequantize" else [CT])

    assert report.dropped == ((INPUT_SCALE,) if job == "dequantize" else ())
    assert {"mystery", "model.layers.0.self_attn.k_scale"} <= load(out).keys()


@pytest.mark.parametrize(("recipe", "dialect"), [("fp8-block", "fp8"), ("mxfp8", "mxfp8")])
def test_fp8_goes_to_another_dialect_and_back_byte_for_byte(tmp_path, out, recipe, dialect):
    source = quantized(tmp_path, recipe)

    report = checkpoint.convert(source, out, dialect)
    checkpoint.convert(out, tmp_path / "back", CT)

    before, after = load(source), load(out)
    assert after[Q].tobytes() == before[Q].tobytes()
    assert after[f"{Q}_scale_inv"].tobytes() == before[f"{Q}_scale"].tobytes()
    assert entry_of(report, Q).changed == 0
    assert without_history(contents(tmp_path / "back")) == without_history(contents(source))


@pytest.mark.parametrize(
    ("written", "dialect"), [*itertools.product(WRITTEN, [CT, "fp8", "mxfp8", "modelopt"])]
)
def test_every_conversion_counts_the_values_that_change(tmp_path, out, written, dialect):
    source = quantized(tmp_path, *written)

    report = checkpoint.convert(source, out, dialect)

    for name in (Q, K, V, UP):
        changed = np.count_nonzero(decode(load(source), name) != decode(load(out), name))
        assert entry_of(report, name).changed == changed
    assert checkpoint.check(out, tmp_path / "original").findings == ()


@pytest.mark.parametrize(
    ("recipe", "dialect", "keeps_codes"),
    [
        ("fp8", "fp8", True),
        ("mxfp4", "modelopt", True),
        ("mxfp4", "mxfp8", False),
        ("mxfp4", "fp8", False),
    ],
)
def test_a_format_that_can_hold_the_values_gets_them_exactly(
    tmp_path, out, recipe, dialect, keeps_codes
):
    source = quantized(tmp_path, recipe)
    checkpoint.convert(source, out, dialect)

    before, after = load(source), load(out)
    for name in (Q, K, V, UP):
        np.testing.assert_array_equal(decode(after, name), decode(before, name))
    assert (after[Q].tobytes() == before.get(f"{Q}_packed", before.get(Q)).tobytes()) == keeps_codes


def test_block_fp8_with_powers_of_two_keeps_its_codes_as_mxfp8(tmp_path, out):
    scales = np.float32([[2**-9, 2**-3], [0.3, 2**-20]])
    tensors = {UP: noise(256, 256, size=60, dtype=E4M3), f"{UP}_scale_inv": scales}

    report = checkpoint.convert(save(tmp_path / "source", tensors, fp8_config()), out, "mxfp8")

    differs = decode(load(out), UP) != decode(tensors, UP)
    assert load(out)[UP][:128].tobytes() == tensors[UP][:128].tobytes()
    assert differs.sum() == differs[128:, :128].sum() == entry_of(report, UP).changed > 0


def test_mxfp4_blocks_too_small_for_their_fp8_tile_are_counted(tmp_path, out):
    # Beside 6 * 2^0, the least that E4M3 reaches is 2^-15, and 1 * 2^-17 is lost.
    codes = np.uint8([[0x77] * 16 + [0x22] * 16])
    tensors = {f"{UP}_packed": codes, f"{UP}_scale": np.uint8([[127, 110]])}

    report = checkpoint.convert(save(tmp_path / "source", tensors), out, "fp8")

    assert entry_of(report, UP).changed == 32
    assert (decode(load(out), UP)[0, :32] == 6).all()


@pytest.mark.parametrize(("divisor", "is_exact"), [(3584, False), (2048, True)])
def test_nvfp4_keeps_its_bytes_and_says_when_the_scale_does_not_invert(
    tmp_path, out, divisor, is_exact
):
    tensors = {
        f"{UP}_packed": np.arange(256, dtype=np.uint8).reshape(4, 64),
        f"{UP}_scale": np.arange(80, 112, dtype=np.uint8).view(E4M3).reshape(4, 8),
        f"{UP}_global_scale": np.float32([divisor]),
        UP.replace("weight", "input_global_scale"): np.float32([8]),
    }

    report = checkpoint.convert(save(tmp_path / "source", tensors), out, "modelopt")

    after = load(out)
    assert after[UP].tobytes() == tensors[f"{UP}_packed"].tobytes()
    assert after[f"{UP}_scale"].tobytes() == tensors[f"{UP}_scale"].tobytes()
    assert (after[f"{UP}_scale_2"], after[INPUT_SCALE]) == (np.float32(1 / divisor), 1 / 8)
    assert config_of(out)["quantization_config"]["quant_algo"] == "NVFP4"
    assert any("does not invert exactly" in text for text in report.warnings) != is_exact


@pytest.mark.parametrize("shape", [(2, 64, 96), (3, 64, 64)])
@pytest.mark.parametrize("tile", [2, 1 << 20])
def test_gpt_oss_experts_are_transposed_and_come_back_exactly(
    tmp_path, out, monkeypatch, shape, tile
):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", tile)
    experts = np.random.default_rng(0).choice([0, 0.5, -1, 1.5, 2, -3, 4, -6], shape).astype(BF16)
    source = save(
        tmp_path / "source", {EXPERTS: experts, Q: noise(32, 32)}, {"model_type": "gpt_oss"}
    )

    checkpoint.quantize(source, out, "mxfp4", dialect="mxfp4")
    checkpoint.dequantize(out, tmp_path / "back")
    checkpoint.convert(out, tmp_path / "same", "mxfp4")

    written = load(out)
    assert written[f"{EXPERTS}_blocks"].shape == (shape[0], shape[2], 2, 16)
    assert written[f"{EXPERTS}_scales"].shape == (shape[0], shape[2], 2)
    np.testing.assert_array_equal(decode(written, EXPERTS), experts)
    np.testing.assert_array_equal(load(tmp_path / "back")[EXPERTS], experts)
    assert without_history(contents(tmp_path / "same")) == without_history(contents(out))
    assert checkpoint.check(out, source).findings == ()
    with pytest.raises(CheckpointError, match="holds only single matrices"):
        checkpoint.convert(out, tmp_path / "other", "fp8")

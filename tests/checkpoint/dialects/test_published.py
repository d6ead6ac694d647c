"""Checkpoints as other tools write them, built here element by element from their conventions."""

import itertools
import json

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule import checkpoint
from ferrule.checkpoint.model import tiles
from tests.checkpoint.support import E4M3, config_of, decode, load, noise, save, save_file

E8M0 = ml_dtypes.float8_e8m0fnu
FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
MODULE = "model.layers.0.mlp.down_proj"
WEIGHT = f"{MODULE}.weight"
OTHER = "model.layers.0.self_attn.o_proj"
STACK = "model.layers.0.mlp.experts.gate_up_proj"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}


def blocks(shape, size, element="fp4", scale=E4M3):
    """Random codes and block scales, and the values that they stand for."""
    random = np.random.default_rng(sum(shape))
    scales = random.uniform(0.1, 9, (*shape[:-1], shape[-1] // size)).astype(scale)
    if element == "fp4":
        codes = random.integers(0, 16, shape, np.uint8)
        values = FP4[codes]
    else:
        codes = noise(*shape, size=9, dtype=E4M3)
        values = codes.astype(np.float32)
    return codes, scales, values * scales.astype(np.float32).repeat(size, -1)


def words(codes, bits, dtype=np.uint8):
    """Packs the last axis, with the first code in the lowest bits."""
    count = 8 * np.dtype(dtype).itemsize // bits
    parts = codes.view(np.uint8).astype(np.uint64)
    return sum(parts[..., i::count] << (bits * i) for i in range(count)).astype(dtype)


def swizzle(scales):
    """By the offsets in cuBLAS's manual."""
    rows, columns = -(-len(scales) // 128) * 128, -(-scales.shape[1] // 4) * 4
    flat = np.zeros(rows * columns, np.uint8)
    r, c = np.indices(scales.shape)
    tile = r // 128 * (columns // 4) + c // 4
    flat[512 * tile + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scales.view(np.uint8)
    return flat.view(scales.dtype).reshape(rows, columns)


def marker(**options):
    return {f"{MODULE}.comfy_quant": np.frombuffer(json.dumps(options).encode(), np.uint8)}


def write(folder, tensors, config=None, header=None, files=None, name="model.safetensors"):
    folder.mkdir()
    save_file(folder / name, tensors, {key: json.dumps(v) for key, v in (header or {}).items()})
    for file, content in {"config.json": config, **(files or {})}.items():
        if content:
            (folder / file).write_text(json.dumps(content))
    return folder


def nvfp4(shape, *, high_first=False, swizzled=False):
    codes, scales, values = blocks(shape, 16)
    first, second = codes[:, ::2], codes[:, 1::2]
    tensors = {
        WEIGHT: 16 * first + second if high_first else first + 16 * second,
        f"{WEIGHT}_scale": swizzle(scales) if swizzled else scales,
        f"{WEIGHT}_scale_2": np.array(0.125, np.float32),
    }
    return tensors, {WEIGHT: values / 8}


def fp8(module, scale, number=np.float32(0.25)):  # noqa: B008
    codes = noise(128, 128, size=9, dtype=E4M3)
    tensors = {f"{module}.weight": codes, f"{module}.{scale}": np.asarray(number)}
    return tensors, {f"{module}.weight": codes.astype(np.float32) / 4}


def comfy_nvfp4(folder):
    tensors, truth = nvfp4((272, 96), high_first=True, swizzled=True)
    return write(folder, tensors | marker(format="nvfp4")), truth


def comfy_nvfp4_in_header(folder):
    tensors, truth = nvfp4((128, 64), high_first=True, swizzled=True)
    layers = {MODULE.removeprefix("model."): {"format": "nvfp4"}}
    return write(folder, tensors, header={"_quantization_metadata": {"layers": layers}}), truth


def comfy_mxfp8(folder):
    codes, scales, values = blocks((160, 192), 32, "fp8", E8M0)
    tensors = {WEIGHT: codes, f"{WEIGHT}_scale": swizzle(scales).view(np.uint8)}
    return write(folder, tensors | marker(format="mxfp8")), {WEIGHT: values}


def comfy_fp8(folder):
    tensors, truth = fp8(MODULE, "weight_scale")
    return write(folder, tensors | marker(format="float8_e4m3fn")), truth


def comfy_older_fp8(folder):
    tensors, truth = fp8(MODULE, "scale_weight")
    tensors |= {f"{MODULE}.scale_input": np.float32([1]), "model.scaled_fp8": np.zeros(2, E4M3)}
    return write(folder, tensors), truth


def deepseek_v4(folder):
    tensors, truth = fp8("layers.0.attn.wq_a", "scale", np.full((1, 1), 0.25, E8M0))
    codes, scales, values = blocks((128, 256), 32, scale=E8M0)
    expert = "layers.0.ffn.experts.3.w2"
    tensors |= {f"{expert}.weight": words(codes, 4).view(np.int8), f"{expert}.scale": scales}
    declared = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    config = {"expert_dtype": "fp4", "quantization_config": declared}
    return write(folder, tensors, config), truth | {f"{expert}.weight": values}


def mistral(folder):
    module = "layers.0.attention.wq"
    tensors, truth = fp8(module, "qscale_weight", ml_dtypes.bfloat16(0.25))
    tensors[f"{module}.qscale_act"] = np.array(0.5, ml_dtypes.bfloat16)
    params = {"dim": 128, "quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
    files = {"params.json": params}
    return write(folder, tensors, files=files, name="consolidated.safetensors"), truth


def modelopt_mixed(folder):
    tensors, truth = nvfp4((32, 64))
    more, more_truth = fp8(OTHER, "weight_scale_inv", np.float32([[0.25]]))
    plain = {"model.layers.1.self_attn.o_proj.weight": noise(32, 32)}
    layers = {"model.layers.0.mlp": {"quant_algo": "W4A16_NVFP4"}, OTHER: {"quant_algo": "FP8_PB"}}
    declared = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    files = {"hf_quant_config.json": declared}
    return write(folder, tensors | more | plain, files=files), truth | more_truth | plain


def modelopt_stacked_nvfp4(folder):
    codes, scales, values = blocks((3, 48, 96), 16)
    tensors = {
        STACK: words(codes, 4).swapaxes(1, 2),
        f"{STACK}_weight_scale": scales.swapaxes(1, 2),
        f"{STACK}_weight_scale_2": np.array(0.5, np.float32),
    }
    config = {"model_type": "gpt_oss", "quantization_config": MODELOPT}
    return write(folder, tensors, config), {STACK: values.swapaxes(1, 2) / 2}


def modelopt_stacked_fp8_channel(folder):
    codes, scales = noise(2, 64, 64, size=9, dtype=E4M3), np.abs(noise(2, 64, dtype=np.float32))
    declared = {**MODELOPT, "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    config = {"model_type": "llama4", "quantization_config": declared}
    truth = {STACK: codes.astype(np.float32) * scales[:, None, :]}
    return write(folder, {STACK: codes, f"{STACK}_weight_scale": scales}, config), truth


def modelopt_single_file_swizzled(folder):
    tensors, truth = nvfp4((144, 64), swizzled=True)
    return write(folder, tensors, header={"quantization_config": MODELOPT}), truth


def modelopt_single_file_compact(folder):
    tensors, truth = nvfp4((144, 64))
    return write(folder, tensors, header={"quantization_config": MODELOPT}), truth


def modelopt_single_file_as_told(folder):
    tensors, truth = nvfp4((128, 128), swizzled=True)
    config = {"quantization_config": {"quant_method": "modelopt", "scale_layout": "swizzled"}}
    return write(folder, tensors, config, {"quantization_config": MODELOPT}), truth


def gpt_oss_original(folder):
    codes, scales, values = blocks((2, 48, 96), 32, scale=E8M0)
    name = "block.0.mlp.mlp1_weight"
    tensors = {
        f"{name}.blocks": words(codes, 4).reshape(2, 48, 3, 16),
        f"{name}.scales": scales.view(np.uint8),
    }
    return write(folder, tensors, {"num_experts": 2}), {name: values}


def mlx(folder):
    modes = {
        MODULE: ("mxfp4", 4, 32, blocks((32, 64), 32, scale=E8M0)),
        OTHER: ("mxfp8", 8, 32, blocks((32, 96), 32, "fp8", E8M0)),
        "model.embed_tokens": ("nvfp4", 4, 16, blocks((40, 32), 16)),
    }
    tensors, truth, declared = {}, {}, {"mode": "mxfp4", "bits": 4, "group_size": 32}
    for module, (mode, bits, size, (codes, scales, values)) in modes.items():
        tensors[f"{module}.weight"] = words(codes, bits, np.uint32)
        tensors[f"{module}.scales"] = scales.view(np.uint8)
        truth[f"{module}.weight"] = values
        if module != MODULE:
            declared[module] = {"mode": mode, "bits": bits, "group_size": size}
    config = {"vocab_size": 40, "quantization": declared, "quantization_config": declared}
    return write(folder, tensors, config), truth


def mlx_with_global_scale(folder):
    codes, scales, values = blocks((2, 16, 32), 16)
    module = "model.layers.0.mlp.switch_mlp.up_proj"
    tensors = {
        f"{module}.weight": words(codes, 4, np.uint32),
        f"{module}.scales": scales.view(np.uint8),
        f"{module}.global_scale": np.float32([6 * 448 / 4] * 2),
    }
    config = {"quantization": {"mode": "nvfp4", "bits": 4, "group_size": 16}}
    return write(folder, tensors, config), {f"{module}.weight": values / 4}


def nested_config(folder):
    tensors, truth = fp8(MODULE, "weight_scale_inv", np.full((2, 2), 0.25, np.float32))
    declared = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}}
    return write(folder, tensors, {"thinker_config": {"llm_config": declared}}), truth


MATRICES = [
    *(comfy_nvfp4, comfy_nvfp4_in_header, comfy_mxfp8, comfy_fp8, comfy_older_fp8, deepseek_v4),
    *(mistral, modelopt_mixed, modelopt_single_file_swizzled, modelopt_single_file_compact),
    *(modelopt_single_file_as_told, mlx, nested_config),
]
STACKS = [
    *(modelopt_stacked_nvfp4, modelopt_stacked_fp8_channel),
    *(gpt_oss_original, mlx_with_global_scale),
]


@pytest.mark.parametrize(("form", "tile"), [*itertools.product(MATRICES + STACKS, [400, None])])
def test_dequantize_gives_the_values_and_nothing_else(tmp_path, monkeypatch, form, tile):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", tile or tiles.TILE_ELEMENTS)
    source, truth = form(tmp_path / "source")

    checkpoint.dequantize(source, tmp_path / "out", "float32")

    result = load(tmp_path / "out")
    assert result.keys() == truth.keys()
    for name, values in truth.items():
        np.testing.assert_array_equal(result[name], values)
    for path in (tmp_path / "out").glob("*.json"):
        assert '"quantization' not in path.read_text()
        assert "expert_dtype" not in path.read_text()


@pytest.mark.parametrize("form", MATRICES + STACKS)
def test_check_passes_it_and_finds_it_equal_to_its_values(tmp_path, form):
    source, truth = form(tmp_path / "source")

    report = checkpoint.check(source, save(tmp_path / "plain", truth))

    assert [str(finding) for finding in report.findings if finding.severity == "error"] == []
    assert {tensor.snr_db for tensor in report.tensors} == {np.inf}


# A Quantized has one global scale, and the last of the stacks has one for each expert.
@pytest.mark.parametrize("form", MATRICES + STACKS[:-1])
def test_open_gives_the_values(tmp_path, form):
    source, truth = form(tmp_path / "source")

    for name, q in checkpoint.open(source).items():
        values = q.dequantize("float32") if isinstance(q, ferrule.Quantized) else q
        expected = truth[name].swapaxes(1, 2) if name == STACK else truth[name]
        np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("form", MATRICES)
def test_convert_keeps_the_values(tmp_path, form):
    source, truth = form(tmp_path / "source")

    checkpoint.convert(source, tmp_path / "out", "compressed-tensors")

    result, tile = load(tmp_path / "out"), (64, 64) if form is nested_config else (128, 128)
    for name, values in truth.items():
        np.testing.assert_array_equal(decode(result, name, tile), values)
    assert "quantization" not in config_of(tmp_path / "out")


def test_the_order_of_nibbles_is_said_to_be_assumed_only_where_it_is(tmp_path):
    marked, unmarked = comfy_nvfp4(tmp_path / "a")[0], comfy_nvfp4_in_header(tmp_path / "b")[0]

    assert checkpoint.dequantize(marked, tmp_path / "c").warnings == ()
    assert "high nibble first" in checkpoint.dequantize(unmarked, tmp_path / "d").warnings[0]
    assert "high nibble first" in checkpoint.check(unmarked).findings[0].message


BYTES, WORDS = np.ones((128, 64), np.uint8), np.ones((128, 16), np.uint32)
AFFINE = {WEIGHT: WORDS, f"{MODULE}.scales": noise(128, 2), f"{MODULE}.biases": noise(128, 2)}
FP4_FILE = nvfp4((128, 128))[0]
UNKNOWN = {
    "does not record whether": (FP4_FILE, None, {"quantization_config": MODELOPT}),
    "nvfp4 with convrot": (FP4_FILE | marker(format="nvfp4", convrot=True),),
    "marked as int8_tensorwise": (FP4_FILE | marker(format="int8_tensorwise"),),
    "MLX's affine mode": (AFFINE, {"quantization": {"bits": 4, "group_size": 64}}),
    "uint32 beside": (AFFINE,),
    "GPTQ": ({f"{MODULE}.qweight": WORDS.view(np.int32), f"{MODULE}.scales": noise(1, 16)},),
    "bitsandbytes": ({WEIGHT: BYTES, f"{WEIGHT}.quant_map": noise(16)},),
    "int8 beside": ({WEIGHT: BYTES.view(np.int8), f"{MODULE}.scale": noise(128)},),
    "different quantization configs": (
        FP4_FILE,
        {"a": {"quantization_config": MODELOPT}, "b": {"quantization_config": {"bits": 3}}},
    ),
}


@pytest.mark.parametrize("message", UNKNOWN)
def test_an_unknown_or_ambiguous_form_is_taken_for_no_other(tmp_path, message):
    tensors, *rest = UNKNOWN[message]
    source = write(tmp_path / "source", tensors | {f"{OTHER}.weight": noise(32, 32)}, *rest)

    with pytest.raises(ferrule.CheckpointError, match=message):
        checkpoint.quantize(source, tmp_path / "out", "fp8")
    with pytest.raises(ferrule.CheckpointError, match=message):
        checkpoint.dequantize(source, tmp_path / "out")


def test_a_scale_of_the_wrong_shape_is_not_blamed_for_its_type(tmp_path):
    tensors, _ = fp8(MODULE, "weight_scale_inv", np.ones((2, 1), np.float32))
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}

    finding = checkpoint.check(write(tmp_path / "source", tensors, config)).findings[0]

    assert finding.message.endswith("needs float32 of shape [1, 1]")


@pytest.mark.parametrize("leaves", [("lora_A", "lora_B"), ("lora_down", "lora_up")])
def test_a_lora_adapter_is_refused(tmp_path, leaves):
    source = save(
        tmp_path / "source", {f"{MODULE}.{leaf}.weight": noise(32, 32) for leaf in leaves}
    )

    with pytest.raises(ferrule.CheckpointError, match="is a LoRA adapter"):
        checkpoint.quantize(source, tmp_path / "out", "fp8")


def test_a_result_that_its_own_library_cannot_load_is_warned_of(tmp_path):
    source = save(
        tmp_path / "a", {WEIGHT: noise(32, 32)}, {"_class_name": "FluxTransformer2DModel"}
    )

    quantized = checkpoint.quantize(source, tmp_path / "b", "fp8")
    converted = checkpoint.convert(comfy_fp8(tmp_path / "c")[0], tmp_path / "d", "fp8")

    assert any("diffusers cannot load" in warning for warning in quantized.warnings)
    assert any("made for ComfyUI" in warning for warning in converted.warnings)


@pytest.mark.parametrize("leaves", [("to_q", "to_k", "to_v"), ("wq_a", "wkv_a_with_mqa")])
def test_fused_layers_of_diffusers_and_mistral_share_a_global_scale(tmp_path, leaves):
    names = [f"blocks.0.attn.{leaf}.weight" for leaf in leaves]
    source = save(tmp_path / "a", {name: noise(16, 16, size=3**i) for i, name in enumerate(names)})

    checkpoint.quantize(source, tmp_path / "b", "nvfp4")

    assert len({load(tmp_path / "b")[f"{name}_global_scale"].item() for name in names}) == 1


def test_a_marker_beside_a_plain_weight_is_an_error_and_is_not_copied(tmp_path):
    source = save(tmp_path / "source", {WEIGHT: noise(32, 32), **marker(format="nvfp4")})

    report = checkpoint.quantize(source, tmp_path / "out", "nvfp4", dialect="modelopt")

    assert report.dropped == (f"{MODULE}.comfy_quant",)
    assert not checkpoint.check(source).ok
    assert checkpoint.check(tmp_path / "out", source).ok


def test_llama_4_is_converted_expert_by_expert_with_its_input_scales(tmp_path):
    codes, scales, values = blocks((2, 64, 96), 16)
    tensors = {
        STACK: words(codes, 4).swapaxes(1, 2),
        f"{STACK}_weight_scale": scales.swapaxes(1, 2),
        f"{STACK}_weight_scale_2": np.array(0.5, np.float32),
        f"{STACK}_input_scale": np.float32([0.5, 0.25]),
    }
    source = save(
        tmp_path / "a", tensors, {"model_type": "llama4", "quantization_config": MODELOPT}
    )

    checkpoint.convert(source, tmp_path / "b", "compressed-tensors", servers_only=True)

    result, module = load(tmp_path / "b"), "model.layers.0.mlp.experts.1.up_proj"
    np.testing.assert_array_equal(decode(result, f"{module}.weight"), values[1, 32:] / 2)
    assert result[f"{module}.input_global_scale"] == 4


@pytest.mark.parametrize("layout", ["swizzled", "compact"])
def test_the_config_that_the_warning_spells_gives_the_low_nibble_first(tmp_path, layout):
    tensors, truth = nvfp4((128, 128), swizzled=layout == "swizzled")
    header = {"_quantization_metadata": {"layers": {MODULE: {"format": "nvfp4"}}}}
    source = write(tmp_path / "source", tensors, header=header)
    (warning,) = checkpoint.dequantize(source, tmp_path / "assumed").warnings
    config = warning[warning.index("{") : warning.rindex("}") + 1]
    (source / "config.json").write_text(config.replace("swizzled", layout))

    checkpoint.dequantize(source, tmp_path / "out", "float32")

    np.testing.assert_array_equal(load(tmp_path / "out")[WEIGHT], truth[WEIGHT])


@pytest.mark.parametrize(
    ("family", "name", "loads"),
    [
        ("qwen3_moe", "model.layers.0.mlp.switch_mlp.up_proj.weight", False),
        ("qwen3_5", "language_model.model.norm.weight", False),
        ("llama", "model.norm.weight", True),
    ],
)
def test_no_loader_is_claimed_for_what_mlx_has_rearranged(tmp_path, family, name, loads):
    tensors = {WEIGHT: noise(32, 32), name: noise(2, 32, 32) if "switch" in name else noise(32)}
    source, out = save(tmp_path / "source", {}, {"model_type": family}), tmp_path / "out"
    save_file(source / "model.safetensors", tensors, {"format": "mlx"})

    report = checkpoint.quantize(source, out, "nvfp4")

    expected = ("transformers", "vllm", "llama.cpp") if loads else ()
    assert report.loads_in == checkpoint.check(out).loads_in == expected
    if not loads:
        with pytest.raises(ferrule.CheckpointError, match="laid out for MLX, and not for vLLM"):
            checkpoint.quantize(source, tmp_path / "named", "nvfp4", loaders=["vllm"])


@pytest.mark.parametrize("form", [mistral, comfy_fp8])
def test_no_loader_is_claimed_for_another_librarys_names(tmp_path, form):
    source, _ = form(tmp_path / "source")
    (source / "config.json").write_text(json.dumps({"model_type": "mistral"}))

    assert checkpoint.convert(source, tmp_path / "out", "compressed-tensors").loads_in == ()


@pytest.mark.parametrize(
    ("leaf", "scale", "shape", "is_plain"),
    [
        ("mask", "scale", (128,), True),
        ("bias", "scale_attn", (), True),
        ("table", "logit_scale", (), True),
        ("position_ids", "layer_scale", (128,), True),
        ("table", "table_scale", (), False),
        ("table", "scales", (128,), False),
        ("packed", "scale", (), False),
        ("w", "absmax", (), False),
    ],
)
def test_a_buffer_of_integers_is_told_from_codes(tmp_path, leaf, scale, shape, is_plain):
    own = {f"{OTHER}.{leaf}": BYTES, f"{OTHER}.{scale}": np.ones(shape, np.float32)}
    source = save(tmp_path / "source", {WEIGHT: noise(32, 32), **own})

    assert checkpoint.check(source).ok == is_plain
    if is_plain:
        checkpoint.quantize(source, tmp_path / "out", "fp8")
        np.testing.assert_array_equal(load(tmp_path / "out")[f"{OTHER}.{leaf}"], BYTES)

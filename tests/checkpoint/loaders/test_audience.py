"""What `loaders` and `recipe_for` do to a result. The real loaders judge it in other files."""

import pytest

from ferrule import CheckpointError, checkpoint
from ferrule.cli import app
from tests.checkpoint.support import (
    EMBEDDING,
    LLAMA,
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

GATE_0, UP_0, DOWN_0 = (
    f"model.layers.0.mlp.experts.0.{n}_proj.weight" for n in ("gate", "up", "down")
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def dense(tmp_path):
    """Its k and v are half a block high."""
    return save(tmp_path / "dense", layer(), LLAMA)


@pytest.fixture
def mixture(tmp_path):
    names = (Q, K, V, GATE_0, UP_0, DOWN_0)
    tensors = {name: noise(128, 128, seed=i, size=0.01 * 2**i) for i, name in enumerate(names)}
    return save(tmp_path / "mixture", tensors, {**LLAMA, "model_type": "qwen3_moe"}, shards=2)


def formats(report, *names):
    return [entry_of(report, name).format_after for name in names]


def inputs(folder):
    groups = config_of(folder)["quantization_config"]["config_groups"].values()
    return [(group["input_activations"] or {}).get("strategy") for group in groups]


def warned(report, text):
    return any(text in warning for warning in report.warnings)


@pytest.mark.parametrize(("recipe", "strategy"), [("fp8", "tensor"), ("fp8-channel", "token")])
def test_only_the_experts_get_the_activations_that_vllm_needs(mixture, out, recipe, strategy):
    report = checkpoint.quantize(mixture, out, recipe)

    assert inputs(out) == [None, strategy]
    assert report.loads_in == ("transformers", "vllm")
    assert warned(report, "vLLM will quantize the activations of 3 layers")


def test_a_result_for_transformers_declares_no_activations(mixture, out):
    report = checkpoint.quantize(mixture, out, "fp8-channel", loaders=["transformers"])

    assert (inputs(out), report.warnings) == ([None], ())
    assert report.loads_in == ("transformers", "llama.cpp")


def test_convert_mends_what_check_finds(tmp_path, mixture, out):
    checkpoint.quantize(mixture, tmp_path / "first", "fp8-channel", loaders=["transformers"])
    unnamed = checkpoint.check(tmp_path / "first")
    (finding,) = checkpoint.check(tmp_path / "first", loaders=["vllm"]).findings

    checkpoint.convert(tmp_path / "first", out, "compressed-tensors", loaders=["vllm"])

    assert unnamed.ok and "only with quantized activations" in unnamed.fails_in["vllm"]
    assert (finding.severity, finding.kind) == ("error", "loader")
    assert checkpoint.check(out, loaders=["vllm", "transformers"]).findings == ()


def test_convert_keeps_activations_to_the_layers_that_had_them(tmp_path, mixture, out):
    checkpoint.quantize(mixture, tmp_path / "first", "fp8-channel")

    checkpoint.convert(tmp_path / "first", out, "compressed-tensors")

    assert inputs(out) == [None, "token"]


def test_scales_that_vllm_would_merge_are_pointed_out(tmp_path, mixture, out):
    checkpoint.quantize(mixture, tmp_path / "first", "fp8", loaders=["transformers"])

    report = checkpoint.convert(tmp_path / "first", out, "compressed-tensors")

    assert warned(report, "vLLM requantizes")
    (finding,) = checkpoint.check(out, loaders=["vllm"]).findings
    assert (finding.severity, finding.kind, finding.tensor) == ("warning", "fused", f"{UP_0}_scale")


def test_experts_get_another_format_only_for_transformers(tmp_path, mixture):
    default = checkpoint.quantize(mixture, tmp_path / "a", "nvfp4")
    named = checkpoint.quantize(mixture, tmp_path / "b", "nvfp4", loaders=["vllm"])
    checkpoint.quantize(mixture, tmp_path / "c", "nvfp4", servers_only=True)

    assert formats(default, Q, UP_0) == ["nvfp4", "mxfp4"]
    assert warned(default, "3 experts' weights get mxfp4 and not nvfp4")
    assert warned(default, "--for vllm") and warned(default, "Blackwell")
    assert (formats(named, Q, UP_0), named.warnings) == (["nvfp4", "nvfp4"], ())
    assert named.loads_in == ("vllm", "llama.cpp")
    assert without_history(contents(tmp_path / "b")) == without_history(contents(tmp_path / "c"))


def test_partial_blocks_leave_vllm_out_unless_it_is_named(tmp_path, dense):
    default = checkpoint.quantize(dense, tmp_path / "a", "fp8-block")
    named = checkpoint.quantize(dense, tmp_path / "b", "fp8-block", loaders=["vllm"])

    assert formats(default, Q, K, V, UP) == ["fp8-block"] * 4
    assert "vllm" not in default.loads_in and inputs(tmp_path / "a") == [None]
    assert warned(default, "vLLM would not load") and warned(default, "--for vllm")
    assert formats(named, Q, K, V, UP) == ["fp8-channel"] * 3 + ["fp8-block"]
    assert warned(named, "get fp8-channel and not fp8-block")


@pytest.mark.parametrize("dynamic", [False, True])
def test_fused_fp8_weights_share_a_scale_if_their_inputs_are_quantized(mixture, out, dynamic):
    checkpoint.quantize(mixture, out, "fp8", dynamic_activations=dynamic)

    before, after = load(mixture), load(out)
    scale = {name: float(after[f"{name}_scale"][0]) for name in before}
    assert scale[GATE_0] == scale[UP_0] != scale[DOWN_0]
    assert len({scale[Q], scale[K], scale[V]}) == (1 if dynamic else 3)
    assert all(snr(values, decode(after, name)) > 31 for name, values in before.items())


@pytest.mark.parametrize(("loaders", "sibling"), [((), "bfloat16"), (["transformers"], "nvfp4")])
def test_ignoring_one_fused_weight(dense, out, loaders, sibling):
    report = checkpoint.quantize(dense, out, "nvfp4", ignore=["q_proj"], loaders=loaders)

    assert formats(report, Q, K, V, UP) == ["bfloat16", sibling, sibling, "nvfp4"]
    assert ("vllm" in report.loads_in) == (not loaders)


def test_recipe_for_takes_fused_weights_along_and_the_last_match_counts(dense, out):
    recipe_for = {"*.self_attn.*": "nvfp4", "k_proj": "fp8-channel", "nonesuch": "fp8"}

    report = checkpoint.quantize(dense, out, "nvfp4", recipe_for=recipe_for)

    assert formats(report, Q, K, V, UP) == ["fp8-channel"] * 3 + ["nvfp4"]
    assert warned(report, "--recipe-for nonesuch matches no tensor")
    before, after = load(dense), load(out)
    assert snr(before[Q], decode(after, Q)) > 31 > snr(before[UP], decode(after, UP)) > 20
    assert checkpoint.check(out, dense, loaders=["transformers", "vllm"]).findings == ()


def test_a_model_that_stays_mostly_unquantized_is_pointed_out(tmp_path, out):
    source = save(tmp_path / "source", {Q: noise(32, 32), EMBEDDING: noise(96, 32)}, LLAMA)

    (warning,) = checkpoint.quantize(source, out, "nvfp4").warnings

    assert warning.startswith(f"75% of the parameters stay unquantized. The largest is {EMBEDDING}")


def test_ignore_says_that_it_expands(tmp_path, mixture, out):
    checkpoint.quantize(mixture, tmp_path / "first", "fp8-channel")

    report = checkpoint.quantize(tmp_path / "first", out, "mxfp4", ignore=["*.self_attn.*"])

    assert warned(report, "--ignore expands 3 weights")
    assert entry_of(report, Q).action == "dequantized"


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("mxfp8", {"loaders": ["llama.cpp"]}, "llama.cpp refuses mxfp8.*--recipe nvfp4"),
        ("nvfp4", {"loaders": ["llama.cpp", "transformers"]}, "several groups"),
        ("nvfp4", {"loaders": ["transformers"], "dialect": "modelopt"}, "compressed-tensors"),
        ("mxfp8", {"loaders": ["vllm"], "dialect": "mxfp8"}, "--dialect compressed-tensors"),
        ("fp8", {"loaders": ["vllm"], "ignore": ["down_proj"]}, "give them one format"),
        ("fp8", {"loaders": ["vllm"], "recipe_for": {"down_proj": "nvfp4"}}, "one format"),
        ("fp8", {"loaders": ["sglang"]}, "unknown loader 'sglang'"),
        ("fp8", {"loaders": ["transformers"], "servers_only": True}, "contradicts"),
        ("fp8", {"recipe_for": {"q_proj": "int4"}}, "unknown recipe"),
        ("nvfp4", {"recipe_for": {"q_proj": "fp8"}, "dialect": "modelopt"}, "and not fp8"),
    ],
)
def test_refusals_say_what_would_work(mixture, out, recipe, options, message):
    with pytest.raises(CheckpointError, match=message):
        checkpoint.quantize(mixture, out, recipe, **options)
    assert not out.exists()


def test_no_loader_takes_a_model_without_a_config(tmp_path, out):
    bare = save(tmp_path / "bare", layer())

    with pytest.raises(CheckpointError, match="model_type"):
        checkpoint.quantize(bare, out, "nvfp4", loaders=["vllm"])
    assert checkpoint.quantize(bare, out, "nvfp4", servers_only=True).loads_in == ()
    assert checkpoint.check(out).ok and not checkpoint.check(out, loaders=["vllm"]).ok


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("name", [K, UP_0])
def test_unlike_global_scales_keep_vllm_out(tmp_path, mixture, out, name, dialect):
    source = tmp_path / "source"
    checkpoint.quantize(mixture, tmp_path / "first", "nvfp4", loaders=["vllm"])
    tensors = load(tmp_path / "first")
    tensors[f"{name}_global_scale"] *= 2
    save(source, tensors, config_of(tmp_path / "first"))

    with pytest.raises(CheckpointError, match=r"one global scale.*ferrule quantize"):
        checkpoint.convert(source, out, dialect, loaders=["vllm"])
    report = checkpoint.convert(source, out, "modelopt")

    assert "vllm" not in report.loads_in and warned(report, "vLLM would misread")
    found = checkpoint.check(out)
    assert "one global scale" in found.fails_in["vllm"] and found.loads_in == report.loads_in
    checkpoint.quantize(out, tmp_path / "mended", "nvfp4", loaders=["vllm"])
    assert checkpoint.check(tmp_path / "mended", loaders=["vllm"]).ok


def test_a_new_global_scale_beside_one_that_is_kept_keeps_vllm_out(tmp_path, dense, out):
    options = {"recipe_for": {"k_proj": "fp8"}, "loaders": ["transformers"]}
    checkpoint.quantize(dense, tmp_path / "mixed", "nvfp4", **options)

    report = checkpoint.convert(tmp_path / "mixed", out, "modelopt")

    assert "vllm" not in report.loads_in and "vllm" in checkpoint.check(out).fails_in


def test_a_pattern_that_is_repeated_counts_in_its_last_place(dense, out):
    pairs = ("up_proj=fp8", "*.mlp.*=mxfp8", "up_proj=fp8-channel")
    flags = [f"--recipe-for={pair}" for pair in pairs]

    assert app.run(["quantize", str(dense), str(out), "--recipe", "nvfp4", *flags]) == 0

    assert entry_of(checkpoint.check(out), UP).format == "fp8-channel"


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("lm_head", "matches no tensor"),
        ("embed_tokens", "has no effect, as all that it matches stays unquantized"),
        ("up_proj", "has no effect"),
    ],
)
def test_a_recipe_for_that_does_nothing_is_pointed_out(dense, out, pattern, text):
    options = {"recipe_for": {pattern: "fp8"}, "ignore": ["up_proj", "lm_head"]}

    report = checkpoint.quantize(dense, out, "nvfp4", **options)

    assert warned(report, f"--recipe-for {pattern} {text}")
    assert not warned(report, "--ignore lm_head")


@pytest.fixture
def gpt_oss(tmp_path):
    tensors = {Q: noise(64, 64), "lm_head.weight": noise(64, 64)}
    for number in range(2):
        tensors[f"model.layers.{number}.mlp.experts.gate_up_proj"] = noise(2, 64, 128)
        tensors[f"model.layers.{number}.mlp.experts.down_proj"] = noise(2, 64, 64)
    return save(tmp_path / "gpt_oss", tensors, {**LLAMA, "model_type": "gpt_oss"})


@pytest.mark.parametrize(
    ("options", "stacks", "warning"),
    [
        ({"ignore": ["lm_head"]}, 4, None),
        ({"ignore": ["*.self_attn.*"]}, 4, None),
        ({"recipe_for": {"*.experts.*": "mxfp4"}}, 4, None),
        ({"ignore": ["model.layers.1"]}, 2, "vLLM would not load"),
        ({"ignore": ["*.experts.*"]}, 0, "stay unquantized"),
        ({"recipe_for": {"q_proj": "fp8"}}, 0, "--recipe-for needs the compressed-tensors"),
        ({"dynamic_activations": True}, 0, "--dynamic-activations needs the compressed-tensors"),
    ],
)
def test_gpt_oss_keeps_its_own_dialect_where_it_can(gpt_oss, out, options, stacks, warning):
    report = checkpoint.quantize(gpt_oss, out, "mxfp4", **options)

    assert sum(name.endswith("_blocks") for name in load(out)) == stacks
    assert warned(report, warning) if warning else report.warnings == ()
    assert checkpoint.check(out, gpt_oss).ok


def test_gpt_oss_experts_are_left_out_a_layer_at_a_time(gpt_oss, out):
    with pytest.raises(CheckpointError, match="both of the layer's stacks"):
        checkpoint.quantize(gpt_oss, out, "mxfp4", ignore=["down_proj"])

    checkpoint.quantize(gpt_oss, out, "mxfp4", ignore=["model.layers.1"])

    skipped = config_of(out)["quantization_config"]["modules_to_not_convert"]
    assert [name for name in skipped if name.endswith("experts")] == ["model.layers.1.mlp.experts"]

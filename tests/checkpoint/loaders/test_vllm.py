"""vLLM's own loader is the judge of what Ferrule says about it. No forward pass runs.

FERRULE_TEST_VLLM names a Python that has vLLM, such as the one that .ci/vllm makes.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from ferrule import checkpoint
from tests.checkpoint.stand_in import StandIn, cache_amax, input_amax
from tests.checkpoint.support import RECIPES, K, config_of, load, save
from tests.support import need

PYTHON = os.environ.get("FERRULE_TEST_VLLM")
if not PYTHON:
    pytest.skip("FERRULE_TEST_VLLM is not set", allow_module_level=True)
torch = need("torch")
transformers = need("transformers")

DENSE = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
LOCAL = {**DENSE, "num_local_experts": 4, "num_experts_per_tok": 2}
QWEN = {**DENSE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
HYBRID = {
    **QWEN,
    "shared_expert_intermediate_size": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
#: Each model's type and config.
MODELS = {
    "llama": ("llama", DENSE),
    "mixtral": ("mixtral", LOCAL),
    "qwen3_moe": ("qwen3_moe", QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID),
    "llama4": ("llama4_text", {**DENSE, "num_local_experts": 16, "intermediate_size_mlp": 256}),
    "granitemoe": ("granitemoe", LOCAL),
    "gpt_oss": ("gpt_oss", LOCAL),
    # As in SmolLM2, blocks of 128 divide neither the width nor the heads.
    "uneven": (
        "llama",
        {**DENSE, "hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1},
    ),
}
#: By bits. Rounding gives 2.7% and up to 12%, and a neighbour's scale far more.
MAX_ERROR = {4: 0.14, 8: 0.031, 16: 0, 32: 0}


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    log = tmp_path_factory.mktemp("vllm") / "log"
    command = [PYTHON, Path(__file__).with_name("vllm_probe.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, **pipes) as process:

        def ask(quantized, original):
            print(json.dumps([str(quantized), str(original)]), file=process.stdin, flush=True)
            reply = next((line for line in process.stdout if line.startswith("reply:")), None)
            assert reply, log.read_text()
            return json.loads(reply.removeprefix("reply:"))

        yield ask


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")

    @torch.no_grad()
    def original(name):
        if not (root / name).exists():
            kind, sizes = MODELS[name]
            config = transformers.AutoConfig.for_model(kind, **sizes)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            torch.manual_seed(0)
            # Siblings differ in size, so that one with another's scale shows.
            for number, parameter in enumerate(model.parameters()):
                parameter.normal_(0, 0.01 * 1.7 ** (number % 4))
            # Qwen3.5 is published with its experts stacked, and transformers would split them.
            model.save_pretrained(root / name, save_original_format=name != "qwen3_5_moe")
        return root / name

    return original


def faults(reply):
    if "crash" in reply:
        return [reply["crash"]]
    return [
        f"{name}: {found}"
        for name, found in reply["weights"].items()
        if found["split"] or not found["error"] <= MAX_ERROR[found["bits"]]
    ]


@pytest.fixture
def served(tmp_path, probe, originals):
    """Quantizes, requires that vLLM holds the right weights, and gives the bits of each."""

    def serve(name, recipe, **options):
        report = checkpoint.quantize(originals(name), tmp_path / "out", recipe, **options)
        reply = probe(tmp_path / "out", originals(name))
        assert not faults(reply), "\n".join(faults(reply))
        assert "vllm" in report.loads_in
        assert checkpoint.check(tmp_path / "out", loaders=["vllm"]).ok
        return {name: found["bits"] for name, found in reply["weights"].items()}

    return serve


def bits_of(held, *endings):
    return {bits for name, bits in held.items() if name.endswith(endings)}


@pytest.mark.parametrize("loaders", [(), ("vllm",)], ids=["default", "for"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", [*MODELS][:-1])
def test_vllm_holds_the_right_weights(served, name, recipe, loaders):
    held = served(name, recipe, loaders=loaders)

    bits = 4 if "fp4" in recipe else 8
    has_own_dialect = (name, recipe) == ("gpt_oss", "mxfp4")  # Which holds only the experts.
    assert bits_of(held, "o_proj.weight") == {16 if has_own_dialect else bits}
    # transformers reads Granite's experts only unquantized, and vLLM gpt-oss's only in mxfp4.
    is_plain = {"granitemoe": not loaders, "gpt_oss": not has_own_dialect}.get(name)
    assert bits_of(held, "w13_weight", "gate_up_proj.weight") == {16 if is_plain else bits}


@pytest.mark.parametrize(
    ("name", "recipe", "options"),
    [
        ("llama", "fp8", {"dynamic_activations": True}),
        ("llama", "nvfp4", {"ignore": ["q_proj"]}),
        ("llama", "nvfp4", {"dialect": "modelopt"}),
        ("llama", "fp8-block", {"dialect": "fp8"}),
        ("mixtral", "fp8", {"dynamic_activations": True}),
        ("mixtral", "mxfp4", {"ignore": ["*.experts.*"]}),
        ("qwen3_moe", "nvfp4", {"dialect": "modelopt"}),
        ("qwen3_moe", "fp8-block", {"dialect": "fp8"}),
        ("qwen3_5_moe", "fp8-block", {"dialect": "fp8"}),
        ("qwen3_5_moe", "fp8-block", {"dialect": "fp8", "servers_only": True}),
        ("qwen3_5_moe", "fp8-channel", {"ignore": ["*.experts.*"]}),
        ("qwen3_5_moe", "fp8-channel", {"ignore": ["*.0.mlp.experts.*"]}),
        ("qwen3_5_moe", "nvfp4", {"dialect": "modelopt", "ignore": ["*.experts.*"]}),
        ("llama4", "nvfp4", {"dialect": "modelopt"}),
        ("llama4", "fp8-block", {"dialect": "fp8"}),
        ("llama4", "fp8", {"ignore": ["*.experts.*"]}),
        ("granitemoe", "fp8-block", {"dialect": "fp8"}),
        ("granitemoe", "nvfp4", {"dialect": "modelopt"}),
        ("gpt_oss", "mxfp4", {"dialect": "compressed-tensors"}),
        ("gpt_oss", "mxfp4", {"ignore": ["lm_head"]}),
        ("gpt_oss", "fp8-block", {"dialect": "fp8"}),
        ("gpt_oss", "nvfp4", {"dialect": "modelopt"}),
        ("uneven", "fp8-block", {"loaders": ["vllm"]}),
        ("uneven", "fp8-block", {"dialect": "fp8", "servers_only": True}),
    ],
    ids=str,
)
def test_other_options(served, name, recipe, options):
    assert min(served(name, recipe, **options).values()) <= 8


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "qwen3_5_moe"])
def test_mixed_precision(served, name):
    held = served(name, "nvfp4", recipe_for={"*.self_attn.*": "fp8"}, loaders=["vllm"])

    assert bits_of(held, "qkv_proj.weight", "o_proj.weight") == {8}
    assert bits_of(held, "w13_weight", "gate_up_proj.weight") == {4}


@pytest.mark.parametrize(
    ("name", "recipe", "options"),
    [
        ("llama", "fp8-block", {}),
        ("llama", "nvfp4", {"ignore": ["q_proj"]}),
        ("mixtral", "fp8-channel", {}),
        ("llama4", "fp8-block", {"dynamic_activations": True}),
        ("qwen3_5_moe", "fp8-block", {"dialect": "fp8"}),
        ("gpt_oss", "mxfp4", {"dialect": "mxfp4", "ignore": ["model.layers.0"]}),
        ("uneven", "fp8-block", {}),
    ],
    ids=str,
)
def test_vllm_does_fail_where_check_says_so(tmp_path, probe, originals, name, recipe, options):
    out = tmp_path / "out"
    report = checkpoint.quantize(originals(name), out, recipe, loaders=["transformers"], **options)

    assert faults(probe(out, originals(name)))
    assert "vllm" not in report.loads_in
    assert not checkpoint.check(out, loaders=["vllm"]).ok


DIALECTS = ("compressed-tensors", "modelopt")
EVERYTHING = {
    "calibrate": True,
    "dynamic_activations": True,
    "kv_cache": "fp8",
    "loaders": ["vllm"],
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_vllm_holds_the_scales_of_inputs_and_of_the_cache(
    tmp_path, probe, originals, monkeypatch, name, dialect
):
    StandIn(monkeypatch)
    checkpoint.quantize(originals(name), tmp_path / "out", "nvfp4", dialect=dialect, **EVERYTHING)

    reply = probe(tmp_path / "out", originals(name))

    assert not faults(reply), "\n".join(faults(reply))
    scales, block = reply["scales"], "model.layers.1"
    held = [scales[f"{block}.self_attn.attn._{kind}_scale"][0] * 448 for kind in "kv"]
    assert held == pytest.approx(cache_amax(1), rel=2**-8)  # ModelOpt's are held in bfloat16.
    largest = max(input_amax(f"{block}.self_attn.{letter}_proj.weight") for letter in "qkv")
    assert scales[f"{block}.self_attn.qkv_proj.input_global_scale"] == pytest.approx(
        [largest / 2688]
    )
    if name == "qwen3_moe":
        (stored,) = [v for key, v in scales.items() if key.startswith(block) and "w2_input" in key]
        held = [s * 2688 if dialect == "modelopt" else 2688 / s for s in stored]
        names = [f"{block}.mlp.experts.{n}.down_proj.weight" for n in range(4)]
        assert held == pytest.approx([*map(input_amax, names)])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(("name", "w4a4"), [("llama", False), ("qwen3_moe", True)])
def test_vllm_holds_a_calibrated_mix(tmp_path, probe, originals, name, dialect, w4a4):
    out, options = tmp_path / "out", EVERYTHING | {"dynamic_activations": w4a4}
    checkpoint.quantize(
        originals(name), out, "nvfp4", dialect=dialect, tokens=256, bits=6.5, **options
    )
    checkpoint.dequantize(out, tmp_path / "plain")

    reply = probe(out, tmp_path / "plain")

    assert "crash" not in reply, reply["crash"]
    held = reply["weights"].values()
    assert {4, 8} <= {found["bits"] for found in held}
    assert all(found["error"] < 2**-8 and not found["split"] for found in held)
    unset = [key for key, scales in reply["scales"].items() if not all(s > 0 for s in scales)]
    # vLLM gives weight-only FP4 layers an input scale that it never reads.
    layers = (key.rpartition(".")[0] for key in unset)
    assert all(not w4a4 and reply["weights"][f"{layer}.weight"]["bits"] == 4 for layer in layers)


def test_stacks_that_the_config_names_only_as_on_disk_are_misread(tmp_path, probe, originals):
    out, original = tmp_path / "out", originals("granitemoe")
    checkpoint.quantize(original, out, "fp8-channel", dynamic_activations=True)
    config = config_of(out)
    config["quantization_config"]["ignore"].remove(r"re:.*\.experts\..*")
    (out / "config.json").write_text(json.dumps(config))

    reply = probe(out, original)

    assert "crash" not in reply and faults(reply)
    assert "is misread by vLLM" in checkpoint.check(out).findings[0].message


def test_fused_weights_with_unlike_global_scales_are_misread(tmp_path, probe, originals):
    out, original = tmp_path / "out", originals("llama")
    checkpoint.quantize(original, out, "nvfp4")
    tensors = load(out)
    tensors[f"{K}_global_scale"] *= 1.001
    save(out, tensors)

    (fault,) = faults(probe(out, original))

    assert "'split': True" in fault
    assert "one global scale" in checkpoint.check(out).fails_in["vllm"]

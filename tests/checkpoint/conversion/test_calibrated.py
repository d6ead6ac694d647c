"""What a job makes of calibration's results. A stand-in takes the place of running the model."""

import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ferrule
from ferrule import checkpoint
from ferrule.checkpoint.conversion.calibration import Calibration, Store
from ferrule.checkpoint.model import tiles
from ferrule.cli import app
from ferrule.core.errors import CheckpointError
from tests.checkpoint.stand_in import StandIn, cache_amax, input_amax
from tests.checkpoint.support import (
    EMBEDDING,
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
    load,
    noise,
    save,
    snr,
)

DIALECTS = ("compressed-tensors", "modelopt")
MOE = {**LLAMA, "model_type": "qwen3_moe"}
DOWN = "model.layers.0.mlp.down_proj.weight"


def tensors_of(layers=3, experts=0):
    shapes = {EMBEDDING: (40, 128)}
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        for letter, rows in {"q": 128, "k": 64, "v": 64, "o": 128}.items():
            shapes[f"{prefix}.self_attn.{letter}_proj.weight"] = (rows, 128)
        for block in [f"mlp.experts.{n}" for n in range(experts)] or ["mlp"]:
            for leaf in ("gate", "up", "down"):
                shapes[f"{prefix}.{block}.{leaf}_proj.weight"] = (128, 128)
    return {name: noise(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}


@pytest.fixture
def calibrator(monkeypatch):
    return StandIn(monkeypatch)


@pytest.fixture
def dense(tmp_path):
    return save(tmp_path / "dense", tensors_of(), {**LLAMA, "num_hidden_layers": 3}, shards=2)


@pytest.fixture
def mixture(tmp_path):
    return save(tmp_path / "mixture", tensors_of(experts=3), MOE)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def calibrate(source, out, recipe="nvfp4", **options):
    report = checkpoint.quantize(source, out, recipe, calibrate=True, **options)
    found = checkpoint.check(out, source, loaders=options.get("loaders", ()))
    assert not found.findings
    assert found.loads_in == report.loads_in
    return report


def largest_input(tensors, name):
    """The maximum that a weight's input scale stands for, in either dialect."""
    module = name.removesuffix("weight")
    if f"{module}input_global_scale" in tensors:
        assert tensors[f"{module}input_global_scale"].shape == (1,)
        return 2688 / tensors[f"{module}input_global_scale"].item()
    is_packed = tensors[name].dtype == np.uint8
    return tensors[f"{module}input_scale"].item() * (2688 if is_packed else 448)


def in_fp8(report):
    return {t.name for t in report.tensors if t.format_after.startswith("fp8")}


def stored_bits(out, report):
    modules = tuple(t.name.removesuffix("weight") for t in report.tensors if t.snr_db)
    size = sum(values.nbytes for name, values in load(out).items() if name.startswith(modules))
    return 8 * size / sum(math.prod(t.shape) for t in report.tensors if t.snr_db)


@pytest.mark.parametrize(
    ("recipe", "dialect"),
    [*((recipe, None) for recipe in RECIPES), ("nvfp4", "modelopt"), ("fp8-block", "fp8")],
)
def test_the_result_has_exactly_the_calibrated_codes(
    calibrator, dense, out, monkeypatch, recipe, dialect
):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 128 * 48)

    report = calibrate(dense, out, recipe, dialect=dialect)

    tensors, originals = load(out), load(dense)
    assert report.calibrated and len(calibrator.made) == 21
    for name, q in calibrator.made.items():
        codes = tensors.get(f"{name}_packed", tensors.get(name))
        assert codes.tobytes() == q.data.tobytes()
        np.testing.assert_allclose(decode(tensors, name), q.dequantize(), rtol=3e-7)
        entry = entry_of(report, name)
        assert entry.calibrated and not entry.reason
        assert entry.snr_db == pytest.approx(snr(originals[name], q.dequantize()), abs=0.01)


def test_no_name_leads_out_of_the_store(tmp_path):
    name, store = "../a name/" * 100, Store(tmp_path / "store")
    assert not store.has_weight(name)

    store.put_weight(name, ferrule.quantize(noise(200, 256), "nvfp4"))

    assert store.has_weight(name) and [path.name for path in tmp_path.iterdir()] == ["store"]


def test_stacked_experts_are_calibrated_as_a_stack(calibrator, tmp_path, out):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    tensors = {name: noise(3, 64, 96), name.replace("gate_up", "down"): noise(3, 32, 64)}
    source = save(tmp_path / "in", tensors, {**LLAMA, "model_type": "gpt_oss"})

    calibrate(source, out, "mxfp4")

    expected = calibrator.made[name].dequantize().swapaxes(1, 2)
    np.testing.assert_array_equal(decode(load(out), name), expected)


def test_weights_that_saw_too_little_get_the_usual_codes(calibrator, mixture, out, tmp_path):
    calibrator.rare = r"experts\.1\."
    checkpoint.quantize(mixture, tmp_path / "usual", "nvfp4", loaders=["vllm"])

    report = calibrate(mixture, out, loaders=["vllm"])

    usual, tensors = load(tmp_path / "usual"), load(out)
    for name in (name for name in tensors if "_proj" in name):
        assert (tensors[name].tobytes() == usual[name].tobytes()) == ("experts.1." in name)
    left = [t for t in report.tensors if t.action == "quantized" and not t.calibrated]
    assert len(left) == 9 and all("it saw too few" in tensor.reason for tensor in left)
    (warning,) = report.warnings
    assert warning.startswith("9 weights are quantized without calibration (it saw too few tokens)")
    assert "model.layers.*.mlp.experts.1.up_proj.weight" in warning


def test_weights_that_were_moved_on_purpose_are_not_called_ruined(calibrator, dense, out, tmp_path):
    calibrator.drift = 0.45

    report = calibrate(dense, out)

    assert 5 < report.snr_db < 8 and not report.warnings
    checkpoint.dequantize(out, tmp_path / "plain")
    assert checkpoint.check(tmp_path / "plain", dense).ok
    codes = load(out)[f"{UP}_packed"]
    swapped = codes << 4 | codes >> 4
    for path in out.glob("*.safetensors"):
        path.write_bytes(path.read_bytes().replace(codes.tobytes(), swapped.tobytes()))
    (finding,) = checkpoint.check(out, dense).findings
    assert finding.tensor == UP and "nibbles are swapped" in finding.message


def test_the_header_and_the_card_say_how_it_was_calibrated(calibrator, dense, out):
    (dense / "README.md").write_text("# A model\n")
    calibrator.text_digest = "0123abcd"

    calibrate(dense, out, text="notes.txt", tokens=2000, bits=6, kv_cache="fp8")

    assert calibrator.calibration == Calibration(Path("notes.txt"), 2000, True, False, False)
    content = next(out.glob("*.safetensors")).read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    (job,) = json.loads(header["__metadata__"]["ferrule"])
    assert (job["calibration_text"], job["calibration_tokens"]) == ("0123abcd", 2000)
    assert "notes.txt" not in str(job)
    assert "calibrated on up to 2,000 tokens" in (out / "README.md").read_text()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_fused_layers_share_the_scale_of_their_largest_input(calibrator, dense, out, dialect):
    report = calibrate(dense, out, dialect=dialect, dynamic_activations=True)

    tensors, config = load(out), config_of(out)["quantization_config"]
    for name in (Q, K, V):
        assert largest_input(tensors, name) == pytest.approx(max(map(input_amax, (Q, K, V))))
    assert largest_input(tensors, DOWN) == pytest.approx(input_amax(DOWN))
    assert "vllm" in report.loads_in
    if dialect == "modelopt":
        assert config["quant_algo"] == "NVFP4"
    else:
        (group,) = config["config_groups"].values()
        expected = {"strategy": "tensor_group", "group_size": 16, "dynamic": "local"}
        assert expected.items() <= group["input_activations"].items()


@pytest.mark.parametrize("amax", [None, 0.0, math.inf, math.nan, "rare"])
def test_an_expert_with_no_sound_input_takes_its_siblings_largest(calibrator, mixture, out, amax):
    names = [f"model.layers.0.mlp.experts.{n}.down_proj.weight" for n in range(3)]
    seen = dict(zip(names, [2.0, 0.5 if amax == "rare" else amax, 5.0], strict=True))
    calibrator.input_amax = lambda name: seen.get(name, 100.0)
    if amax in (None, "rare"):
        setattr(calibrator, "rare" if amax else "idle", r"layers\.0\.mlp\.experts\.1\.")

    calibrate(mixture, out, dynamic_activations=True, loaders=["vllm"])

    assert [largest_input(load(out), name) for name in names] == pytest.approx([2, 5, 5])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_tiny_maximum_gives_a_finite_scale(calibrator, dense, out, dialect):
    calibrator.input_amax = lambda name: 1e-44
    calibrator.cache_amax = lambda layer: (1e-44, 0.0)

    report = calibrate(dense, out, dialect=dialect, dynamic_activations=True, kv_cache="fp8")

    assert {v.item() for name, v in load(out).items() if name.endswith("v_scale")} == {1}
    assert "their scale is 1" in report.warnings[0]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_layers_that_never_ran_keep_their_activations(calibrator, mixture, out, dialect):
    calibrator.idle = r"layers\.2\."

    report = calibrate(mixture, out, dialect=dialect, dynamic_activations=True, loaders=["vllm"])

    scaled = {name.split(".")[2] for name in load(out) if ".input_" in name}
    assert scaled == {"0", "1"}
    assert any("13 layers keep their activations unquantized" in w for w in report.warnings)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_cache_gets_a_scale_for_keys_and_one_for_values(calibrator, dense, out, dialect):
    report = calibrate(dense, out, dialect=dialect, kv_cache="fp8")

    tensors = load(out)
    for layer in range(3):
        for kind, amax in zip("kv", cache_amax(layer), strict=True):
            owner = f"self_attn.{kind}_proj" if dialect == "modelopt" else "self_attn"
            name = f"model.layers.{layer}.{owner}.{kind}_scale"
            assert tensors[name].item() == pytest.approx(amax / 448)
            assert entry_of(report, name).action == "added"
    assert config_of(out)["quantization_config"]["kv_cache_scheme"]["num_bits"] == 8
    assert report.bytes_before == sum(values.nbytes for values in load(dense).values())
    assert report.bytes_after == sum(values.nbytes for values in tensors.values())


def test_new_scales_of_the_cache_replace_the_sources(calibrator, dense, out, tmp_path):
    calibrate(dense, tmp_path / "first", dialect="modelopt", kv_cache="fp8")
    calibrator.cache_amax = lambda layer: (448.0, 896.0)

    report = calibrate(tmp_path / "first", out, kv_cache="fp8")

    scales = [v.item() for name, v in load(out).items() if name.endswith(("k_scale", "v_scale"))]
    assert sorted(scales) == [1, 1, 1, 2, 2, 2] and len(report.dropped) == 6


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"kv_lora_rank": 16}, "latent attention"), ({"num_kv_shared_layers": 1}, "another layer's")],
)
def test_a_cache_that_servers_keep_otherwise_is_refused(calibrator, tmp_path, out, config, cause):
    source = save(tmp_path / "in", tensors_of(), {**LLAMA, **config})

    with pytest.raises(CheckpointError, match=cause):
        calibrate(source, out, kv_cache="fp8")

    assert not calibrator.calls


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("bits", [4.6, 5.5, 7, 8])
def test_a_budget_is_nearly_spent_and_never_exceeded(calibrator, dense, out, dialect, bits):
    report = calibrate(dense, out, bits=bits, dialect=dialect, dynamic_activations=True)

    assert bits - 0.4 < stored_bits(out, report) <= bits
    assert report.bits == pytest.approx(stored_bits(out, report))


def test_a_budget_goes_to_the_greatest_cost_for_each_added_bit(calibrator, dense, out):
    # The first two groups have twice the values of each of the others.
    costs = {K: 30.0, UP: 19.0, DOWN: 10.0, "model.layers.2.self_attn.o_proj.weight": 9.0}
    calibrator.cost = lambda name: costs.get(name, 0.01)

    report = calibrate(dense, out, bits=5.13)

    assert in_fp8(report) == {Q, K, V, DOWN}
    assert "--bits" in entry_of(report, Q).reason
    assert calibrator.made[Q].recipe.element.bits == 8


def test_the_least_budget_gives_plain_nvfp4(calibrator, dense, out):
    assert not in_fp8(calibrate(dense, out, bits=4.5))


def test_a_budget_leaves_alone_what_the_user_chose(calibrator, dense, out):
    options = {"recipe_for": {"*.2.mlp.*": "nvfp4", "*.0.mlp.*": "fp8"}, "ignore": ["o_proj"]}

    report = calibrate(dense, out, bits=6.1, **options)

    formats = {t.name.split(".", 2)[2]: t.format_after for t in report.tensors}
    assert formats["2.mlp.up_proj.weight"] == "nvfp4" and formats["0.mlp.up_proj.weight"] == "fp8"
    assert formats["2.self_attn.q_proj.weight"] == "fp8-channel"
    assert formats["2.self_attn.o_proj.weight"] == "bfloat16"
    assert stored_bits(out, report) <= 6.1


@pytest.mark.parametrize(("loaders", "layers"), [(["vllm"], {"2"}), ([], set())])
def test_experts_share_a_format_as_far_as_the_loaders_need(
    calibrator, mixture, out, loaders, layers
):
    report = calibrate(mixture, out, bits=6, loaders=loaders)

    experts = [name for name in in_fp8(report) if "experts" in name]
    assert {name.split(".")[2] for name in experts} == layers and len(experts) == 9 * len(layers)
    assert any("unspent" in w and "--for vllm" in w for w in report.warnings) == (not loaders)
    assert {"vllm", *(loaders or ["transformers"])} <= {*report.loads_in}


def test_a_dry_run_runs_no_model_and_says_what_it_cannot_know(calibrator, dense, out):
    options = {"bits": 5.5, "kv_cache": "fp8", "dynamic_activations": True}

    report = checkpoint.quantize(dense, out, "nvfp4", calibrate=True, dry_run=True, **options)

    assert not calibrator.calls and [path.name for path in out.parent.iterdir()] == ["dense"]
    assert "nor which ones --bits keeps in FP8" in report.warnings[-1]
    assert report.bytes_after == pytest.approx(calibrate(dense, out, **options).bytes_after, 0.04)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"calibrate": False, name: value}, f"--{name.replace('_', '-')} needs --calibrate")
            for name, value in {"text": "a", "tokens": 0, "bits": 5, "kv_cache": "fp8"}.items()
        ),
        ({"calibrate": False, "trust_remote_code": True}, "needs --calibrate"),
        ({"calibrate": False, "dynamic_activations": True}, "quantize --calibrate"),
        ({"distributed": True}, "runs in one process"),
        ({"tokens": 0}, "--tokens must be"),
        ({"kv_cache": "fp4"}, "takes fp8"),
        ({"kv_cache": "fp8", "recipe": "fp8-block", "dialect": "fp8"}, "modelopt dialect"),
        ({"bits": 4.4}, "from 4.5 bits in nvfp4 to 8.25 in FP8"),
        ({"bits": 8.5}, "out of range"),
        ({"bits": math.nan}, "out of range"),
        ({"bits": 6, "recipe": "fp8"}, "FP8 already"),
        ({"bits": 6, "recipe": "mxfp4", "dialect": "mxfp4"}, "mxfp4 dialect cannot"),
        ({"bits": 6, "recipe_for": {"*": "mxfp4"}}, "no weight to choose"),
        ({"bits": 6, "loaders": ["llama.cpp"]}, "llama.cpp would not load"),
    ],
    ids=str,
)
def test_wrong_options_are_refused_before_the_model_runs(calibrator, dense, out, options, message):
    with pytest.raises(CheckpointError, match=message):
        checkpoint.quantize(dense, out, **{"recipe": "nvfp4", "calibrate": True, **options})

    assert not calibrator.calls and [path.name for path in out.parent.iterdir()] == ["dense"]


def test_a_taken_destination_is_refused_before_the_model_runs(calibrator, dense, out):
    checkpoint.quantize(dense, out, "fp8")

    with pytest.raises(CheckpointError, match="already exists"):
        calibrate(dense, out)

    assert not calibrator.calls


def test_the_space_for_the_store_is_required_too(calibrator, dense, out, monkeypatch):
    size = checkpoint.quantize(dense, out, "nvfp4", dry_run=True).bytes_after
    disk = os.statvfs_result((1, 1, 10**9, size + 1000, size + 1000, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: disk)

    with pytest.raises(CheckpointError, match="no space"):
        calibrate(dense, out)

    assert not calibrator.calls


def interrupt(number):
    if number == 5:
        raise KeyboardInterrupt


@pytest.mark.parametrize(("again", "redone"), [({}, 13), ({"tokens": 99}, 21)])
def test_only_the_same_job_goes_on_from_the_store(calibrator, dense, out, tmp_path, again, redone):
    calibrate(dense, tmp_path / "whole", bits=6, **again)
    calibrator.before_group = interrupt
    with pytest.raises(KeyboardInterrupt):
        calibrate(dense, out, bits=6)
    del calibrator.before_group
    calibrator.made, calibrator.calls = {}, []

    calibrate(dense, out, bits=6, **again)

    assert len(calibrator.made) == redone and ("costs" in calibrator.calls) == bool(again)
    assert contents(out) == contents(tmp_path / "whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dense", "out", "whole"]


def test_an_interrupted_writer_needs_no_second_calibration(calibrator, dense, out):
    def progress(done, total):
        if total > 100 and done > 0.9 * total:
            raise KeyboardInterrupt

    calibrator.rare = "down_proj"
    with pytest.raises(KeyboardInterrupt):
        calibrate(dense, out, progress=progress)

    report = calibrate(dense, out)

    assert calibrator.calls == ["run"] and report.resumed_shards == 1
    assert "it saw too few" in entry_of(report, DOWN).reason


def test_the_store_outlasts_a_killed_process(calibrator, dense, out):
    script = """if True:
        import os, signal, sys, types
        from ferrule import checkpoint
        from tests.checkpoint.stand_in import StandIn
        calibrator = StandIn(types.SimpleNamespace(setattr=setattr))
        calibrator.before_group = lambda n: n == 5 and os.kill(os.getpid(), signal.SIGKILL)
        checkpoint.quantize(*sys.argv[1:], "nvfp4", calibrate=True)
    """
    root = Path(__file__).parents[3]
    killed = subprocess.run([sys.executable, "-c", script, dense, out], cwd=root, check=False)
    assert killed.returncode == -signal.SIGKILL

    report = calibrate(dense, out)

    assert len(calibrator.made) == 13 and sum(t.calibrated for t in report.tensors) == 21


def command(*arguments):
    return app.run(["quantize", *map(str, arguments)])


def test_the_command_lists_what_was_not_calibrated(calibrator, mixture, out, capsys):
    calibrator.rare = r"experts\.1\."
    flags = ["--recipe", "nvfp4", "--for", "vllm", "--calibrate", "--bits", 6, "--kv-cache", "fp8"]

    assert command(mixture, out, *flags) == 0

    printed = capsys.readouterr().out
    assert "Not calibrated:\n  it saw too few tokens\n" in printed
    assert "nvfp4 (rule search), calibrated, 5." in printed


def test_a_flag_that_needs_calibration_is_wrong_usage(dense, out, capsys):
    with pytest.raises(SystemExit, match="2"):
        command(dense, out, "--recipe", "nvfp4", "--bits", 5)

    assert "--bits needs --calibrate" in capsys.readouterr().err

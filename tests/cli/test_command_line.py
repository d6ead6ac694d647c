"""The `ferrule` command: its output, its exit status and what it imports."""

import contextlib
import io
import json
import os
import pty
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import ferrule
from ferrule.checkpoint.model.sample import write_sample
from ferrule.cli import app
from ferrule.core.dtypes import DTYPES, SYSTEMS
from tests.support import ROOT, need, run_python


def run(*arguments, status=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            found = app.run([*map(str, arguments)])
        except SystemExit as stop:
            found = stop.code
    assert found == status, err.getvalue()
    return SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue())


def document(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout, parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli") / "model"
    write_sample(folder)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def replace_in_file(path, old, new):
    content = path.read_bytes()
    assert old in content
    assert len(old) == len(new)
    path.write_bytes(content.replace(old, new))


def test_quantize_closes_with_sizes_ratios_and_reasons(model, out):
    result = run("quantize", model, out, "--recipe", "mxfp8", "--ignore", "*.o_proj")

    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert "model.layers.*.mlp.up_proj.weight 4 mxfp8 1.6 MB 811.0 kB 31.5 dB" in lines
    assert lines[lines.index("matches --ignore") + 1] == "model.layers.*.self_attn.o_proj.weight"
    assert "model.embed_tokens.weight" in lines
    assert lines[-1].startswith(f"Wrote {out}: mxfp8")
    assert lines[-2] == "Loads in transformers and vLLM."
    assert result.stderr.startswith("warning: on Blackwell") and result.stderr.count("\n") == 1


def test_loaders_and_recipes_for_patterns(model, out):
    flags = ("--recipe", "nvfp4", "--recipe-for", "*.self_attn.*=fp8", "--for", "vllm")
    written = document("quantize", model, out, *flags, "--for", "transformers")
    passed = run("check", out, "--for", "vllm").stdout
    failed = run("check", out, "--for", "llama.cpp", status=1).stdout

    assert {t["format_after"] for t in written["tensors"]} == {"nvfp4", "fp8", "bfloat16"}
    assert written["loads_in"] == ["transformers", "vllm"]
    assert "Loads in transformers and vLLM." in passed
    assert "error: the checkpoint does not load in llama.cpp" in failed
    for wrong in (("--for", "nonesuch"), ("--recipe-for", "fp8"), ("--recipe-for", "*=int4")):
        run("quantize", model, out, "--recipe", "fp8", *wrong, status=2)


def test_each_command_prints_one_json_document(tmp_path, model, out):
    planned = document("quantize", model, out, "--recipe", "nvfp4", "--rule", "amax", "--dry-run")
    written = document("quantize", model, out, "--recipe", "nvfp4", "--rule", "amax")
    converted = document("convert", out, tmp_path / "other", "--dialect", "modelopt")
    expanded = document("dequantize", tmp_path / "other", tmp_path / "plain", "--dtype", "fp32")
    checked = document("check", tmp_path / "plain", "--against", model)

    assert (planned["dry_run"], planned["bytes_after"]) == (True, written["bytes_after"])
    assert (written["rule"], converted["dialect"]) == ("amax", "modelopt")
    assert {t["format_after"] for t in expanded["tensors"]} == {"bfloat16", "float32"}
    worst = min(t["snr_db"] for t in written["tensors"] if t["snr_db"])
    assert checked["ok"]
    assert checked["tensors"][0]["snr_db"] == pytest.approx(worst, abs=0.01)


def test_convert_and_dequantize_say_what_they_did(tmp_path, model, out):
    run("quantize", model, out, "--recipe", "mxfp8")

    assert "every value exact" in run("convert", out, tmp_path / "a", "--dialect", "mxfp8").stdout
    assert "values changed" in run("convert", out, tmp_path / "b", "--dialect", "modelopt").stdout
    assert "3.5 MB to 6.6 MB" in run("dequantize", out, tmp_path / "c").stdout


def test_a_failed_check_exits_with_1_and_still_writes_its_page(tmp_path, model, out):
    run("quantize", model, out, "--recipe", "fp8")
    assert "passed" in run("check", out).stdout
    replace_in_file(out / "model.safetensors", b"3.mlp.up_proj.weight_s", b"3.mlp.up_proj.weight_x")

    result = run("check", out, "--against", model, "--report", tmp_path / "page.html", status=1)

    assert "error: model.layers.3.mlp.up_proj.weight is missing its scale" in result.stdout
    assert "The check failed" in (tmp_path / "page.html").read_text()
    assert not document("check", out, status=1)["ok"]
    assert "no HTML file" in run("check", out, "--report", out / "config.json", status=1).stderr


def test_bad_input_gets_one_line_and_status_1(tmp_path, model, out):
    short = tmp_path / "short.safetensors"
    short.write_bytes((model / "model.safetensors").read_bytes()[:-1])

    for source, words in ((short, "is truncated"), (tmp_path / "absent", "does not exist")):
        result = run("quantize", source, out, "--recipe", "fp8", status=1)
        assert result.stdout == ""
        assert result.stderr.startswith(f"error: {source} {words}")
        assert result.stderr.count("\n") == 1
    assert document("check", short, status=1)["error"]["code"] == "DATA_LOSS"
    assert not out.exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("quantize a b", "--recipe"),
        ("quantize a b --recipe int4", "fp8-channel"),
        ("quantize a b --recipe fp8 --rule up", "has no rule"),
        ("quantize a b --recipe mxfp8 --dialect modelopt", "holds nvfp4"),
        ("convert a b --dialect gguf", "compressed-tensors"),
        ("dequantize a b --dtype int8", "float16"),
        ("frobnicate", "frobnicate"),
        ("", "dequantize"),
    ],
)
def test_wrong_usage_exits_with_2(arguments, words):
    assert words in run(*arguments.split(), status=2).stderr


COMMANDS = "quantize dequantize convert check eval generate demo inspect dtypes info"


@pytest.mark.parametrize("command", COMMANDS.split())
def test_the_manual_has_every_option(command):
    options = {*re.findall(r"--[a-z-]+", run(command, "--help").stdout)}
    manual = (ROOT / "docs/command-line.md").read_text()

    assert f"ferrule {command}" in manual
    assert "--json" in options
    assert options <= {*re.findall(r"--[a-z-]+", manual)}


def test_names_reach_the_terminal_as_plain_text(tmp_path, out):
    write_sample(tmp_path / "model")
    hostile = rb"\u001b[2J[/b]\n\u202e"
    replace_in_file(tmp_path / "model/model.safetensors", b"ost_attention_layerno", hostile)

    outputs = [
        run("quantize", tmp_path / "model", out, "--recipe", "fp8").stdout,
        run("check", out, "--against", tmp_path / "model", "--all").stdout,
    ]

    assert all(r"p\x1b[2J[/b]\n\u202erm.weight" in output for output in outputs)
    assert not any("\x1b" in output for output in outputs)


def test_the_demo_keeps_its_models_only_when_asked(tmp_path):
    assert not os.path.exists(document("demo")["quantize"]["destination"])  # noqa: PTH110

    assert "against the original passed" in run("demo", tmp_path, "--recipe", "nvfp4").stdout
    assert ferrule.checkpoint.check(tmp_path / "nvfp4", tmp_path / "original").ok
    assert "File exists" in run("demo", tmp_path, status=1).stderr


def test_dtypes_agree_with_the_library():
    need("torch")
    rows, holders = document("dtypes"), (need("numpy"), need("ml_dtypes"))

    assert [row["name"] for row in rows] == [element.name for element in DTYPES]
    for row, element in zip(rows, DTYPES, strict=True):
        for system in {*SYSTEMS} - {"paddle"}:
            found = element.to(system, default=None)
            if system in ("numpy", "jax") and not any(hasattr(m, element.name) for m in holders):
                continue  # The command lists it without an import, and this ml_dtypes is older.
            if found is not None and system in ("numpy", "torch", "jax", "tvm"):
                found = str(found).removeprefix("torch.")
            assert row[system] == ([*found] if system == "dlpack" else found)


def test_dtypes_takes_any_spelling():
    assert document("dtypes", "BF16")["paddle"] == 16
    assert "F8_E4M3" in run("dtypes", "torch.float8_e4m3fn").stdout
    assert "0x25000008" in run("dtypes").stdout
    assert "ambiguous" in run("dtypes", "float", status=1).stderr


def test_inspect_lists_a_librarys_signatures(model):
    library = ferrule.cpp(ROOT / "examples/rms_norm_wheel/rms_norm.cc", "rms_norm").compile()

    signature = document("inspect", library)["kernels"][0]["signature"]

    assert "rms_norm(" in signature
    assert signature in run("inspect", library).stdout
    assert "config.json" in run("inspect", model / "config.json", status=1).stderr


def test_no_command_imports_a_framework_or_opens_a_socket(tmp_path):
    printed = run_python(
        """
        import sys
        from ferrule.cli.app import main

        sockets = []
        sys.addaudithook(lambda event, _: event.startswith("socket.") and sockets.append(event))
        for line in (
            "demo .", "quantize mxfp8 a --recipe nvfp4", "convert a b --dialect modelopt",
            "dequantize b c", "check c --against original --report page.html", "dtypes", "info",
        ):
            sys.argv[1:] = line.split()
            try:
                main()
            except SystemExit as exit:
                assert not exit.code, line
        heavy = {"torch", "jax", "paddle", "tvm_ffi", "ml_dtypes", "huggingface_hub", "triton"}
        assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
        assert not sockets, sockets
        """,
        cwd=tmp_path,
        env={"FERRULE_ISA": "portable", "FERRULE_NUM_THREADS": "3"},
    )

    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert "Threads 3" in lines
    assert any(line.startswith("Instruction set portable") for line in lines)


def test_a_terminal_gets_a_progress_bar_and_a_pipe_only_the_result(model, out):
    screen, terminal = pty.openpty()
    arguments = ["quantize", model, out, "--recipe", "fp8", "--json"]
    options = {
        "stdout": subprocess.PIPE,
        "stderr": terminal,
        "env": {**os.environ, "TERM": "xterm"},
    }
    with subprocess.Popen([sys.executable, "-m", "ferrule", *arguments], **options) as process:
        os.close(terminal)
        drawn = b""
        with contextlib.suppress(OSError):  # A closed terminal reads as an error.
            while chunk := os.read(screen, 4096):
                drawn += chunk
        os.close(screen)
        assert json.load(process.stdout)["recipe"] == "fp8"

    assert b"Quantizing" in drawn
    assert b"100%" in drawn

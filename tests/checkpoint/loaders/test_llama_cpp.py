"""The route to llama.cpp that the docs give, with its own converter and its own program."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ferrule import checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def test_smollm2_runs_there_in_four_bits(tmp_path, monkeypatch):
    if not os.environ.get("FERRULE_TEST_LLAMA_CPP"):
        pytest.skip("FERRULE_TEST_LLAMA_CPP is not set")
    tools = Path(os.environ["FERRULE_TEST_LLAMA_CPP"])
    folder, file = tmp_path / "smollm-nvfp4", tmp_path / "smollm-nvfp4.gguf"
    command = ("quantize", MODEL, folder, "--recipe", "nvfp4", "--for", "llama.cpp")
    run(sys.executable, "-m", "ferrule", *command)
    run(sys.executable, tools / "converter" / "convert_hf_to_gguf.py", folder, "--outfile", file)

    monkeypatch.syspath_prepend(tools / "converter" / "gguf-py")
    import gguf

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    assert sum(tensor.tensor_type.name == "NVFP4" for tensor in tensors.values()) == 30 * 7
    down, scale = tensors["blk.3.ffn_down.weight"], tensors["blk.3.ffn_down.scale"]
    ours = checkpoint.open(folder)["model.layers.3.mlp.down_proj.weight"].dequantize("float32")
    theirs = gguf.dequantize(down.data, down.tensor_type) * scale.data
    np.testing.assert_allclose(theirs, ours, rtol=1e-6)

    options = ("-no-cnv", "-n", "4", "--temp", "0", "-t", "1", "-c", "64", "--no-warmup")
    prompt = ("-p", "The capital of France is")
    assert "Paris" in run(tools / "bin" / "llama-completion", "-m", file, *options, *prompt)

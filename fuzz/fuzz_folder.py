"""Whatever an index or a config holds, jobs end in a result or a CheckpointError.

The input is both files, with a zero byte between them. No shard outside the folder is opened.
"""

import contextlib
import json
import tempfile
from pathlib import Path

from harness import fuzz

from ferrule import CheckpointError, checkpoint
from ferrule.checkpoint.checking import metadata
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.safetensors import TensorInfo, lay_out
from ferrule.core.dtypes import dtype

MODULE = "model.layers.0.mlp.up_proj"
SHARDS = {
    "model-00001-of-00002.safetensors": TensorInfo(f"{MODULE}.weight", dtype("e4m3"), (2, 32)),
    "model-00002-of-00002.safetensors": TensorInfo(f"{MODULE}.weight_scale", dtype("f32"), (1, 1)),
}
INDEX = {"weight_map": {tensor.name: file for file, tensor in SHARDS.items()}}
WEIGHTS = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
CONFIGS = [
    {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["a.*"]},
    {"quant_method": "modelopt", "quant_algo": "FP8", "group_size": 16, "ignore": ["lm_head"]},
    {
        "quant_method": "compressed-tensors",
        "ignore": ["re:.*head"],
        "config_groups": {"g": {"targets": ["Linear"], "weights": WEIGHTS}},
    },
]
SEEDS = [
    f"{json.dumps(INDEX)}\0{json.dumps(config)}".encode()
    for config in (
        {"model_type": "x", "dtype": "float16", "quantization_config": c} for c in CONFIGS
    )
]
WORDS = [
    "null",
    "true",
    "[]",
    "{}",
    "-1",
    "NaN",
    "../",
    "/",
    "\\\\",
    "\\ud800",
    "\\u0000",
    "re:",
    "[",
    "(",
]
WORDS += ["text_config", "group", "channel", "tensor", "mxfp4", "mxfp8", "x" * 300]

_SCRATCH = tempfile.TemporaryDirectory(prefix="ferrule-fuzz-")
FOLDER = Path(_SCRATCH.name, "model")
FOLDER.mkdir()
for file_name, stored in SHARDS.items():
    header, _ = lay_out(FOLDER / file_name, [stored], {})
    (FOLDER / file_name).write_bytes(header + bytes(stored.size))


def target(data):
    index, _, config = data.partition(b"\0")
    for name, content in (("model.safetensors.index.json", index), ("config.json", config)):
        (FOLDER / name).unlink(missing_ok=True)  # Overwriting a file would wait for the disk.
        if content:
            (FOLDER / name).write_bytes(content)
    with contextlib.suppress(CheckpointError):
        model = Model(FOLDER)
        assert all(shard.path.resolve().parent == FOLDER.resolve() for shard in model.source.shards)
        metadata.all_findings(model)
        checkpoint.convert(FOLDER, FOLDER.with_name("out"), "compressed-tensors", dry_run=True)


if __name__ == "__main__":
    fuzz(target, SEEDS, WORDS)

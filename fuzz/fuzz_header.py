"""A safetensors header is refused with a CheckpointError, or its tensors tile the file."""

import io
import json
from pathlib import Path

from harness import fuzz

from ferrule import CheckpointError
from ferrule.checkpoint.files.safetensors import lay_out, parse_shard

BODY_BYTES = 24
SEEDS = [
    json.dumps(
        {
            "__metadata__": {"format": "pt"},
            "a": {"dtype": "BF16", "shape": [2, 4], "data_offsets": [0, 16]},
            "b": {"dtype": "F4", "shape": [8], "data_offsets": [16, 20]},
            "c": {"dtype": "F32", "shape": [], "data_offsets": [20, 24]},
        }
    ).encode()
]
WORDS = [
    "null",
    "true",
    "[]",
    "{}",
    "-1",
    "1e999",
    "NaN",
    "\\ud800",
    "F8_E8M0",
    "F6_E2M3",
    "9" * 20,
]


def target(data):
    # As the whole file, and as the JSON of a file whose length field is right.
    for content in (data, len(data).to_bytes(8, "little") + data + bytes(BODY_BYTES)):
        try:
            shard = parse_shard(io.BytesIO(content), len(content), Path("fuzzed"))
        except CheckpointError:
            continue
        end = 8 + int.from_bytes(content[:8], "little")
        for tensor in shard.tensors.values():
            assert tensor.offset == end
            end += tensor.size
        assert end == len(content)
        header, written = lay_out(shard.path, shard.tensors.values(), shard.metadata)
        assert parse_shard(io.BytesIO(header), written.size, shard.path) == written


if __name__ == "__main__":
    fuzz(target, SEEDS, WORDS)

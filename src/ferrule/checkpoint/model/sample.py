"""A small Llama with random weights, for trying the commands without a network."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ferrule.checkpoint.files.companions import CONFIG
from ferrule.checkpoint.files.io import reporting, write_from
from ferrule.checkpoint.files.json_io import Json, encode_object
from ferrule.checkpoint.files.safetensors import TensorInfo, lay_out
from ferrule.checkpoint.files.shards import SINGLE
from ferrule.core.dtypes import dtype
from ferrule.core.memory import RawArray

_CONFIG: Json = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def write_sample(folder: Path) -> None:
    tensors = [
        TensorInfo(f"model.{name}.weight", dtype("bfloat16"), shape) for name, shape in _shapes()
    ]
    header, shard = lay_out(folder / SINGLE, tensors, {"format": "pt"})
    with reporting("write", folder):
        folder.mkdir(parents=True)
        shard.path.write_bytes(header)
        (folder / CONFIG).write_bytes(encode_object(_CONFIG))
    random = np.random.default_rng(0)
    for tensor in shard.tensors.values():
        noise = random.standard_normal(tensor.shape, np.float32) * np.float32(0.02)
        values = noise + 1 if len(tensor.shape) == 1 else noise
        write_from(tensor, 0, RawArray.from_float32(values, tensor.dtype).bits)


def _shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    width, inner = _CONFIG["hidden_size"], _CONFIG["intermediate_size"]
    keys = width // _CONFIG["num_attention_heads"] * _CONFIG["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    yield "embed_tokens", (_CONFIG["vocab_size"], width)
    for number in range(_CONFIG["num_hidden_layers"]):
        yield from ((f"layers.{number}.{name}", shape) for name, shape in layer.items())
    yield "norm", (width,)

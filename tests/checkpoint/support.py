"""Writes, reads and decodes checkpoints for the tests, with none of Ferrule's code."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

BF16 = ml_dtypes.bfloat16
E4M3 = ml_dtypes.float8_e4m3fn
RECIPES = ("fp8", "fp8-channel", "fp8-block", "mxfp8", "mxfp4", "nvfp4")
LLAMA = {"model_type": "llama", "dtype": "bfloat16", "architectures": ["LlamaForCausalLM"]}
Q, K, V = (f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkv")
UP = "model.layers.0.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
NORM = "model.norm.weight"

_TYPES = {
    "BF16": BF16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "F8_E4M3": E4M3,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "U8": np.uint8,
    "I8": np.int8,
    "U32": np.uint32,
    "I32": np.int32,
    "I64": np.int64,
    "BOOL": np.bool_,
    "C64": np.complex64,
}


def noise(*shape, seed=0, size=0.05, dtype=BF16):
    return (np.random.default_rng(seed).standard_normal(shape) * size).astype(dtype)


def layer():
    """The tensors of a one-layer model, with unlike ranges."""
    shapes = {Q: (128, 128), K: (64, 128), V: (64, 128), UP: (256, 128), EMBEDDING: (40, 128)}
    tensors = {n: noise(*s, seed=i, size=0.02 * 3**i) for i, (n, s) in enumerate(shapes.items())}
    return {**tensors, NORM: noise(128)}


def file_bytes(header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def save_file(path, tensors, metadata=None):
    header, body = {"__metadata__": metadata} if metadata else {}, b""
    for name, values in tensors.items():
        label = next(label for label, kind in _TYPES.items() if values.dtype == kind)
        span = [len(body), len(body) + values.nbytes]
        header[name] = {"dtype": label, "shape": values.shape, "data_offsets": span}
        body += values.tobytes()
    Path(path).write_bytes(file_bytes(header, body))
    return path


def save(folder, tensors, config=None, *, shards=1):
    """Tensors are dealt to the shards in turn, so neighbours end up apart."""
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        save_file(folder / "model.safetensors", tensors)
        return folder
    files = {
        n: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, n in enumerate(tensors)
    }
    for file in {*files.values()}:
        save_file(folder / file, {name: tensors[name] for name in tensors if files[name] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def load(folder):
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        content = path.read_bytes()
        base = 8 + int.from_bytes(content[:8], "little")
        for name, entry in json.loads(content[8:base]).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                values = np.frombuffer(content[base + begin : base + end], _TYPES[entry["dtype"]])
                tensors[name] = values.reshape(entry["shape"]).copy()
    return tensors


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def without_history(files):
    """`contents`, less the record of the jobs and sources that made them."""
    found = {}
    for name, content in files.items():
        if name.endswith(".safetensors"):
            base = 8 + int.from_bytes(content[:8], "little")
            header = json.loads(content[8:base])
            header["__metadata__"].pop("ferrule", None)
            content = file_bytes(header, content[base:])
        found[name] = content.partition(b"\n\n## How this")[0] if name == "README.md" else content
    return found


def unpack(packed):
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
    return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def decode(tensors, name, tile=(128, 128)):
    """The float32 values of the weight `name`, in whichever dialect."""
    if f"{name}_blocks" in tensors:
        scales = 2.0 ** (tensors[f"{name}_scales"].astype(np.float32) - 127)
        values = unpack(tensors[f"{name}_blocks"]) * scales[..., None]
        return values.reshape(*values.shape[:2], -1).swapaxes(1, 2)
    codes = tensors.get(f"{name}_packed", tensors.get(name))
    values = unpack(codes) if codes.dtype == np.uint8 else codes.astype(np.float32)
    stored = tensors.get(f"{name}_scale", tensors.get(f"{name}_scale_inv"))
    if stored is None:
        return values
    scales = stored.astype(np.float32)
    if stored.dtype == np.uint8:
        scales = 2.0 ** (scales - 127)
    scales = scales / tensors.get(f"{name}_global_scale", 1) * tensors.get(f"{name}_scale_2", 1)
    if stored.itemsize == 1:
        scales = scales.repeat(values.shape[1] // scales.shape[1], 1)
    elif scales.size > 1 and scales.shape != (len(values), 1):
        scales = scales.repeat(tile[0], 0).repeat(tile[1], 1)[: len(values), : values.shape[1]]
    return values * scales


def snr(original, values):
    original = original.astype(np.float64)
    return 10 * np.log10((original**2).sum() / ((original - values) ** 2).sum())


def entry_of(report, name):
    return next(tensor for tensor in report.tensors if tensor.name == name)

"""Writes the files beside it. They came from commit 4447dea, and are never written again.

The tests also call `bits`, `operators` and `converted`, and compare with `expected.json`.
"""

import hashlib
import importlib.util
import itertools
import json
import pickle
import tarfile
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
import torch

import ferrule
from ferrule import recipes

HERE = Path(__file__).parent
DELAYED = recipes.Delayed("e5m2", history_len=3, margin=-1, algo="most_recent", hold_on_zero=True)
RECIPES = {
    **recipes.PRESETS,
    "cast": recipes.Cast("e3m2"),
    "current": recipes.Current("e5m2", pow2=True, epsilon=0.25, scale_dtype="float16"),
    "delayed": DELAYED,
    "blockwise": recipes.Blockwise("e4m3", (1, 128), False, 0.5, "bfloat16"),
    "mx": recipes.MX("e2m1", "search"),
    "nvfp4-2d": recipes.NVFP4((16, 16), "search"),
}
CHECKPOINTS = {
    "compressed-tensors": ("fp8", "fp8-channel", "fp8-block", "mxfp8", "mxfp4", "nvfp4"),
    "fp8": ("fp8-block",),
    "mxfp8": ("mxfp8",),
    "modelopt": ("nvfp4",),
}


def values(*shape):
    """The same numbers with any version of NumPy."""
    index = np.arange(1, np.prod(shape) + 1, dtype=np.uint64)
    uniform = [index**power * 2654435761 % 65521 / 65521 - 0.5 for power in (2, 3)]
    return (uniform[0] * uniform[1]).astype(np.float32).reshape(shape)


def quantized(x, name, *options, **more):
    if name == "delayed":
        more["state"] = DELAYED.update(DELAYED.init(), 0.5)
    return ferrule.quantize(x, RECIPES[name], *options, **more)


def digest(*arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def options():
    for name, layout in itertools.product(RECIPES, ("rowwise", "colwise")):
        yield name, layout, "compact"
        yield name, layout, "padded"
        if isinstance(RECIPES[name], recipes.MX | recipes.NVFP4):
            yield name, layout, "swizzled"


def bits():
    found = {}
    for case in options():
        q = quantized(values(160, 288), *case)
        scale = () if q.scale is None else (q.scale,)
        found[" ".join(case)] = digest(q.data, *scale, q.dequantize())
    return found


class Everything(torch.nn.Module):
    def forward(self, x):
        results = [DELAYED.update(DELAYED.init(like=x), ferrule.amax(x)).history]
        for name, layout, scale_layout in options():
            q = quantized(x, name, layout, scale_layout)
            results += [q.dequantize(), q.with_scale_layout("compact").dequantize("bfloat16")]
        results += [q.dequantize() for q in ferrule.quantize(x, "mxfp8", "both", seed=1)]
        q = ferrule.quantize(x, "nvfp4")
        for tensor in ("global_scale", "global_divisor"):
            parts = ferrule.Quantized.from_parts(q.data, q.scale, "nvfp4", **{tensor: 2.0})
            results.append(parts.dequantize())
        return [*results, recipes.NVFP4().tensor_scale(q.amax)[0]]


def operators():
    """The schema of each operator that an exported program may hold."""
    nodes = torch.export.export(Everything(), (torch.ones(128, 128),)).graph.nodes
    ours = [node.target for node in nodes if getattr(node.target, "namespace", "") == "ferrule"]
    return sorted({str(target._schema) for target in ours})


def write_model(folder, rows, columns, dtype=ml_dtypes.bfloat16):
    folder.mkdir()
    weight = values(2 * rows, columns).astype(dtype)
    tensors = {
        "model.layers.0.mlp.gate_proj.weight": weight[:rows],
        "model.layers.0.mlp.up_proj.weight": weight[rows:] / dtype(3),
        "model.norm.weight": np.ones(columns, dtype),
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {"model_type": "llama", "dtype": np.dtype(dtype).name}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read_model(folder):
    with ferrule.checkpoint.open(folder, framework="numpy") as opened:
        found = [opened[name] for name in sorted(opened)]
    return [t.dequantize("float32") if isinstance(t, ferrule.Quantized) else t for t in found]


def converted(folder):
    """What the converter makes of a model, by the model's type and the recipe."""
    found = {}
    for dtype in (ml_dtypes.bfloat16, np.float16, np.float32):
        source = write_model(folder / np.dtype(dtype).name, 256, 384, dtype)
        for recipe in CHECKPOINTS["compressed-tensors"]:
            result = folder / f"{source.name} {recipe}"
            ferrule.checkpoint.quantize(source, result, recipe)
            found[result.name] = digest(*read_model(result))
    return found


class Step(torch.nn.Module):
    def forward(self, q, state):
        x = ferrule.fake_quantize(q.dequantize(), "nvfp4")
        q = ferrule.quantize(x, DELAYED, "colwise", state=state)
        return q, DELAYED.update(state, q.amax)


def step_inputs(device="cpu"):
    x = torch.from_numpy(values(32, 32)).to(device)
    return ferrule.quantize(x, "mxfp8"), DELAYED.init(like=x)


def tensors(x):
    """One of each kind of `Quantized`."""
    q = ferrule.quantize(x, "nvfp4")
    return {
        **{name: quantized(x, name) for name in RECIPES},
        "colwise": ferrule.quantize(x, "mxfp4", "colwise", "swizzled"),
        "three axes": ferrule.quantize(x.reshape(1, 32, 32), "fp8-block", flatten_axis=1),
        "divisor": ferrule.Quantized.from_parts(
            q.data, q.scale, "nvfp4", dtype="bfloat16", global_divisor=3.0
        ),
    }


def descriptions():
    return {
        "recipes": RECIPES,
        "dtype": ferrule.dtype("bfloat16"),
        "device": ferrule.device("cuda:1"),
        "layout": ferrule.Layout.COLWISE,
    }


def main():
    assert importlib.util.find_spec("ferrule.quant.scheme"), "this is not the first release"
    x = values(32, 32)
    state = DELAYED.update(DELAYED.init(), 0.5)
    kernel = ferrule.kernel("v1::copy(x: T[n]) -> (y: T[n])")
    saved = {"tensors": tensors(x), "state": state, "kernels": [kernel, kernel.using("cpu")]}
    (HERE / "numpy.pickle").write_bytes(pickle.dumps({**saved, **descriptions()}))
    x = torch.from_numpy(x)
    state = DELAYED.update(DELAYED.init(like=x), 0.5)
    torch.save({"tensors": tensors(x), "state": state}, HERE / "tensors.pt")
    torch.save(descriptions(), HERE / "recipes.pt")
    program = torch.export.export(Step(), step_inputs())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the machine that wrote it.
    torch.export.save(program, HERE / "step.pt2")

    expected = {"bits": bits(), "operators": operators(), "checkpoints": {}}
    with tempfile.TemporaryDirectory() as scratch:
        expected["converted"] = converted(Path(scratch))
        source = write_model(Path(scratch, "small"), 128, 128)
        with tarfile.open(HERE / "checkpoints.tar.xz", "w:xz") as archive:
            for dialect, names in CHECKPOINTS.items():
                for recipe in names:
                    result = Path(scratch, f"{dialect} {recipe}")
                    ferrule.checkpoint.quantize(source, result, recipe, dialect=dialect)
                    expected["checkpoints"][result.name] = digest(*read_model(result))
                    archive.add(result, result.name)
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    with tarfile.open(HERE / "include.tar.xz", "w:xz") as archive:
        archive.add(Path(ferrule.__file__).parent / "include", "include")


if __name__ == "__main__":
    main()

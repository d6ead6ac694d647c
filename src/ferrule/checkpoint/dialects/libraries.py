"""Checkpoints made for other libraries, which may not load what Ferrule writes."""

from __future__ import annotations

import re

from ferrule.checkpoint.dialects.comfyui import MARKER, ComfyUI
from ferrule.checkpoint.dialects.mlx import Mlx
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.dialects.mxfp4 import GptOssOriginal
from ferrule.core.errors import CheckpointError, Code

# PEFT's names, and those of diffusers' older adapters and of Kohya's.
_LORA = re.compile(r"(.*?)[._]lora[._](A|B|down|up)\b.*", re.DOTALL)
_LIBRARIES = {ComfyUI.name: "ComfyUI", Mlx.name: "MLX", GptOssOriginal.name: "gpt-oss's own code"}
_MISTRAL = "a loader of Mistral's format"
# Each library's own names. They also tell a result whose source was such a checkpoint.
_OWN_NAMES = {
    _LIBRARIES[Mlx.name]: re.compile(r".*\.switch_(mlp|glu)\."),
    _LIBRARIES[GptOssOriginal.name]: re.compile(r"block\.\d+\.mlp\.mlp1_weight"),
    _MISTRAL: re.compile(r"layers\.\d+\.attention\.wq\.weight"),
}
# transformers stores these under Mistral's names.
_READ_AS_MISTRAL = ("mistral_large4", "mistral_large4_text")
# MLX keeps these as transformers has them. In others it renames, stacks, turns or offsets tensors.
_UNCHANGED_BY_MLX = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "smollm3")


def require_whole_model(model: Model) -> None:
    """Refuses a LoRA adapter: the libraries that apply one would take its codes for values."""
    names = model.weights.keys()
    adapted = [found for name in names if "lora" in name and (found := _LORA.fullmatch(name))]
    has_base = any(
        f"{found[1]}.{leaf}" in names
        for found in adapted
        for leaf in ("weight", "base_layer.weight")
    )
    matrices = sum(len(weight.shape) > 1 for weight in model.weights.values())
    if 2 * len(adapted) > matrices and not has_base:
        raise CheckpointError(
            f"{model.source.label} is a LoRA adapter ({adapted[0][0]}), and PEFT, diffusers and "
            "vLLM cannot load a quantized one; merge it into its base model, and quantize that",
            code=Code.FAILED_PRECONDITION,
        )


def result_warnings(model: Model, *, is_quantized: bool) -> list[str]:
    """What stands between a job's result and the library that its source was made for."""
    library = _library(model)
    if library == "diffusers":
        if is_quantized:
            return ["this is a diffusers model, and diffusers cannot load the quantized result"]
        return [_renaming("diffusers", "diffusion_pytorch_model")]
    if model.source.params and not is_quantized:
        return [_renaming("Mistral's format", "consolidated")]
    if not (library and is_quantized):
        return []
    return [
        f"the source was made for {library}, which may not load the result: that keeps the "
        "source's names for its layers, and is stored in another dialect"
    ]


def arranged_for(model: Model) -> str:
    """The library whose names and layout the tensors have, unless those are transformers' too."""
    if model.architecture.family in _READ_AS_MISTRAL:
        return "" if _library(model) == _MISTRAL else _library(model)
    for library, own in _OWN_NAMES.items():
        if any(map(own.match, model.weights)):
            return library
    library = _library(model)
    is_unchanged = (
        library == _LIBRARIES[Mlx.name] and model.architecture.family in _UNCHANGED_BY_MLX
    )
    return "" if is_unchanged else library


def _library(model: Model) -> str:
    """The other library that the checkpoint was made for, if there is one."""
    config, shards = model.source.config, model.source.shards
    is_diffusers = "_diffusers_version" in config or "_class_name" in config
    if is_diffusers or shards[0].path.name.startswith("diffusion_pytorch_model"):
        return "diffusers"
    if model.source.params:
        return _MISTRAL
    if model.dialect and model.dialect.name in _LIBRARIES:
        return _LIBRARIES[model.dialect.name]
    is_mlx = any(shard.metadata.get("format") == "mlx" for shard in shards)
    return _LIBRARIES[Mlx.name] if is_mlx else ""


def assumptions(model: Model) -> list[str]:
    """What was taken for granted in reading the checkpoint."""
    unmarked = (
        weight.packing.high_nibble_first and weight.module + MARKER not in model.source.tensors
        for weight in model.weights.values()
    )
    if not any(unmarked):
        return []
    return [
        "only the header marks the NVFP4 layers, so they are read as ComfyUI reads them, with the "
        "high nibble first and swizzled scales. If ModelOpt exported the file, its low nibble is "
        'first: write {"quantization_config": {"quant_method": "modelopt", "scale_layout": '
        '"swizzled"}}, or "compact", to config.json beside the file'
    ]


def _renaming(library: str, stem: str) -> str:
    return (
        f"{library} wants its weights in {stem}*.safetensors; rename the result's "
        "model*.safetensors, and its index and the names in that, if it has one"
    )

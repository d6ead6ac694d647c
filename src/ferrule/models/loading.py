"""Loads a checkpoint through transformers, which sees placeholders for its quantized weights."""

from __future__ import annotations

import os
import re
import tempfile
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from ferrule import checkpoint
from ferrule.checkpoint.checking.metadata import reading_notes
from ferrule.checkpoint.dialects.base import ReadOnlyDialect
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.source import Location, Source, open_source
from ferrule.checkpoint.findings import listed
from ferrule.core.errors import CheckpointError, Code, Error
from ferrule.models import classes, devices, packing
from ferrule.models.files import Files
from ferrule.models.quantizer import Origin, Quantizer
from ferrule.quant.formats import FLOAT_TYPES
from ferrule.quant.recipes import Recipe

_QUANTIZING = (
    *("rule", "recipe_for", "ignore", "dialect", "dynamic_activations", "loaders"),
    *("servers_only", "calibrate", "text", "tokens", "bits", "kv_cache", "progress"),
)
_REFUSED = {
    "token": "set HF_TOKEN, or log in with `hf auth login`",
    "cache_dir": "set HF_HUB_CACHE",
    "local_files_only": "set HF_HUB_OFFLINE=1",
    **dict.fromkeys(
        ("subfolder", "variant", "force_download", "proxies", "gguf_file", "state_dict"),
        "pass the folder that has the model's safetensors files",
    ),
    "quantization_config": "pass recipe=",
    **dict.fromkeys(
        ("tp_plan", "tp_size", "device_mesh", "distributed_config"),
        "packed layers are not split, but device_map= spreads them over devices",
    ),
}
# The converter's warnings about what it copied, and about how others would load its result.
_ABOUT_FILES = re.compile(r"not copied|(?!.*declares none$)[^:]*\b(vLLM|transformers)\b")
_IN_A_LAYER = re.compile(r"(^|\.)\d+\.")


def load(
    location: Location,
    auto_class: Any,
    recipe: Recipe | str | None,
    quantizes_inputs: bool,
    options: dict[str, Any],
) -> Any:
    for name, advice in _REFUSED.items():
        if options.pop(name, None):
            raise Error(f"from_pretrained takes no {name}; {advice}", code=Code.UNIMPLEMENTED)
    quantizing = {name: options.pop(name) for name in _QUANTIZING if name in options}
    if quantizing and recipe is None:
        raise Error(f"from_pretrained: {next(iter(quantizing))} needs a recipe")
    if quantizing.get("calibrate"):  # Then the converter runs the model's code too.
        quantizing["trust_remote_code"] = bool(options.get("trust_remote_code"))
    revision = options.pop("revision", None)
    if revision and not Path(os.path.expanduser(location)).exists():  # noqa: PTH111
        location = f"{location}@{revision}"
    source = open_source(location)
    # Placeholders follow the operations as autograd decomposes them.
    with torch.inference_mode(False), torch.no_grad():
        loader = Loader(source, auto_class, options)
        if recipe is None:
            model = Model.readable(source)
            for note in reading_notes(model):
                warn(note)
            return loader.load(model, quantizes_inputs=quantizes_inputs)
        # The converter streams, so that the plain model is never in memory.
        with tempfile.TemporaryDirectory(prefix="ferrule-") as scratch:
            report = checkpoint.quantize(location, Path(scratch, "model"), recipe, **quantizing)
            for warning in report.warnings:
                if not _ABOUT_FILES.match(warning):
                    warn(warning)
            model = Model.readable(Path(scratch, "model"))
            return loader.load(model, quantizes_inputs=quantizes_inputs)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


class Loader:
    """Settles the config and the class first, so that their errors come before any long work."""

    def __init__(self, source: Source, auto_class: Any, options: dict[str, Any]) -> None:
        self._source = source
        self._may_add_head = auto_class is not None
        self._placement = {key: options.pop(key) for key in devices.OPTIONS if key in options}
        self._returns_info = options.pop("output_loading_info", False)
        older = options.pop("torch_dtype", None)
        dtype = options.pop("dtype", None) or older or "auto"
        config, self._options = classes.read_config(source, options)
        # The hub's kernels replace whole blocks, and would expand their weights for every call.
        self._options.setdefault("use_kernels", False)
        dtype = (config.dtype or _stored_dtype(source)) if dtype == "auto" else dtype
        self._dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
        if self._dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise Error(f"dtype is expected to be float32, bfloat16 or float16, but got {dtype}")
        trusts = options.get("trust_remote_code")
        self._class, self._config = classes.resolve(config, auto_class, trusts)

    def assemble(self, files: Files) -> tuple[Any, dict[str, Any]]:
        """The model with its placeholders still in it, and transformers' account of the loading."""
        source = self._source
        if (source.folder / GENERATION_CONFIG_NAME).is_file():
            generation = GenerationConfig.from_pretrained(source.folder)
            self._options.setdefault("generation_config", generation)
        model, info = self._class.from_pretrained(
            None,
            config=self._config,
            state_dict=files.state_dict(self._dtype),
            dtype=self._dtype,
            output_loading_info=True,
            **self._options,
        )
        self._require_whole(info["missing_keys"], info["unexpected_keys"])
        return model, info

    def load(self, stored: Model, *, quantizes_inputs: bool) -> Any:
        source, files = self._source, Files(stored, quantizes_inputs=quantizes_inputs)
        model, info = self.assemble(files)
        for reason, names in packing.fill(model, files).items():
            warn(f"these weights are expanded, as {reason}: {listed(names)}")
        # Other libraries look for the tokenizer there, and know nothing of `@revision`.
        is_known = "@" not in source.label and source.path == source.folder
        model.name_or_path = source.label if is_known else str(source.folder)
        model.config.name_or_path = model.name_or_path
        Quantizer(self._origin(stored, files)).attach(model)
        devices.place(model, **self._placement)
        return (model, info) if self._returns_info else model

    def _require_whole(self, missing: Collection[str], unused: Collection[str]) -> None:
        """transformers fills what is missing with random numbers, which suits only a new head."""
        if lost := [n for n in missing if _IN_A_LAYER.search(n) or not self._may_add_head]:
            others = f"; it has no use for {listed(unused):.300}" if unused else ""
            raise CheckpointError(
                f"{self._source.label} lacks {listed(lost):.300}, which "
                f"{self._class.__name__} needs{others}",
                code=Code.FAILED_PRECONDITION,
            )

    def _origin(self, stored: Model, files: Files) -> Origin:
        source = self._source
        # transformers has rearranged what was made for another library.
        is_foreign = isinstance(stored.dialect, ReadOnlyDialect)
        return Origin(
            Path(source.label).name.strip(".") or source.path.name,
            {name: source.folder / name for name in source.companions().wanted},
            {} if is_foreign else stored.source.quantization,
            {**stored.source.shards[0].metadata, "format": "pt"},
            files.cache_scales(),
        )


def _stored_dtype(source: Source) -> str:
    """That of the largest plain tensor, as scales may be float32 in any model."""
    floats = [t for t in source.tensors.values() if t.dtype in FLOAT_TYPES]
    return max(floats, key=lambda tensor: tensor.count).dtype.name if floats else "bfloat16"

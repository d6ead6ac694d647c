"""Hands a packed model's weights to the checkpoint writer, under the names that its files use."""

from __future__ import annotations

import copy
import functools
import json
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from ferrule.checkpoint.conversion import held
from ferrule.checkpoint.conversion.held import Held
from ferrule.checkpoint.files.io import reporting
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.source import Location, open_source
from ferrule.checkpoint.findings import listed
from ferrule.checkpoint.model import stacks
from ferrule.checkpoint.model.families import Architecture
from ferrule.checkpoint.reports import Report
from ferrule.core.errors import CheckpointError, Code, Error
from ferrule.kernels.adapter import adapter_for
from ferrule.models.placeholders import Assembly, Original, Piece, Placeholder
from ferrule.models.quantizer import Origin, Quantizer, packed_modules
from ferrule.nn import export
from ferrule.nn.parts import Part
from ferrule.nn.wrappers import unwrapped


def save(model: Any, destination: Location, options: dict[str, Any]) -> Report:
    _require_savable(model)
    model = unwrapped(model)
    origin, lost = _origin(model)
    with torch.inference_mode(False), torch.no_grad():
        model, differences = export.served(model)
    if not packed_modules(model):
        raise _refusal("has no packed weights, and no layers that ferrule.nn.convert has converted")
    config = _config(model)
    layout = stacks.layout_of(Architecture(config, {}))
    with torch.inference_mode(False), torch.no_grad():
        state = revert_weight_conversion(model, _state_dict(model))
        if not layout and any(isinstance(t, Placeholder) and t.ndim == 3 for t in state.values()):
            # Its source had stacks, as MLX's have. Without that history, the family's form is used.
            fresh = copy.copy(model)
            fresh._weight_conversions = None
            state = revert_weight_conversion(fresh, _state_dict(model))
        weights = {name: Held(tensor) for name, tensor in origin.cache_scales.items()}
        for name, tensor in state.items():
            weights.update(_held(name, tensor, layout))
    with tempfile.TemporaryDirectory(prefix="ferrule-") as scratch:
        folder = Path(scratch, origin.name)
        lost += _gather_files(model, origin, folder)
        report = held.write(
            weights, folder, config, origin.quantization, origin.metadata, destination, **options
        )
    notes = (*differences, *lost, *report.warnings)
    for note in notes:  # Few callers read the report.
        warnings.warn(note, stacklevel=3)
    return replace(report, source=model.name_or_path, warnings=notes)


def _require_savable(given: Any) -> None:
    model = unwrapped(given) if isinstance(given, torch.nn.Module) else given
    if getattr(getattr(given, "active_peft_config", None), "is_prompt_learning", False):
        raise _refusal("has a learned prompt, which cannot be merged into weights")
    if not isinstance(model, PreTrainedModel):
        raise _refusal(f"is expected to be a transformers model, but got {type(model).__name__}")
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.is_meta for tensor in tensors):
        raise _refusal("is partly offloaded; load it without device_map")
    if any(adapter_for(tensor).is_sharded(tensor) for tensor in tensors):
        raise _refusal(
            "is sharded; load its full state_dict into a model that is converted alike, and cast "
            "to the param_dtype that it trained in"
        )


def _refusal(problem: str) -> Error:
    return Error(f"save_pretrained: the model {problem}", code=Code.FAILED_PRECONDITION)


def _origin(model: PreTrainedModel) -> tuple[Origin, list[str]]:
    """With a warning, if transformers loaded the model from files that are gone."""
    quantizer, name = getattr(model, "hf_quantizer", None), model.name_or_path
    if isinstance(quantizer, Quantizer):
        return quantizer.origin, []
    if not name:
        return Origin(), []
    try:
        revision = getattr(model.config, "_commit_hash", None)
        config = cached_file(name, CONFIG_NAME, revision=revision, local_files_only=True)
        source = open_source(Path(config).parent)
    except (OSError, ValueError, CheckpointError) as error:
        return Origin(), [f"no tokenizer was copied, as {name} cannot be read: {error}"]
    companions = {path: source.folder / path for path in source.companions().wanted}
    return Origin(Path(name).name.strip(".") or "model", companions), []


def _config(model: PreTrainedModel) -> Json:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for part in (config, *filter(None, (getattr(config, key) for key in config.sub_configs))):
        part.dtype = model.dtype
    document: Json = json.loads(config.to_json_string())
    return document


def _state_dict(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The plain model's, with placeholders, and with one name for each tied weight."""
    state = dict(model.state_dict())
    for path, module in packed_modules(model).items():
        for key in module.packed_buffers:
            state.pop(f"{path}.{key}", None)
        for leaf in module.packed_names:
            name, (parts, transposed) = f"{path}.{leaf}", module.packed(leaf)
            originals = [Original(name, p.q.shape, p, functools.partial(_values, p)) for p in parts]
            state[name] = Placeholder(Assembly.of(*originals, transposed=transposed), model.dtype)
    for target, source in model.all_tied_weights_keys.items():
        if target in state and source in state and _is_same(state[target], state[source]):
            del state[target]
    return state


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if isinstance(first, Placeholder) != isinstance(second, Placeholder):
        return False
    # Packed weights cannot change, though a move to another device copies them one by one.
    return isinstance(first, Placeholder) or first.data_ptr() == second.data_ptr()


def _values(part: Part, matrix: int) -> torch.Tensor:
    return (part.matrix(matrix) if len(part.q.shape) == 3 else part).q.dequantize(torch.float32)


def _held(
    name: str, tensor: torch.Tensor, layout: stacks.Layout | None
) -> Iterator[tuple[str, Held]]:
    if not isinstance(tensor, Placeholder):
        yield name, Held(tensor)
        return
    assembly = tensor.assembly
    first = assembly.matrices[0]
    if len(first) == 1 and not assembly.is_stack:
        yield name, _matrix(first[0], assembly.transposed)
        return
    for stack, leaves in (stacks.Layout().parts | layout.parts).items() if layout else ():
        if name.endswith(f".{stack}") and len(leaves) == len(first):
            block = name.removesuffix(stack)
            for expert, pieces in enumerate(assembly.matrices):
                for leaf, piece in zip(leaves, pieces, strict=True):
                    yield f"{block}experts.{expert}.{leaf}.weight", _matrix(piece)
            return
    original = first[0].original
    if assembly != Assembly.of(original, transposed=assembly.transposed):
        raise Error(f"no dialect has a form for the parts of {name}", code=Code.UNIMPLEMENTED)
    yield name, Held(original.key.q, assembly.transposed, original.key.input_scale)


def _matrix(piece: Piece, transposed: bool = False) -> Held:
    part = piece.original.key
    part = part.matrix(piece.matrix) if len(piece.original.shape) == 3 else part
    return Held(part.q, transposed, part.input_scale)


def _gather_files(model: PreTrainedModel, origin: Origin, folder: Path) -> list[str]:
    """Returns a warning if the source's files are gone, which is no reason to lose the weights."""
    gone = [name for name, path in origin.companions.items() if not path.is_file()]
    with reporting("write", folder):
        folder.mkdir()
        for name in origin.companions.keys() - gone:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(origin.companions[name], folder / name)
        if model.can_generate():
            model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
    return [f"not copied, as the source no longer has them: {listed(gone)}"] if gone else []

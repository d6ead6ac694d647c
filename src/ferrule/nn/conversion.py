"""Converts the layers of a PyTorch model in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn
from warnings import warn

import torch
from torch import nn

from ferrule.checkpoint.conversion.defaults import converter_recipe
from ferrule.checkpoint.conversion.selection import matcher
from ferrule.checkpoint.findings import listed
from ferrule.checkpoint.model.families import Role
from ferrule.core import saving
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import Code, Error
from ferrule.kernels.adapter import adapter_for
from ferrule.nn import experts, forms, qat, training
from ferrule.nn.converted import Converted
from ferrule.nn.export import require_finite
from ferrule.nn.layers import Checkpoint, Layer, layers_of
from ferrule.nn.packed import PackedModule
from ferrule.quant.options import choose
from ferrule.quant.recipes import Recipe, label_of
from ferrule.quant.training import Training, resolve, resolve_training, shape_misfit

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
#: Training recipes leave these in high precision.
_SENSITIVE = (Role.HEAD, Role.TIED_HEAD, Role.ROUTER)
_Choices = dict[nn.Module, dict[str, Recipe]]


@saving.saved_in("ferrule.nn")
@dataclass(frozen=True)
class Report:
    """What `convert` did to each module that has a weight of two or more axes."""

    #: By name, the recipe or the format.
    converted: Mapping[str, str]
    #: By name, the reason.
    skipped: Mapping[str, str]
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [
            *(f"converted to {recipe}: {names}" for recipe, names in _grouped(self.converted)),
            *(f"left alone: {names} ({reason})" for reason, names in _grouped(self.skipped)),
            *(f"warning: {warning}" for warning in self.warnings),
        ]
        return "\n".join(lines)


def _grouped(values: Mapping[str, str]) -> list[tuple[str, str]]:
    names = defaultdict(list)
    for name, value in values.items():
        names[value].append(name or "the model")
    return [(value, listed(each)) for value, each in names.items()]


@saving.saved_in("ferrule.nn")
def convert(
    model: nn.Module,
    recipe: Recipe | Training | str,
    mode: Literal["train", "qat", "packed"] = "train",
    ignore: Iterable[str] = (),
    *,
    stochastic: bool | None = None,
    loaders: Iterable[str] = (),
) -> Report:
    """Converts the linear layers and the experts of `model` in place, and reports on the rest.

    "train" quantizes all three products, as `Linear` does, whose option `stochastic` is. "qat"
    rounds the weights alone, exactly as `ferrule.save_pretrained` will store them, for the
    `loaders` of `checkpoint.quantize`. "packed" rounds them so once, and keeps only the codes.
    `ignore` has patterns of names, as for `checkpoint.quantize`.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"convert: model is expected to be a torch.nn.Module, not {type(model)}")
    trains = choose("convert: mode", mode, ("train", "qat", "packed")) == "train"
    if (loaders and trains) or (stochastic is not None and not trains):
        raise Error(f"convert: mode={mode!r} takes no {'loaders' if trains else 'stochastic'}")
    _check_recipe(recipe, mode)
    loaders = [loaders] if isinstance(loaders, str) else [*loaders]
    layers = layers_of(model)
    warnings: list[str] = []
    skipped = _unfit(layers, mode) | _ignored(layers, ignore, warnings)

    # Nothing changes until all is decided, so that an error leaves the model as it was.
    if trains:
        chosen = resolve_training(recipe)
        skipped = _unfit_to_train(layers, chosen, skipped) | skipped
    else:
        assert not isinstance(recipe, Training)
        recipes = _stored_recipes(layers, recipe, skipped, loaders, warnings)
    taken = [layer for layer in layers if layer.name not in skipped]
    if not taken:
        reasons = Report({}, skipped) if skipped else "it has no linear layers"
        raise Error(f"convert: no layer can be converted; {reasons}", code=Code.FAILED_PRECONDITION)

    if mode == "packed":
        require_finite("convert", {layer.name: layer.module for layer in taken})

    converted = {}
    for name, module, place, _, _ in taken:
        if isinstance(module, Converted):
            module._restore()
        if trains:
            training.train_in(module, chosen, stochastic)
            converted[name] = chosen._label
        else:
            qat.round_in(module, recipes[module], place)
            converted[name] = listed({r._format.name: None for r in recipes[module].values()})
    if mode == "packed":
        _pack(taken)
    _avoid_fused_paths(model)
    for layer in layers:
        if layer.name in skipped and isinstance(layer.module, Converted):
            skipped[layer.name] += "; it stays as it was converted before"
    in_order = {layer.name: skipped[layer.name] for layer in layers if layer.name in skipped}
    for warning in warnings:  # Few callers read the report.
        warn(warning, stacklevel=2)
    return Report(converted, in_order, tuple(warnings))


def _check_recipe(recipe: Recipe | Training | str, mode: str) -> None:
    found = resolve(recipe)
    if mode == "train":
        return
    if isinstance(found, Training):
        raise Error(
            f"convert: mode={mode!r} quantizes weights alone, so it takes a recipe such as "
            "'nvfp4', and no training recipe"
        )
    if found._rule.is_delayed or found._format.scale is None:
        raise Error(f"convert: no checkpoint holds weights as {label_of(found)}")


def _ignored(layers: Sequence[Layer], ignore: Iterable[str], warnings: list[str]) -> dict[str, str]:
    found: list[str] = []
    for pattern in [ignore] if isinstance(ignore, str) else ignore:
        matches = matcher(pattern)
        names = [
            layer.name
            for layer in layers
            if matches(layer.name)
            or any(matches(f"{layer.name}.{leaf}") for leaf in forms.weight_names(layer.module))
        ]
        if not names:
            warnings.append(f"the pattern {pattern} in ignore matches no layer")
        found += names
    return dict.fromkeys(found, "matches ignore")


def _unfit(layers: Sequence[Layer], mode: str) -> dict[str, str]:
    """The layers that no recipe suits, each with the reason."""
    embedded = {id(p) for e in layers if _is_embedding(e.module) for p in e.module.parameters()}
    kinds: Mapping[Any, object] = training.KINDS if mode == "train" else qat.KINDS
    found = {}
    for name, module, place, _, _ in layers:
        weights = [module._parameters.get(leaf) for leaf in forms.weight_names(module)]
        if isinstance(module, PackedModule):
            found[name] = "its weight is packed, until model.dequantize()"
        elif forms.form_of(module) not in kinds:
            found[name] = _why_unknown(module)
        elif place and isinstance(place.parent, nn.MultiheadAttention):
            found[name] = "MultiheadAttention reads its weight, and never calls it"
        elif not weights or any(w is None or nn.parameter.is_lazy(w) for w in weights):
            found[name] = "its weight is computed, or not initialized yet"
        elif odd := [weight.dtype for weight in weights if weight.dtype not in _FLOATS]:
            found[name] = f"its weight is {odd[0]}, and not bfloat16, float16 or float32"
        elif "forward" in vars(module):
            found[name] = "its forward has been replaced, as by a device_map"
        elif hasattr(module, "set_reshard_after_forward"):
            found[name] = "it is sharded already; convert before fully_shard"
        elif isinstance(module, Converted) and "_plain_class" not in vars(type(module)):
            found[name] = f"{type(module).__name__} is derived from ferrule.nn.Linear"
        elif mode != "train" and any(id(weight) in embedded for weight in weights):
            found[name] = Role.TIED_HEAD.value
        elif mode == "packed" and any(w.is_meta or adapter_for(w).is_sharded(w) for w in weights):
            found[name] = "its weight is sharded, or on the meta device"
    return found


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag))


def _why_unknown(module: nn.Module) -> str:
    if _is_embedding(module):
        return "an embedding, which has no product"
    if forms.form_of(module) is forms.Conv1D:
        return Role.CONV1D.value
    if isinstance(module, nn.Linear):
        return f"{type(module).__name__} has a forward of its own"
    return f"{type(module).__name__} is neither a linear layer nor experts that Ferrule knows"


def _by_owner(layers: Sequence[Layer]) -> dict[Any, list[Layer]]:
    found = defaultdict(list)
    for layer in layers:
        found[layer.owner].append(layer)
    return found


def _unfit_to_train(
    layers: Sequence[Layer], recipe: Training, skipped: Mapping[str, str]
) -> dict[str, str]:
    found = {}
    for owner, members in _by_owner(layers).items():
        checkpoint = None if owner is None else Checkpoint(owner, members)
        for layer in (layer for layer in members if layer.name not in skipped):
            weights = [forms.oriented(layer.module, n) for n in forms.weight_names(layer.module)]
            reasons = [recipe._misfit(*weight.shape[-2:]) for weight in weights]
            if checkpoint and checkpoint.role(layer) in _SENSITIVE:
                found[layer.name] = checkpoint.role(layer).value
            elif any(reasons):
                found[layer.name] = next(filter(None, reasons))
    return found


def _stored_recipes(
    layers: Sequence[Layer],
    recipe: Recipe | str,
    skipped: dict[str, str],
    loaders: Sequence[str],
    warnings: list[str],
) -> _Choices:
    """Adds the layers that a checkpoint would hold unquantized to `skipped`."""
    found: _Choices = {}
    for owner, members in _by_owner(layers).items():
        taken = [layer for layer in members if layer.name not in skipped]
        if owner is None or not taken:
            choices = {layer.module: _own_recipes(layer.module, recipe) for layer in taken}
        else:
            left = [layer for layer in members if layer.name in skipped]
            choices, notes = Checkpoint(owner, members).recipes(recipe, left, loaders)
            warnings += notes
        for name, module, *_ in taken:
            own = {leaf: choices[module][leaf] for leaf in forms.weight_names(module)}
            found[module] = {leaf: each for leaf, each in own.items() if isinstance(each, Recipe)}
            if not found[module]:
                skipped[name] = str(next(iter(own.values())))
    return found


def _own_recipes(module: nn.Module, recipe: Recipe | str) -> dict[str, Recipe | str]:
    """For a layer outside any transformers model, where no loader has a say."""
    chosen = resolve_training(recipe).weight
    found: dict[str, Recipe | str] = {}
    for name in forms.weight_names(module):
        weight = forms.oriented(module, name)
        parts = len(experts.projections(module, name)) if weight.ndim == 3 else 1
        shape = (weight.shape[-2] // parts, weight.shape[-1])
        if isinstance(recipe, str):
            chosen = converter_recipe(chosen._format, None, find_dtype(weight.dtype))
        found[name] = shape_misfit(chosen, False, *shape) or chosen
    return found


def _pack(layers: Sequence[Layer]) -> None:
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.place and layer.place.parent].append(layer.module)
    for modules in groups.values():
        qat.pack_together(modules)
    for owner in {layer.owner for layer in layers} - {None}:
        vars(owner)["save_pretrained"] = _refuse_saving


def _refuse_saving(*_: object, **__: object) -> NoReturn:
    """transformers would write the codes under names that no loader knows."""
    raise Error(
        "the model's weights are packed; call ferrule.save_pretrained(model, folder)",
        code=Code.FAILED_PRECONDITION,
    )


def _avoid_fused_paths(model: nn.Module) -> None:
    """To evaluate, PyTorch's encoder would read the weights of its layers and not call them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False

"""Makes the packed model that a converted or adapted one is served as."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ferrule.checkpoint.conversion.defaults import converter_recipe
from ferrule.checkpoint.findings import listed
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import CheckpointError, Code, Error
from ferrule.nn import adapters, experts, forms, rounding
from ferrule.nn.converted import Converted
from ferrule.nn.layers import Checkpoint, Layer, children, layers_of, unwrapped
from ferrule.nn.packed import PackedLinear, PackedModule, pack
from ferrule.nn.parts import Packed, Part
from ferrule.nn.qat import QatLinear, QatModule
from ferrule.nn.training import TrainingModule, without_state
from ferrule.quant.formats import E2M1, E4M3
from ferrule.quant.ops.quantize import fake_quantize
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import NVFP4, Recipe


def pack_together(modules: Sequence[QatModule]) -> None:
    """They may share a scale, so none changes until all are quantized."""
    weights = [module.packed_weights() for module in modules]
    for module, own in zip(modules, weights, strict=True):
        module.restore()
        pack(module, own)


def served(model: Any) -> tuple[Any, list[str]]:
    """A packed twin of a transformers model, and a warning for each way in which it differs.

    `model` stays as it is. The two share the tensors that need no change.
    """
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    twin = copy.deepcopy(model, shared)
    warnings = _unused_layers(layers_of(twin))
    rounded_again = _merge_and_pack(twin, "", twin.all_tied_weights_keys)
    _pack_trained(twin)
    if rounded_again:
        warnings.append(
            f"the adapters of {listed(rounded_again)} were merged and the sums rounded, which "
            "erases a small update; train plain LoRA after ferrule.nn.convert(model, recipe, "
            "'qat') for an export that is exact"
        )
    return twin, warnings


def _unused_layers(layers: Sequence[Layer]) -> list[str]:
    ran = {
        layer.name: layer.module._has_run for layer in layers if isinstance(layer.module, QatModule)
    }
    unused = [name for name, has_run in ran.items() if not has_run]
    if not unused or len(unused) == len(ran):
        return []
    return [
        f"the model never called {listed(unused)}; if it reads their weights directly, it trained "
        "with them unrounded, and they belong in convert's ignore"
    ]


def _merge_and_pack(parent: nn.Module, prefix: str, tied: dict[str, str]) -> list[str]:
    """Goes one module's children at a time, so that few weights are expanded at once.

    Returns the names of the layers that were not trained with their adapters rounded in.
    """
    inexact: list[str] = []
    before: dict[str, Part] = {}
    for name, child in children(parent).items():
        child = parent._modules[name] = unwrapped(child)
        base = adapters.base_of(child)
        has_copies = "modules_to_save" in child._modules or "token_adapter" in child._modules
        if not (has_copies or adapters.is_adapted(child)):
            continue
        if f"{prefix}{name}.weight" in (*tied, *tied.values()):
            raise Error(
                f"save_pretrained: {prefix}{name} has an adapter and is tied to another layer; "
                "untie them, or call merge_and_unload() first",
                code=Code.FAILED_PRECONDITION,
            )
        if isinstance(base, QatLinear) and adapters.is_plain_lora(child):
            continue
        if adapters.is_applied(child) and isinstance(base, Converted):
            inexact.append(prefix + name)
            if isinstance(base, PackedLinear):
                before[name] = base.packed("weight").parts[0]
        parent._modules[name] = _merged(child, has_copies or adapters.is_applied(child))
    _repack(parent, before)

    bases = {name: adapters.base_of(child) for name, child in children(parent).items()}
    pack_together([*{base: None for base in bases.values() if isinstance(base, QatModule)}])
    parent._modules.update(bases)
    for name, child in bases.items():
        inexact += _merge_and_pack(child, f"{prefix}{name}.", tied)
    return inexact


def _merged(adapter: Any, merges: bool) -> nn.Module:
    base = adapters.base_of(adapter)
    if merges:
        if isinstance(base, PackedModule):
            base.unpack(requires_grad=False)
        for module in base.modules():  # PEFT writes into them, and they are the original's.
            for name, parameter in module.named_parameters(recurse=False):
                module._parameters[name] = nn.Parameter(parameter.clone(), requires_grad=False)
    if hasattr(adapter, "unload_and_optionally_merge_module"):
        return adapter.unload_and_optionally_merge_module(merges, False, None)
    if merges:
        adapter.merge()
    return base


def _repack(parent: nn.Module, before: dict[str, Part]) -> None:
    """Gives merged layers their formats again. Under NVFP4 their fused neighbours follow."""
    for layer in layers_of(parent) if before else ():
        if layer.name not in before or isinstance(layer.module, PackedModule):
            continue
        group, format = {layer.name: before[layer.name]}, before[layer.name].q._spec.format
        for name in layer.place.fused if layer.place and format.has_tensor_scale else ():
            other = parent._modules[name]
            part = other.packed("weight").parts[0] if isinstance(other, PackedLinear) else None
            part = before.get(name, part)
            if part and part.q._spec.format == format:
                group[name] = part
        modules = {name: parent._modules[name] for name in group}
        for module in modules.values():
            if isinstance(module, PackedModule):
                module.unpack(requires_grad=False)
        amax = None
        if format.has_tensor_scale:
            needed = rounding.shared_amax(module.weight for module in modules.values())
            amax = _amax_on_the_same_grid(group[layer.name].q, needed)
        for name, part in group.items():
            weight = modules[name].weight
            recipe = converter_recipe(format, None, find_dtype(weight.dtype))
            q = rounding.quantized(weight, recipe, amax, divides=part.q.global_scale is None)
            pack(modules[name], {"weight": Packed((part._replace(q=q),))})


def _amax_on_the_same_grid(q: Quantized, needed: torch.Tensor) -> torch.Tensor:
    """The old one times a power of two. Any other would round the unchanged values anew."""
    largest, stored = E2M1.max * E4M3.max, q._tensor_scale
    old = largest / stored if q.global_scale is None else largest * stored
    return old * torch.exp2(torch.log2(needed / old).ceil().clamp(min=0))


def _pack_trained(model: nn.Module) -> None:
    """Gives each layer of mode "train" the weight of its forward product.

    It is packed where the converter would store that format, and plain where a loader could not
    read it.
    """
    layers = layers_of(model)
    by_recipe: dict[Recipe, list[Layer]] = {}
    for layer in layers:
        if isinstance(layer.module, TrainingModule):
            by_recipe.setdefault(without_state(layer.module.recipe).weight, []).append(layer)
    checkpoint = Checkpoint(model, layers)
    for recipe, members in by_recipe.items():
        # Square NVFP4 blocks are stored as rows of 16 that have the same scale.
        stored = NVFP4() if isinstance(recipe, NVFP4) else recipe
        try:
            choices, _ = checkpoint.recipes(stored, [e for e in layers if e not in members], ())
        except CheckpointError as error:
            raise CheckpointError(
                f"save_pretrained: {error}; convert the model with mode='packed' first",
                code=error.code,
            ) from None
        for _, module, *_ in members:
            module.restore()
            fits = all(choices[module][name] == stored for name in forms.weight_names(module))
            if fits and not experts.form_of(module):
                q = rounding.quantized(module.weight, recipe, None)
                pack(module, {"weight": Packed((Part(q),))})
            else:
                _round_plain(module, recipe)


def _round_plain(module: nn.Module, recipe: Recipe) -> None:
    for name in forms.weight_names(module):
        weight = forms.oriented(module, name)
        matrices = weight if weight.ndim == 3 else weight[None]
        values = torch.stack([fake_quantize(matrix, recipe) for matrix in matrices]).view_as(weight)
        values = values.mT.contiguous() if forms.is_transposed(module) else values
        module._parameters[name] = nn.Parameter(values)

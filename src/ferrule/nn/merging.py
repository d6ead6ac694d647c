"""Merges a model's adapters into its weights, and packs the layers that were trained rounded."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch import nn

from ferrule.checkpoint.conversion.defaults import converter_recipe
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import Code, Error
from ferrule.nn import rounding, wrappers
from ferrule.nn.converted import Converted
from ferrule.nn.layers import children, layers_of
from ferrule.nn.packed import PackedLinear, PackedModule, pack
from ferrule.nn.parts import Packed, Part
from ferrule.nn.qat import QatModule, pack_together
from ferrule.quant.formats import E2M1, E4M3
from ferrule.quant.quantized import Quantized

_Codes: TypeAlias = dict[nn.Module, dict[str, Packed]]


def merge_and_pack(model: Any) -> list[str]:
    """Returns the names of the layers that were not trained with their adapters rounded in."""
    return _merge_and_pack(model, "", model.all_tied_weights_keys, _trained_codes(model))


def _trained_codes(model: nn.Module) -> _Codes:
    """Taken before anything is unwrapped, as that can change which layers share a scale."""
    found = {}
    for module in model.modules():  # An adapter comes before its base layer.
        base = wrappers.base_of(module)
        if not isinstance(base, QatModule) or base in found:
            continue
        if wrappers.is_weight_lora(module):
            # The adapted weight exists only while the adapter calls the layer.
            base.forward = lambda _, base=base: base.packed_weights()
            found[base] = module(torch.empty(0))
            del base.forward
        elif module is base:
            found[base] = base.packed_weights()
    return found


def _merge_and_pack(
    parent: nn.Module, prefix: str, tied: dict[str, str], trained: _Codes
) -> list[str]:
    """Goes one module's children at a time, so that few weights are expanded at once."""
    inexact: list[str] = []
    before: dict[str, Part] = {}
    for name, child in children(parent).items():
        child = parent._modules[name] = wrappers.unwrapped(child)
        base = wrappers.base_of(child)
        has_copies = "modules_to_save" in child._modules or "token_adapter" in child._modules
        if not (has_copies or wrappers.is_adapted(child)):
            continue
        if f"{prefix}{name}.weight" in (*tied, *tied.values()):
            raise Error(
                f"save_pretrained: {prefix}{name} has an adapter and is tied to another layer; "
                "untie them, or call merge_and_unload() first",
                code=Code.FAILED_PRECONDITION,
            )
        if base in trained and (wrappers.is_plain_lora(child) or wrappers.is_weight_lora(child)):
            continue
        if wrappers.is_applied(child) and isinstance(base, Converted):
            inexact.append(prefix + name)
            if isinstance(base, PackedLinear):
                before[name] = base.packed("weight").parts[0]
            elif isinstance(base, QatModule):  # Its new maximum is its fused neighbours' too.
                for member in (name, *(base._place.fused if base._place else ())):
                    trained.pop(wrappers.base_of(parent._modules[member]), None)
        parent._modules[name] = _merged(child, has_copies or wrappers.is_applied(child))
    _repack(parent, before)

    bases = {name: wrappers.base_of(child) for name, child in children(parent).items()}
    rounded = [*{base: None for base in bases.values() if isinstance(base, QatModule)}]
    pack_together(rounded, trained)
    parent._modules.update(bases)
    for name, child in bases.items():
        inexact += _merge_and_pack(child, f"{prefix}{name}.", tied, trained)
    return inexact


def _merged(adapter: Any, merges: bool) -> nn.Module:
    base = wrappers.base_of(adapter)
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

"""Makes the packed model that a converted or adapted one is served as."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ferrule.checkpoint.findings import listed
from ferrule.core.errors import CheckpointError
from ferrule.nn import experts, forms, rounding
from ferrule.nn.converted import Converted, Trainable
from ferrule.nn.layers import Checkpoint, Layer, layers_of
from ferrule.nn.merging import merge_and_pack
from ferrule.nn.packed import pack
from ferrule.nn.parts import Packed, Part
from ferrule.nn.training import TrainingModule, without_state
from ferrule.nn.wrappers import base_of
from ferrule.quant.ops.quantize import fake_quantize
from ferrule.quant.recipes import NVFP4, Recipe


def served(model: Any) -> tuple[Any, list[str]]:
    """A packed twin of a transformers model, and a warning for each way in which it differs.

    `model` stays as it is. The two share the tensors that need no change.
    """
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    twin = copy.deepcopy(model, shared)
    rounded = {n: m for n, m in twin.named_modules() if isinstance(base_of(m), Converted)}
    require_finite("save_pretrained", rounded)
    warnings = _unlike_training(layers_of(twin))
    rounded_again = merge_and_pack(twin)
    _pack_trained(twin)
    if rounded_again:
        warnings.append(
            f"the adapters of {listed(rounded_again)} were merged and the sums rounded, which "
            "erases a small update; train plain LoRA after ferrule.nn.convert(model, recipe, "
            "'qat') for an export that is exact"
        )
    return twin, warnings


def require_finite(caller: str, modules: Mapping[str, nn.Module]) -> None:
    """Codes would hide NaN and infinity."""
    for prefix, module in modules.items():
        for name, parameter in module.named_parameters(prefix):
            if parameter.ndim > 1 and not parameter.isfinite().all():
                raise CheckpointError(f"{caller}: {name} holds NaN or an infinity")


def _unlike_training(layers: Sequence[Layer]) -> list[str]:
    """Warnings for the layers whose stored codes will not be those that they computed with."""
    unused, cast, any_ran = [], [], False
    for name, module, *_ in layers:
        # PEFT keeps the original of a module in modules_to_save, and never calls it.
        if not isinstance(module, Trainable) or name.endswith(".original_module"):
            continue
        # Experts run eagerly even in a compiled model, whose other layers note no calls.
        any_ran |= module._ran_in is not None and not experts.form_of(module)
        if module._ran_in is None:
            unused.append(name)
        elif module._ran_in != forms.oriented(module, forms.weight_names(module)[0]).dtype:
            cast.append(name)
    warnings = []
    if unused and any_ran:
        warnings.append(
            f"the model never called {listed(unused)}; if it reads their weights directly, it "
            "trained with them unrounded, and they belong in convert's ignore"
        )
    if cast:
        warnings.append(
            f"the weights of {listed(cast)} were cast after their last call, so some codes differ "
            "from the trained ones; save the model before casting it"
        )
    return warnings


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
                f"save_pretrained: {error}; model.save_pretrained writes the unrounded weights",
                code=error.code,
            ) from None
        for _, module, *_ in members:
            module._restore()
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

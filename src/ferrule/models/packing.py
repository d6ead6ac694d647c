"""Turns the modules that transformers has given placeholders into packed ones."""

from __future__ import annotations

import functools
from collections import defaultdict

from torch import nn

from ferrule.models.files import Files
from ferrule.models.placeholders import Assembly, Placeholder
from ferrule.nn import experts, forms
from ferrule.nn.packed import KINDS, PackedEmbedding, PackedLinear, pack
from ferrule.quant.storage import storage_of

#: Classes, each with the layer whose weight the model writes to when it runs.
_REWRITTEN = {"RwkvSelfAttention": "output", "RwkvFeedForward": "value"}


def fill(model: nn.Module, files: Files) -> dict[str, list[str]]:
    """Reads every placeholder's weight. Returns the names of those expanded, by the reason."""
    found = [
        (module, name, tensor)
        for module in model.modules()
        for name, tensor in (module._parameters | module._buffers).items()
        if isinstance(tensor, Placeholder)
    ]
    rewritten = rewritten_layers(model)
    # Tied parameters are packed together or not at all, and stay one in memory.
    reasons = {}
    for module, name, tensor in found:
        if module in rewritten:
            reasons[tensor.assembly] = "the model rescales them in place"
        elif reason := _expansion_reason(module, name, tensor.assembly, files):
            reasons[tensor.assembly] = reason
    expanded: dict[str, list[str]] = defaultdict(list)
    named = {original for _, _, tensor in found for original in tensor.assembly.originals}
    for original in files.originals:
        if original.was_expanded and original not in named:
            expanded["transformers rearranges them as it loads"].append(original.name)
    read, values = functools.cache(files.read), functools.cache(Assembly.values)
    plain: dict[Assembly, nn.Parameter] = {}
    packed: dict[nn.Module, dict[str, Assembly]] = defaultdict(dict)
    for module, name, tensor in found:
        assembly = tensor.assembly
        names = [[piece.original.name for piece in matrix] for matrix in assembly.matrices]
        module._stored_names = stored_names(module) | {name: names}
        if assembly not in reasons:
            packed[module][name] = assembly
        elif name in module._buffers:
            module._buffers[name] = values(assembly, tensor.dtype)
        else:
            parameter = nn.Parameter(values(assembly, tensor.dtype))
            module._parameters[name] = plain.setdefault(assembly, parameter)
    for assembly, reason in reasons.items():
        expanded[reason] += [original.name for original in assembly.originals]
    for module, assemblies in packed.items():
        pack(module, {name: read(assembly) for name, assembly in assemblies.items()})
    return expanded


def rewritten_layers(model: nn.Module) -> list[nn.Module]:
    """Those whose weight the model writes to when it runs."""
    return [
        getattr(m, _REWRITTEN[n]) for m in model.modules() if (n := type(m).__name__) in _REWRITTEN
    ]


def stored_names(module: nn.Module) -> dict[str, list[list[str]]]:
    """By quantized parameter, the checkpoint's name for each part of each of its matrices."""
    return getattr(module, "_stored_names", {})


def _expansion_reason(module: nn.Module, name: str, assembly: Assembly, files: Files) -> str:
    kind = KINDS.get(forms.form_of(module))
    is_layer = kind in (PackedLinear, PackedEmbedding)
    if kind is None or name not in (("weight",) if is_layer else experts.STACKS):
        return f"Ferrule has no packed form of {type(module).__name__}"
    if assembly.transposed != (not is_layer and experts.is_transposed(module)):
        return "their blocks lie along the outputs"
    if is_layer and len(assembly.matrices[0]) > 1:
        return "transformers joins them into one layer"
    if kind is PackedEmbedding:
        format = assembly.originals[0].key.format
        if not storage_of(format, colwise=False).has_independent_rows or module.max_norm:
            return "the rows of the embedding cannot be read one by one"
    return files.expansion_reason(assembly)
